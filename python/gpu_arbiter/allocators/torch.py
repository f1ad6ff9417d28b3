"""Caps PyTorch through its caching allocator's memory fraction."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpu_arbiter.allocators.base import (
    EVERYTHING_BYTES,
    TOO_LATE,
    Allocator,
    Appetite,
    warn_uncapped,
)

_NOTHING = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}


class _Peak:
    """The most that PyTorch has reserved since it was last asked.

    PyTorch's own peak is the user's to reset, so it helps only when it has changed. Otherwise,
    reserved memory falls only as the cache is emptied, and is read just before that.
    """

    def __init__(self, read: Callable[[], dict[str, int]]) -> None:
        self._read = read
        self._last = _NOTHING
        self._peak_bytes = 0

    def follow(self, native: Any) -> None:
        self._last = self._read()
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            if hasattr(native, name):
                setattr(native, name, self._noting(getattr(native, name)))

    def _noting(self, empty_cache: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(empty_cache)
        def note_and_empty(*args: Any, **kwargs: Any) -> Any:
            self._note()
            result = empty_cache(*args, **kwargs)
            self._last = self._read()
            return result

        return note_and_empty

    def _note(self) -> None:
        last, now = self._last, self._read()
        peak_bytes = now["current"]
        if now["peak"] != last["peak"]:
            peak_bytes = now["peak"]
        elif now["freed"] > last["freed"]:
            # It emptied the cache by itself, to make room. This is the most that it can have held.
            peak_bytes = min(now["peak"], last["current"] + now["allocated"] - last["allocated"])
        self._last = now
        self._peak_bytes = max(peak_bytes, now["current"], self._peak_bytes)

    def take_bytes(self) -> int:
        self._note()
        peak_bytes, self._peak_bytes = self._peak_bytes, 0
        return peak_bytes


class TorchAllocator(Allocator):
    """Waits for the user's code to start CUDA: until then, that can still choose an allocator."""

    def __init__(
        self, module: ModuleType, device: int, make_room: Callable[[Allocator, int], bool]
    ) -> None:
        super().__init__(module, device, make_room)
        self.appetite = Appetite.NONE
        self._cuda = module.cuda
        self._cappable = module.version.cuda is not None
        self._limited = False
        self._total_bytes = 0
        self._fraction = self._users_fraction = 1.0
        self._peak = _Peak(lambda: self._statistic("reserved_bytes"))
        if self._cuda.is_initialized():
            self._start()
        elif self._cappable:
            self._cuda._lazy_call(self._start_and_take_room)

    def _start(self) -> None:
        if self._cuda.get_allocator_backend() == "pluggable":
            self._cappable = False
            warn_uncapped(self.name, "its allocator was replaced by change_current_allocator")
            return
        self._total_bytes = self._cuda.get_device_properties(self._device).total_memory
        self._peak.follow(self._module._C)
        self._follow_errors(self._cuda.OutOfMemoryError)
        self.appetite = Appetite.CANNOT_ASK

    def _follow_errors(self, kind: Any) -> None:
        """Tells the cap of an error before any code can catch it and carry on without the memory.

        PyTorch's own observer would also hear of the workspaces that cuDNN only tries for.
        """
        initialise = kind.__init__

        def initialise_and_tell(error: BaseException, *args: Any) -> None:
            initialise(error, *args)
            if self._limited and self.met_limit(error):
                self._make_room(self, TOO_LATE)

        kind.__init__ = initialise_and_tell

    def _start_and_take_room(self) -> None:
        self._start()
        if self._cappable:
            if self._limited:
                self.enter(shared=False)
            self._make_room(self, EVERYTHING_BYTES)

    def enter(self, shared: bool) -> None:
        if self._total_bytes and self._cuda.current_device() != self._device:
            self._cuda.set_device(self._device)

    def enforced(self) -> bool:
        return self._cappable and (not self._total_bytes or self._read_fraction() <= self._fraction)

    def set_limit(self, limit_bytes: int | None) -> None:
        was_limited, self._limited = self._limited, limit_bytes is not None
        if not self._total_bytes or not (was_limited or self._limited):
            return
        if (current := self._read_fraction()) != self._fraction:
            self._users_fraction = current
        self._fraction = self._users_fraction
        if limit_bytes is not None:
            # PyTorch multiplies this out again, and rounds down.
            self._fraction = min(self._fraction, (limit_bytes + 0.5) / self._total_bytes)
        self._cuda.set_per_process_memory_fraction(self._fraction, self._device)
        self._fraction = self._read_fraction()

    def _read_fraction(self) -> float:
        # Older releases have no getter.
        read = getattr(self._cuda, "get_per_process_memory_fraction", None)
        # The cudaMallocAsync backend gives "no limit" as a huge fraction, which cannot be set.
        return min(1.0, float(read(self._device))) if read else self._fraction

    def held_bytes(self) -> int:
        return self._statistic("reserved_bytes")["current"]

    def live_bytes(self) -> int:
        return self._statistic("allocated_bytes")["current"]

    def most_live_bytes(self) -> int:
        return self._statistic("allocated_bytes")["peak"]

    def take_peak_bytes(self) -> int:
        return self._peak.take_bytes()

    def _statistic(self, name: str) -> dict[str, int]:
        statistics = self._total_bytes and self._cuda.memory_stats_as_nested_dict(self._device)
        return statistics[name]["all"] if statistics else _NOTHING

    def flush(self) -> None:
        if self._total_bytes:
            # On another thread's default device, this would make a second context.
            self.enter(shared=False)
            self._cuda.empty_cache()

    def out_of_memory_text(self, error: BaseException) -> str | None:
        return str(error) if isinstance(error, self._cuda.OutOfMemoryError) else None

    def met_limit(self, error: BaseException) -> bool:
        """PyTorch words both causes alike, so this goes by the size that it tried to allocate."""
        tried = re.search(r"Tried to allocate ([\d.]+) ([KMG])iB", str(error))
        size_bytes = float(tried[1]) * 1024 ** ("KMG".index(tried[2]) + 1) if tried else 0
        # The figure is rounded, and PyTorch takes memory in steps of up to 20 MiB.
        most_bytes = self.held_bytes() + size_bytes * 1.005 + (20 << 20)
        return self._fraction < 1 and most_bytes > self._fraction * self._total_bytes

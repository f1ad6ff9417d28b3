"""Finds the peak of what PyTorch has reserved."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpu_arbiter._boundary import entry
from gpu_arbiter._libraries import original

NOTHING = {"current": 0, "peak": 0, "allocated": 0, "freed": 0}


class Peak:
    """The most that PyTorch has reserved since it was last asked.

    PyTorch's own peak is the user's to reset, so it helps only when it has changed. Otherwise,
    reserved memory falls only as the cache is emptied, and is read just before that.
    """

    def __init__(self, read: Callable[[], dict[str, int]]) -> None:
        self._read = read
        self._last = NOTHING
        self._peak_bytes = 0

    def follow(self, native: Any, device: int) -> None:
        self._last = self._read()
        for name in ("_cuda_emptyCache", "_accelerator_emptyCache"):
            if hasattr(native, name):
                setattr(native, name, self._noting(original(native, name, device)))

    def _noting(self, empty_cache: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(empty_cache)
        @entry()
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

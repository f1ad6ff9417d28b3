"""Caps PyTorch through its caching allocator's memory fraction."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpu_arbiter._allocators.base import MIB, Allocator, Appetite, requested_bytes, warn_uncapped
from gpu_arbiter._allocators.blocks import Need, Start
from gpu_arbiter._allocators.cap import Cap
from gpu_arbiter._allocators.library import Hook
from gpu_arbiter._allocators.torch_cudnn import is_trying_workspace
from gpu_arbiter._allocators.torch_peak import NOTHING, Peak
from gpu_arbiter._boundary import entry, nothing
from gpu_arbiter._cuda import DeviceKeeping
from gpu_arbiter._foreign import ignoring
from gpu_arbiter._libraries import original, rebind

# How often an allocation is tried again although it seemed to fit.
_MAX_FAILURES = 32

# cuDNN may find no algorithm at all with less, so this much is worth a wait.
_LEAST_WORKSPACE_BYTES = 256 * MIB

# What is to be done as PyTorch starts CUDA. The latter is by device, and removes itself.
_before_start: list[Callable[[], None]] = []
_after_start: dict[int, Callable[[], None]] = {}


class TorchAllocator(Allocator):
    """Waits for the user's code to start CUDA: until then, that can still choose an allocator.

    Under an automatic lease it is patched, so that it asks for room. Where that cannot be, it is
    *measured*: it has no limit and reports nothing, like a library of which we know nothing.
    """

    @classmethod
    def watch_uses(cls, module: Any, hook: Hook) -> Callable[[], None]:
        """Once patched it tells of its next allocation, and most tasks never make one."""
        if module.version.cuda is None:
            return lambda: None
        cuda, arm_names = module.cuda, super().watch_uses(module, hook)

        @entry(plain=nothing)
        def first_start() -> Start:
            return "auto" if _patch_for(module).obstacle else "grow"

        def lease() -> None:
            if hook.in_task() and not (first_start() == "grow" and hook.awaits_allocation()):
                hook.use(first_start(), error=cuda.OutOfMemoryError)

        def follow() -> None:
            if hook.awaits_allocation():
                hook.use("grow", error=cuda.OutOfMemoryError)

        def arm() -> None:
            if hook.in_task():
                _patch_for(module).before_use = follow
                _patch_for(module).expect_use()
                if _patch_for(module).obstacle and cuda._initialized:
                    arm_names()

        _before_start.append(lease)
        _watch_start(cuda)
        return arm

    def __init__(self, module: ModuleType, device: int, cap: Cap) -> None:
        super().__init__(module, device)
        self._cap = cap
        self.appetite = Appetite.NONE
        self._cuda = module.cuda
        self._cappable = module.version.cuda is not None
        self._patch: Any = None
        self._measured = False
        self._limit_bytes: int | None = None
        self._is_limited = False
        self._total_bytes = 0
        self._fraction = self._users_fraction = 1.0
        self._peak = Peak(lambda: self._statistic("reserved_bytes"))
        if self._cuda.is_initialized():
            self._start()
        elif self._cappable:
            _after_start[device] = self._start_and_take_room
            _watch_start(self._cuda)

    def _start(self) -> None:
        if self._cuda.get_allocator_backend() == "pluggable":
            self._cappable = False
            if not self._cap.grows():  # An automatic lease meters that allocator, or measures it.
                warn_uncapped(self.name, "its allocator was replaced by change_current_allocator")
            return
        self._follow_fraction(self._module._C)
        self._follow_free_memory(self._module._C)
        self._total_bytes = self._cuda.get_device_properties(self._device).total_memory
        self._peak.follow(self._module._C, self._device)
        self.appetite = Appetite.GREEDY

    @entry(plain=nothing)
    def _start_and_take_room(self) -> None:
        """A fault of ours must not fail the user's first use of CUDA."""
        with ignoring(Exception) as fault, DeviceKeeping(self._cap.observing):
            self._start()
            if self._limit_bytes is not None or self._cap.grows():
                self.enter(shared=False)
            if self._cappable and self._cap.grows():
                self._cap.share_again(self)
            elif self._cappable:
                self._cap.give_rest(self)
        if fault.text:
            self._cappable, self._total_bytes = False, 0
            warn_uncapped(self.name, fault.text)
        _after_start.pop(self._device, None)

    def _follow_fraction(self, native: Any) -> None:
        """The lower of the user's fraction and ours stands. Before 2.6 there is no getter."""
        self._set_fraction = original(native, "_cuda_setMemoryFraction", self._device)

        @entry()
        def set_users(fraction: float, device: int) -> None:
            if device != self._device:
                self._set_fraction(fraction, device)
            elif fraction != self._fraction or self._limit_bytes is None:
                self._users_fraction = fraction
                self._apply()

        def get_users(device: int) -> Any:
            grows = device == self._device and self._cap.grows()
            return self._users_fraction if grows else get_fraction(device)

        native._cuda_setMemoryFraction = set_users
        if hasattr(native, "_cuda_getMemoryFraction"):
            get_fraction = original(native, "_cuda_getMemoryFraction", self._device)
            if not self._is_limited:  # The cudaMallocAsync backend's "no limit" is a huge fraction.
                self._fraction = self._users_fraction = min(1.0, get_fraction(self._device))
            native._cuda_getMemoryFraction = get_users

    def _follow_free_memory(self, native: Any) -> None:
        def following(card_info: Any) -> Callable[[int], tuple[int, int]]:
            def info(device: int) -> tuple[int, int]:
                free_bytes, total_bytes = card_info(device)
                ours = device == self._device and not self._measured
                return self._cap.free_bytes(free_bytes) if ours else free_bytes, total_bytes

            return info

        self._card_info = original(native._cudart, "cudaMemGetInfo", self._device)
        native._cudart.cudaMemGetInfo = following(self._card_info)
        if hasattr(native, "_accelerator_getMemoryInfo"):
            card_info = original(native, "_accelerator_getMemoryInfo", self._device)
            native._accelerator_getMemoryInfo = following(card_info)

    def enter(self, shared: bool) -> None:
        if not self._total_bytes:
            if self._cappable and self._cap.grows():
                _patch_for(self._module)  # Other threads can be in the allocator as CUDA starts.
            return
        if not self._cap.passive and self._cuda.current_device() != self._device:
            self._cuda.set_device(self._device)
        if self._cap.grows() and self._patch is None:
            patch = _patch_for(self._module)
            patch.listeners[self._device] = self
            if not patch.works() and not self._cap.observing:
                warn_uncapped(self.name, f"{patch.obstacle}, so automatic leases only measure it")
            self._patch = patch
        self._measured = (
            self._cap.grows() and not self._cap.observing and bool(self._patch.obstacle)
        )

    def expect_use(self) -> None:
        if self._patch is not None:
            self._patch.expect_use()

    @entry(plain=nothing)
    def on_use(self) -> None:
        self._use()

    def _use(self) -> None:
        if grower := self._cap.grower():
            grower.allocates()

    @entry(plain=nothing)
    def should_retry(self, size_bytes: int, failures: int) -> bool:
        needed_bytes = wanted_bytes = _segment_bytes(size_bytes)
        if self._users_fraction < 1 and not self._fits(needed_bytes, self._users_fraction):
            self._use()  # So that the error is not put down to an earlier refusal.
            return False
        optional = size_bytes > _LEAST_WORKSPACE_BYTES and is_trying_workspace()
        need: Need = "optional" if optional else "firm"
        room_bytes = int(self._fraction * self._total_bytes) - self.held_bytes()
        if needed_bytes <= room_bytes:
            card_bytes = self._card_info(self._device)[0]
            if card_bytes < needed_bytes or failures > 1 and card_bytes <= room_bytes:
                return self._cap.await_card(self, max(needed_bytes, card_bytes + MIB), need)
            if failures > _MAX_FAILURES:
                return False
            # Another thread has made room since, or else a setting makes PyTorch take more than we
            # think: roundup_power2_divisions or large_segment_size_mb.
            if failures > 1:
                wanted_bytes += needed_bytes << failures >> 6
                wanted_bytes = min(wanted_bytes, card_bytes)
        had_room = self._cap.make_room(self, wanted_bytes, need)
        if had_room and self._limit_bytes is not None and failures <= _MAX_FAILURES:
            return True  # Another thread may have taken the room already, and may give it back.
        return (had_room or not self._cap.grower()) and self._fits(needed_bytes, self._fraction)

    @entry(plain=nothing)
    def workspace_bytes(self, largest_bytes: int) -> int:
        """The search is kept to what needs no wait."""
        if self._cap.observing or not (grower := self._cap.grower()):
            return largest_bytes
        return max(grower.free_bytes(self._card_info(self._device)[0]), _LEAST_WORKSPACE_BYTES)

    def _fits(self, size_bytes: int, fraction: float) -> bool:
        return self.held_bytes() + size_bytes <= fraction * self._total_bytes

    def enforced(self) -> bool:
        return self._cappable and not self._measured

    def set_limit(self, limit_bytes: int | None) -> None:
        self._limit_bytes = None if self._measured else limit_bytes
        self._is_limited |= bool(self._total_bytes) and self._limit_bytes is not None
        if self._is_limited:
            self._apply()
            self._is_limited = self._limit_bytes is not None

    def _apply(self) -> None:
        self._fraction = self._users_fraction
        if self._limit_bytes is not None:
            # PyTorch multiplies this out again, and rounds down.
            self._fraction = min(self._fraction, (self._limit_bytes + 0.5) / self._total_bytes)
        with self._cuda.device(self._device):
            self._set_fraction(self._fraction, self._device)

    def held_bytes(self) -> int:
        return self._statistic("reserved_bytes")["current"]

    def live_bytes(self) -> int:
        return self._statistic("allocated_bytes")["current"]

    def take_peak_bytes(self) -> int:
        return self._peak.take_bytes()

    def _statistic(self, name: str) -> dict[str, int]:
        counted = self._total_bytes and not self._measured
        statistics = counted and self._cuda.memory_stats_as_nested_dict(self._device)
        return statistics[name]["all"] if statistics else NOTHING

    def flush(self) -> None:
        """A free would spoil a graph that this thread captures. Another's may refuse it."""
        if self._total_bytes:
            with self._cuda.device(self._device), ignoring(RuntimeError):
                if not self._cuda.is_current_stream_capturing():
                    self._cuda.empty_cache()

    def out_of_memory_text(self, error: BaseException) -> str | None:
        # TorchScript passes the text on in a plain RuntimeError.
        ours = isinstance(error, self._cuda.OutOfMemoryError) or "CUDA out of memory" in str(error)
        return str(error) if ours and not self._measured else None

    def met_limit(self, error: BaseException) -> bool:
        """PyTorch words both causes alike. The size in its message is rounded, or missing."""
        room_bytes = self._fraction * self._total_bytes - self.held_bytes()
        card_bytes = self._card_info(self._device)[0]
        return self._fraction < 1 and room_bytes < max(card_bytes, requested_bytes(error) * 0.99)


def _watch_start(cuda: Any) -> None:
    """Not by ``_lazy_call``, which would turn the job's own exception into one of PyTorch's."""
    lazy_init = original(cuda, "_lazy_init")

    @functools.wraps(lazy_init)
    def start() -> None:
        for step in [] if cuda._initialized else _before_start:
            step()
        lazy_init()
        for step in list(_after_start.values()) if cuda._initialized else []:
            step()

    rebind("torch", "_lazy_init", lazy_init, start)


def _patch_for(module: ModuleType) -> Any:
    """A job whose leases all have sizes never loads it."""
    from gpu_arbiter._allocators.torch_patch import patch_for

    return patch_for(module)


def _segment_bytes(size_bytes: int) -> int:
    """What PyTorch takes from the card for a tensor that its cache cannot hold."""
    return 20 * MIB if MIB < size_bytes < 10 * MIB else -(-size_bytes // (2 * MIB)) * 2 * MIB

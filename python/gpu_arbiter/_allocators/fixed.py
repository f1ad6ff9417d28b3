"""What JAX and TensorFlow have in common: one limit, taken as they start on the GPU."""

from __future__ import annotations

import abc
from types import ModuleType

from gpu_arbiter._allocators.base import MIB, Allocator, Appetite, warn_uncapped
from gpu_arbiter._allocators.blocks import Start
from gpu_arbiter._allocators.cap import Cap


class FixedAllocator(Allocator):
    """A library that never gives memory back, so its whole limit is held until the process exits.

    It takes nothing at import, since other packages import these two without using them. Under an
    automatic lease it has no limit: it allocates on demand, and is measured like a native library.
    """

    appetite = Appetite.NONE
    start: Start | None = None  # It asks for itself, as it starts on the GPU.

    def __init__(self, module: ModuleType, device: int, cap: Cap) -> None:
        super().__init__(module, device)
        self._cap = cap
        self._cappable = True
        self._limited = False
        self._room_bytes: int | None = None
        self._held_bytes = 0

    @abc.abstractmethod
    def _obstacle(self) -> str | None:
        """The setting, if there is one now, under which the library would ignore its limit."""

    def _start_measured(self) -> bool:
        """Waits for the automatic lease, if there is one. The caller turns preallocation off."""
        if (grower := self._cap.grower()) is None or self._cap.observing:
            return False
        grower.start("auto")
        self._cappable = False
        type(self).start = "auto"  # In later tasks, any name that is taken from it is a use.
        return True

    def _claim(self, users_limit_bytes: float | None) -> int | None:
        """Takes what the other libraries leave of the cap, or less if the user asked for less.

        Returns whole MiB, in bytes, or ``None`` if the library is to start without a limit.
        """
        if obstacle := self._obstacle():
            self._give_up(f"{obstacle} makes it ignore its limit. Unset that.")
            return None
        self._cap.give_rest(self)
        if not self._limited:
            if self._room_bytes is not None:
                self._give_up(self._too_late())
            return None
        assert self._room_bytes is not None
        wanted_bytes = min(self._room_bytes, users_limit_bytes or self._room_bytes)
        # To both libraries, 0 means the default.
        self._held_bytes = max(1, int(wanted_bytes) // MIB) * MIB
        self._cap.share_again(self)  # Hands the rest back.
        return self._held_bytes

    def _give_up(self, why: str) -> None:
        self._cappable = False
        warn_uncapped(self.name, why)

    def _too_late(self) -> str:
        return (
            "it started on the GPU outside a lease, and its limit cannot change now. "
            f"Make the first use of {self.name} inside the lease."
        )

    def enter(self, shared: bool) -> None:
        """The device is chosen once, with the limit."""

    def enforced(self) -> bool:
        # Once it has started, settings no longer matter.
        return self._cappable and bool(self._held_bytes or not self._obstacle())

    def set_limit(self, limit_bytes: int | None) -> None:
        self._limited = limit_bytes is not None
        if self._limited:
            self._room_bytes = limit_bytes

    def held_bytes(self) -> int:
        return self._held_bytes

"""What a cap needs from one library."""

from __future__ import annotations

import abc
import enum
import warnings
from collections.abc import Callable
from types import ModuleType

MIB = 1 << 20

# What to ask ``make_room`` for, to have the other libraries give up all that they can.
EVERYTHING_BYTES = 1 << 60

# What a library that cannot ask tells ``make_room`` once it has met its limit and failed.
TOO_LATE = -1


class Appetite(enum.IntEnum):
    """How a library gets more room. A cap's spare room goes to the highest of these."""

    NONE = 0  # It has not started on the GPU, or its limit is fixed.
    ROUTED = 1  # It allocates through another library, so it needs no room of its own.
    ASKS = 2  # It calls ``make_room`` when it meets its limit.
    CANNOT_ASK = 3  # It fails when it meets its limit.


def warn_uncapped(library: str, why: object) -> None:
    message = f"GPU leases cannot cap {library} in this process: {why}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


class Allocator(abc.ABC):
    """One library's memory on one device. Any thread may call, but only one at a time.

    Args:
        module: The library, fully imported.
        device: The CUDA ordinal.
        make_room: To be called when an allocation of so many bytes meets the limit. It returns
            true if the limit has moved, so that the allocation should be tried again.
    """

    appetite = Appetite.ASKS

    def __init__(
        self, module: ModuleType, device: int, make_room: Callable[[Allocator, int], bool]
    ) -> None:
        self.name = module.__name__
        self._module = module
        self._device = device
        self._make_room = make_room

    @abc.abstractmethod
    def enter(self, shared: bool) -> None:
        """Makes the device current and puts the limit's hooks in place, as a block starts.

        ``shared`` says that its limit can move: the cap has other libraries, or a lease grows.
        """

    @abc.abstractmethod
    def enforced(self) -> bool:
        """Whether the library's allocations come under its own limit now."""

    def routes_to(self) -> str | None:
        """The library through which it allocates instead, if any."""
        return None

    @abc.abstractmethod
    def set_limit(self, limit_bytes: int | None) -> None:
        """Limits what it holds, which is no more than this. ``None`` lifts the limit."""

    def can_keep(self, limit_bytes: int) -> bool:
        """Whether its limit from the last block will do for another block of the same size."""
        if self.appetite is Appetite.ASKS:
            return self.held_bytes() <= limit_bytes
        return self.appetite is Appetite.ROUTED and self.held_bytes() == limit_bytes

    def drop_stale_limit(self) -> bool:
        """For a library that lifts its limit only once it is met. Returns whether it had one."""
        return False

    @abc.abstractmethod
    def held_bytes(self) -> int:
        """What it has on the device."""

    def live_bytes(self) -> int:
        """The part of that which ``flush`` is sure to leave."""
        return self.held_bytes()

    def most_live_bytes(self) -> int:
        """The peak of ``live_bytes``, if the library keeps one. That may date from any time."""
        return self.held_bytes()

    def least_bytes(self) -> int:
        """The part that is sure to be on the card: ``held_bytes`` may count a call under way."""
        return self.held_bytes()

    def take_peak_bytes(self) -> int:
        """The most that it is known to have held since the last call."""
        return self.held_bytes()

    def flush(self) -> None:  # noqa: B027
        """Gives its cache back to the device."""

    @abc.abstractmethod
    def out_of_memory_text(self, error: BaseException) -> str | None:
        """The message to show, if ``error`` is the library's out-of-memory error."""

    def met_limit(self, error: BaseException) -> bool:
        """Whether that error came from its limit, rather than from the card."""
        return True

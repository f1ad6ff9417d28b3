"""What a cap needs from one library."""

from __future__ import annotations

import abc
import enum
import re
import warnings
from types import ModuleType

from gpu_arbiter._allocators.library import Library

MIB = 1 << 20

_REQUEST = (
    r"(?:allocate\b|allocating|[Rr]equested|\bsize)\D{0,30}?(\d[\d,]*\.?\d*) ?(?:([KMG])i?B)?"
)


class Appetite(enum.IntEnum):
    """How a library gets more room. A cap's spare room goes to the highest of these."""

    NONE = 0  # It has not started on the GPU, or its limit is fixed.
    ROUTED = 1  # It allocates through another library, so it needs no room of its own.
    ASKS = 2  # It calls ``make_room`` when it meets its limit.
    GREEDY = 3  # It is given all the room that no other has asked for.


def warn_uncapped(library: str, why: object) -> None:
    message = f"GPU leases cannot cap {library} in this process: {why}"
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def requested_bytes(error: BaseException) -> int:
    """The size that an out-of-memory error says was refused, as libraries round it, or else 0."""
    if found := re.search(_REQUEST, str(error)):
        return int(float(found[1].replace(",", "")) * 1024 ** " KMG".index(found[2] or " "))
    return 0


class Allocator(Library, abc.ABC):
    """One library's memory on one device. Its methods are called inside the boundary.

    A subclass is made from the library's module, the CUDA ordinal and the cap, whose ``make_room``
    it calls when an allocation meets the limit. Any method may be cut short, and called again.
    """

    appetite = Appetite.ASKS

    def __init__(self, module: ModuleType, device: int) -> None:
        self.name = module.__name__
        self._module = module
        self._device = device

    @abc.abstractmethod
    def enter(self, shared: bool) -> None:
        """Puts the limit's hooks in place as a block starts, and makes the device current.

        Under a ``passive`` cap it must neither start CUDA nor change the thread's device.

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

    def expect_use(self) -> None:  # noqa: B027
        """A growing lease has no size. Its next allocation should start it, even from cache."""

    def can_keep(self, limit_bytes: int) -> bool:
        """Whether its limit from the last block will do for another block of the same size."""
        if self.appetite is Appetite.ASKS:
            return self.held_bytes() <= limit_bytes
        return self.appetite is Appetite.ROUTED and self.held_bytes() == limit_bytes

    def lift_limit(self) -> None:
        """Lifts the limit now, where ``set_limit(None)`` may leave it until it is next met."""
        self.set_limit(None)

    @abc.abstractmethod
    def held_bytes(self) -> int:
        """What it has on the device."""

    def live_bytes(self) -> int:
        """The part of that which ``flush`` is sure to leave."""
        return self.held_bytes()

    def least_bytes(self) -> int:
        """The part that is sure to be on the card: ``held_bytes`` may count a call under way."""
        return self.held_bytes()

    def managed_bytes(self) -> int:
        """What it has in managed memory that is neither limited nor counted as held."""
        return 0

    def take_peak_bytes(self) -> int:
        """The most that it is known to have held since the last call."""
        return self.held_bytes()

    def flush(self) -> None:  # noqa: B027
        """Gives its cache back to the device."""

    @abc.abstractmethod
    def out_of_memory_text(self, error: BaseException) -> str | None:
        """The message to show, if ``error`` is the library's out-of-memory error."""

    def hindrance(self) -> str | None:
        """What kept it from asking for room since the last call, if anything did."""
        return None

    def met_limit(self, error: BaseException) -> bool:
        """Whether that error came from its limit, rather than from the card."""
        return True

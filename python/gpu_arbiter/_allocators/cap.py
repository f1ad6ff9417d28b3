"""One limit for all of a process's GPU libraries on one device."""

from __future__ import annotations

import gc
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import cast

from gpu_arbiter import _boundary
from gpu_arbiter._allocators.base import Allocator, Appetite, warn_uncapped
from gpu_arbiter._allocators.blocks import Block, Grower, Need, stack
from gpu_arbiter._cuda import DeviceKeeping
from gpu_arbiter._foreign import ignoring
from gpu_arbiter._libraries import LIBRARIES, imported, library, when_imported

# CuPy and RMM round an allocation up to a multiple of this, at most.
_ALIGNMENT_BYTES = 512


class Cap:
    """Limits what all libraries hold to the sum of the open leases. With none open, it is off.

    Each library enforces a limit of its own, and the limits add up to the cap. One that meets its
    limit has the others empty their caches and hand over their unused room, so an allocation fails
    only if the libraries together are out of room. PyTorch can ask only once an automatic lease
    has patched it, so it has all the room that the others have not asked for.

    A block that grows may have no size. The libraries that can ask are then limited to what they
    hold, so that their next allocation does ask, and the others are not limited.
    """

    def __init__(self, device: int | None) -> None:
        # The sum of the open leases, and that with `beside_bytes` while any is open.
        self.leased_bytes = 0
        self.limit_bytes = 0
        # What is held that the leases do not count: other leases' arrays, and pinned cache. It is
        # negative where they have to count what other leases left outside these libraries.
        self.beside_bytes = 0
        self._surveyed_peak_bytes = 0
        # Under mode=observe it only measures, and each thread stays on the device that it chose.
        self.observing = False
        # The start-up hook sets this, so that a forked child's first allocation opens its lease.
        self.before_unleased_use: Callable[[], object] = lambda: None
        self._device = device
        # The last allocator in this list is given all the spare room.
        self._allocators: list[Allocator] = []
        self._limits: dict[Allocator, int] = {}
        self._last_limits: dict[Allocator, int] = {}
        self._untried = set(LIBRARIES if device is not None else ())

    @property
    def blocks(self) -> list[Block]:
        return [block for block in stack[:] if block.cap is self]

    @property
    def passive(self) -> bool:
        return any([block.passive for block in self.blocks])

    def enter(self, block: Block) -> None:
        if self.blocks or self.observing:
            self._note_peak()
        stack.append(block)
        self._add_up()
        if block.grows:
            self._enter_all()
        self._share()

    def reenter(self, block: Block) -> bool:
        """Enters a block with the last one's limits, if it is alone, as large, and they fit."""
        limits = self._last_limits
        total_bytes = block.size_bytes + self.beside_bytes
        if self.blocks or total_bytes <= 0 or limits and sum(limits.values()) != total_bytes:
            return False
        if len(limits) != len(self._allocators) or self._has_new_libraries():
            return False
        for allocator, limit_bytes in limits.items():
            allocator.enter(len(limits) > 1)
            if not allocator.can_keep(limit_bytes):
                return False
        for allocator, limit_bytes in limits.items():
            allocator.set_limit(limit_bytes)
        self._limits = limits
        stack.append(block)
        self._add_up()
        return True

    def resize(self, block: Block, size_bytes: int, withheld_bytes: int = 0) -> None:
        self._note_peak()
        block.size_bytes, block.withheld_bytes = size_bytes, withheld_bytes
        self._add_up()
        self._share()

    def lacks(self, size_bytes: int) -> bool:
        """Whether so much more would pass the limit, even once the caches have been emptied."""
        room_bytes = self.limit_bytes - size_bytes
        return self.held_bytes() > room_bytes and self._flush() > room_bytes

    def leave(self, block: Block) -> None:
        self._note_peak()
        stack.remove(block)
        self._add_up()
        self._share()

    def make_way(self, size_bytes: int, collect: bool = False) -> tuple[int, int]:
        """Prepares a block, and frees what it must to fit it.

        If the leases would still not cover what is held, returns the live bytes, and the cache that
        cannot be freed since live arrays were cut from it. Otherwise returns zeros.
        It may ``collect`` garbage, which is never safe inside an allocation.
        """
        leased_bytes = self.leased_bytes + size_bytes + min(0, self.beside_bytes)
        if self._has_new_libraries():
            for module in filter(None, map(imported, sorted(self._untried))):
                self._attach(module)
        self._enter_all()
        if self.observing:
            return 0, 0
        if self._allocators and self._allocators[-1].appetite is Appetite.GREEDY:
            for allocator in self._allocators[:-1]:
                allocator.flush()
        if self.held_bytes() <= leased_bytes or (held := self._flush()) <= leased_bytes:
            return 0, 0
        if collect and held > leased_bytes + max(0, self.beside_bytes):
            _boundary.aside(gc.collect)
        self._flush()
        held, live = self.usage()
        return (live, held - live) if held > leased_bytes else (0, 0)

    def trim(self, lingering_bytes: int = 0) -> None:
        """Gives back caches that the open leases, and one that lingers, do not cover."""
        if self.held_bytes() > self._limit_for(self.leased_bytes + lingering_bytes):
            self._flush()
        if self.blocks and (sum(self._limits.values()) > self.limit_bytes or not self._limits):
            self._share()

    def held_bytes(self) -> int:
        return sum([allocator.held_bytes() for allocator in self._allocators])

    def usage(self) -> tuple[int, int]:
        """The bytes held, and those of them that are not cache."""
        held, live = self.held_bytes(), sum(a.live_bytes() for a in self._allocators)
        # The boundary does not stop other threads from allocating between the two readings.
        return max(held, live), live

    def survey(self) -> dict[str, int]:
        """The figures of a ``surveyed`` message: see docs/internals/protocol.md."""
        self._note_peak()
        peak, self._surveyed_peak_bytes = self._surveyed_peak_bytes, 0
        held, live = self.usage()
        least = sum(allocator.least_bytes() for allocator in self._allocators)
        managed = sum(allocator.managed_bytes() for allocator in self._allocators)
        return {"least": least, "held": held, "live": live, "peak": peak, "managed": managed}

    def enforced(self) -> tuple[str, ...]:
        direct = {a.name for a in self._allocators if a.enforced() and not self.observing}
        return tuple(sorted(direct | {a.name for a in self._allocators if a.routes_to() in direct}))

    def peak_bytes(self, block: Block) -> int:
        if block in stack:
            self._note_peak()
        return block.peak_bytes

    def grows(self) -> bool:
        return any([block.grows for block in self.blocks])

    def grower(self) -> Grower | None:
        """The thread's innermost block, or else the last to open, unless its size is fixed."""
        if not stack:
            self.before_unleased_use()
        blocks, thread = self.blocks, threading.get_ident()
        blocks = [block for block in blocks if block.thread == thread] or blocks
        return cast(Grower, blocks[-1]) if blocks and blocks[-1].grows else None

    @_boundary.entry(plain=lambda _, card_bytes: card_bytes)
    def free_bytes(self, card_bytes: int) -> int:
        """What a library is to say is free, in place of the card's figure."""
        if self.observing:
            return card_bytes
        if grower := self.grower():
            return grower.free_bytes(card_bytes)
        if not self.limit_bytes:
            return card_bytes
        return max(0, min(card_bytes, self.limit_bytes - self.usage()[1]))

    def out_of_memory_text(self, error: BaseException) -> str | None:
        return next(filter(None, (a.out_of_memory_text(error) for a in self._allocators)), None)

    def met_limit(self, error: BaseException) -> bool:
        """Whether a library's out-of-memory error came from its limit, and not from the card."""
        return any(a.out_of_memory_text(error) and a.met_limit(error) for a in self._allocators)

    def hindrance(self) -> str | None:
        return next(filter(None, (a.hindrance() for a in self._allocators)), None)

    def on_import(self, module: ModuleType) -> None:
        if self.blocks and module.__name__ in self._untried:
            with DeviceKeeping(self.passive or self.observing):
                self._attach(module)
                self._enter_all()
                self._share()

    def make_room(self, needy: Allocator, size_bytes: int, need: Need = "firm") -> bool:
        """For an allocation that has met its limit. Returns whether it should be tried again.

        That is so if there has been room for it since, or if another lease now answers for it.
        Another thread may take the room first, and then the allocation comes back here.
        """
        size_bytes = _aligned(size_bytes)
        grower = self.grower()
        grew = grower is not None and grower.grow(size_bytes, need)
        return self._move_room(needy, size_bytes) or grew or self.grower() is not grower

    def await_card(self, needy: Allocator, size_bytes: int, need: Need = "firm") -> bool:
        """The same for one that the card has refused. Only a lease that grows waits for room."""
        grower = self.grower()
        if grower is None or not grower.grow(_aligned(size_bytes), need, refused=True):
            return False
        self._move_room(needy, _aligned(size_bytes))
        return True

    def give_rest(self, needy: Allocator) -> None:
        """For a library that cannot ask later: it gets all that the others can do without."""
        self._move_room(needy, sys.maxsize)

    def share_again(self, changed: Allocator) -> None:
        """For a library whose appetite or limit has changed."""
        self._move_room(changed, 0)

    def _move_room(self, needy: Allocator, wanted_bytes: int) -> bool:
        """Returns whether there was room for all that is wanted."""
        self._favour(needy)
        if needy not in self._limits and not self._limits_growth():
            needy.lift_limit()
            return True
        has_room = needy in self._limits and not self.lacks(wanted_bytes)
        self._share(needy, wanted_bytes)
        return has_room

    def repair(self) -> None:
        """Sets every library's limit afresh, from the blocks that are on the stack."""
        self._add_up()
        self._limits = {}
        with DeviceKeeping(bool(self._allocators)):
            if self.blocks:
                self._enter_all()
                self._share()
            else:
                for allocator in self._allocators:
                    allocator.lift_limit()

    def forget(self) -> None:
        """For a forked child, whose own leases start from nothing."""
        self._limits = {}
        self.leased_bytes = self.limit_bytes = self.beside_bytes = 0

    def _add_up(self) -> None:
        self.leased_bytes = sum([block.size_bytes - block.withheld_bytes for block in self.blocks])
        self.limit_bytes = self._limit_for(self.leased_bytes)

    def _has_new_libraries(self) -> bool:
        return not sys.modules.keys().isdisjoint(self._untried)

    def _limit_for(self, leased_bytes: int) -> int:
        return leased_bytes and max(1, leased_bytes + self.beside_bytes)

    def _attach(self, module: ModuleType) -> None:
        with ignoring(Exception) as fault:
            attached = any(allocator.name == module.__name__ for allocator in self._allocators)
            if not attached and issubclass(kind := library(module.__name__), Allocator):
                allocator = kind(module, self._device, self)
                allocator.enter(shared=bool(self._allocators) or self._limits_growth())
                self._favour(allocator)
        self._untried.discard(module.__name__)
        if fault.text:
            warn_uncapped(module.__name__, fault.text)

    def _favour(self, allocator: Allocator) -> None:
        others = [other for other in self._allocators if other is not allocator]
        self._allocators = sorted([*others, allocator], key=lambda a: a.appetite)

    def _enter_all(self) -> None:
        for allocator in self._allocators:
            allocator.enter(shared=len(self._allocators) > 1 or self._limits_growth())

    def _limits_growth(self) -> bool:
        return not self.observing and self.grows()

    def _flush(self) -> int:
        self._note_peak()
        for allocator in self._allocators:
            allocator.flush()
        return self.held_bytes()

    def _note_peak(self) -> None:
        # The libraries' peaks need not coincide, and one may date from before the block.
        peak = sum([allocator.take_peak_bytes() for allocator in self._allocators])
        self._surveyed_peak_bytes = max(self._surveyed_peak_bytes, peak)
        if peak > self.limit_bytes and not self.observing:
            peak = min(peak, max(self.limit_bytes, self.held_bytes()))
        peak -= max(0, self.beside_bytes)
        for block in self.blocks:
            block.peak_bytes = max(block.peak_bytes, peak)

    def _share(self, needy: Allocator | None = None, wanted_bytes: int = 0) -> None:
        """Sets each library's limit: ``needy`` gets ``wanted_bytes``, and the last the rest."""
        if not self.limit_bytes or self.observing:
            self._limits = {}
            grows = self.grows()
            for allocator in self._allocators:
                asks = grows and not self.observing and allocator.appetite >= Appetite.ASKS
                allocator.set_limit(allocator.held_bytes() if asks else None)
                if grows and not self.limit_bytes:
                    allocator.expect_use()
        elif self._allocators:
            last = self._allocators[-1]
            limits = {allocator: allocator.held_bytes() for allocator in self._allocators}
            spare = max(0, self.limit_bytes - sum(limits.values()))
            if needy is not None:
                limits[needy] += min(spare, wanted_bytes)
                spare -= min(spare, wanted_bytes)
                takers = [a for a in self._allocators if a.appetite is last.appetite]
                for allocator in takers:
                    limits[allocator] += spare // len(takers)
                spare %= len(takers)
            limits[last] += spare
            for allocator, allocator_bytes in limits.items():
                allocator.set_limit(allocator_bytes)
            self._limits = self._last_limits = limits


def _aligned(size_bytes: int) -> int:
    return -(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


_caps: dict[int | None, Cap] = {}


def cap_for(device: int | None) -> Cap:
    """The process's cap on a CUDA device. That of ``None`` caps nothing."""
    return _caps.get(device) or _caps.setdefault(device, Cap(device))


@_boundary.entry()
def _on_import(module: ModuleType) -> None:
    for cap in list(_caps.values()):
        cap.on_import(module)


def _repair() -> None:
    for cap in _caps.values():
        cap.repair()


def _forget_parent() -> None:
    for cap in _caps.values():
        cap.forget()


for _name in LIBRARIES:
    when_imported(_name, _on_import)
_boundary.repairs.append(_repair)
os.register_at_fork(after_in_child=_forget_parent)

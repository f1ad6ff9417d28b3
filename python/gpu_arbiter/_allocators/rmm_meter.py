"""A movable limit on one RMM memory resource."""

from __future__ import annotations

import contextlib
import gc
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpu_arbiter._allocators import native
from gpu_arbiter._allocators.rmm_callback import failure_adaptor

# No real allocation is this large, and every ballast is larger.
_HUGE_BYTES = 1 << 52
_ALIGNMENT_BYTES = 256

# Ballast that stays. Memory from before the meter can be freed through it, and the limiter's count
# is unsigned: below zero, it would refuse everything.
_KEEL_BYTES = 2 * _HUGE_BYTES

# These hold no memory themselves, and any two of one type behave alike.
_STATELESS = ("CudaMemoryResource", "ManagedMemoryResource", "SystemMemoryResource")

# The driver moves their memory between the host and the card.
_MANAGED = ("ManagedMemoryResource", "SamHeadroomMemoryResource", "SystemMemoryResource")

OnLimit = Callable[["Meter", int, bool], bool]


class _Nowhere(BaseException):
    """Takes any arguments, and passes for an address. It has no bytecode for a signal to stop."""

    __index__ = __int__ = _ALIGNMENT_BYTES.__index__


def chain(resource: Any) -> Iterator[Any]:
    """The resource, the one that it takes its memory from, and so on."""
    while resource is not None:
        yield resource
        resource = getattr(resource, "upstream_mr", None)


class Meter:
    """Counts and limits what ``resource`` passes on to ``upstream``, without entering Python.

    RMM's limiter has no setter, and swapping limiters would lose count of live buffers. So this
    one has a huge limit, and a single allocation of ballast takes all of it but the cap. The
    ballast is too large for the bin that leads upstream, and goes to a resource that does nothing.

    Args:
        on_limit: Called when an allocation is refused, with the meter, the bytes, and whether
            ``upstream`` refused it rather than the limit. It returns true to have it tried again.
    """

    def __init__(self, mr: Any, upstream: Any, on_limit: OnLimit) -> None:
        others_references = sys.getrefcount(upstream)
        self.upstream = upstream
        self._totals = mr.StatisticsResourceAdaptor(upstream)
        self._peaks = mr.StatisticsResourceAdaptor(self._totals)
        nothing = mr.CallbackMemoryResource(_Nowhere, _Nowhere)
        bins = mr.BinningMemoryResource(nothing)
        refusals = _Refusals(self, on_limit)
        bins.add_bin(_HUGE_BYTES, failure_adaptor(mr, self._peaks, refusals.below_limiter))
        self._limiter = mr.LimitingResourceAdaptor(bins, _KEEL_BYTES + 2 * _HUGE_BYTES)
        self._limiter.allocate(_KEEL_BYTES)
        # cuDF will not spill if it finds a failure callback in the chain. It does not look in bins.
        self._stateless = type(upstream).__name__ in _STATELESS
        kind = mr.BinningMemoryResource
        self.resource = (_disguised(kind, type(upstream)) if self._stateless else kind)(upstream)
        self.resource.add_bin(
            _HUGE_BYTES, failure_adaptor(mr, self._limiter, refusals.above_limiter)
        )
        # A pool below the meter grows out of its sight.
        self.pools = [r for r in chain(upstream) if hasattr(r, "pool_size")]
        # Failure callbacks below it, such as cuDF's spilling, never see what it refuses. RMM has
        # no getter for them.
        self.handlers = [
            handler
            for r in chain(upstream)
            if isinstance(r, mr.FailureCallbackResourceAdaptor)
            for handler in gc.get_referents(r)
            if callable(handler) and not isinstance(handler, type)
        ]
        self._own_references = sys.getrefcount(upstream) - others_references
        self.managed = any(type(r).__name__ in _MANAGED for r in chain(upstream))
        # While it is exempt it has no limit, and reports nothing as held.
        self.exempt = self.feeds_pool = False
        self._last_ballast_bytes = 0
        # What was allocated when the newest counters of _peaks began. None while there may be none.
        self._base_bytes: int | None = 0
        self._peaks.push_counters()

    def stands_for(self, resource: Any) -> bool:
        return resource is self.upstream or (
            self._stateless and type(resource) is type(self.upstream)
        )

    def abandoned(self) -> bool:
        """Whether only this meter keeps its upstream, and any pool in it, alive.

        C++ objects, such as cuML's handles, point at the meter with no Python reference. So it
        stays for as long as the user keeps the upstream, and for good if that costs no memory.
        RMM's resources cannot be weakly referenced, hence the counts, which include the argument.
        """
        return not (
            self._stateless
            or self.used_bytes()
            or sys.getrefcount(self.resource) > 2
            or sys.getrefcount(self.upstream) > self._own_references + 1
        )

    def is_pool_doubling(self, size_bytes: int) -> bool:
        """A pool asks for its own size again, then for half and so on, down to what it needs."""
        times = self.used_bytes() // size_bytes if self.feeds_pool and size_bytes else 0
        return times > 0 and self.used_bytes() >> times.bit_length() - 1 == size_bytes

    def used_bytes(self) -> int:
        counted_bytes = 2 * _HUGE_BYTES - self.room_bytes()
        return max(0, counted_bytes - self._ballast_bytes(counted_bytes))

    def _ballast_bytes(self, counted_bytes: int) -> int:
        """The limiter's count shows whether there is any, even after a change was cut short."""
        return self._last_ballast_bytes if counted_bytes > _HUGE_BYTES // 2 else 0

    def held_bytes(self) -> int:
        """A pool never shrinks, so all of it is held."""
        if self.exempt:
            return 0
        used = self.used_bytes()
        return max(used, self.pools[-1].pool_size()) if self.pools else used

    def least_bytes(self) -> int:
        """The limiter counts an allocation before it is made, and the statistics only after."""
        if self.pools or self.exempt:
            return self.held_bytes()
        return max(0, int(self._totals.allocation_counts.current_bytes))

    def take_peak_bytes(self) -> int:
        """Pops only what is sure to be there, since RMM drops an alarm that rings as it raises."""
        base_bytes, self._base_bytes = self._base_bytes, None
        peak = 0 if base_bytes is None else base_bytes + int(self._peaks.pop_counters().peak_bytes)
        self._peaks.push_counters()
        self._base_bytes = int(self._totals.allocation_counts.current_bytes)
        held = self.held_bytes() if self.pools else self._base_bytes
        return 0 if self.exempt else max(0, peak, held)

    def room_bytes(self) -> int:
        """What is left of its limit."""
        return _KEEL_BYTES + 2 * _HUGE_BYTES - int(self._limiter.get_allocated_bytes())

    def set_limit(self, limit_bytes: int | None) -> None:
        limit_bytes = None if self.exempt else limit_bytes
        ballast_bytes = self._ballast_bytes(2 * _HUGE_BYTES - self.room_bytes())
        if limit_bytes is not None:
            limit_bytes -= limit_bytes % _ALIGNMENT_BYTES
            if ballast_bytes == 2 * _HUGE_BYTES - limit_bytes:
                return
        if ballast_bytes:
            self._limiter.deallocate(_ALIGNMENT_BYTES, ballast_bytes)
        while limit_bytes is not None:
            room = max(limit_bytes, self.used_bytes()) // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES
            self._last_ballast_bytes = 2 * _HUGE_BYTES - room
            with contextlib.suppress(MemoryError):  # Another thread got in first.
                self._limiter.allocate(self._last_ballast_bytes)
                return


def _disguised(kind: type, other: type) -> type:
    """Passes ``isinstance`` as ``other``: cudf.pandas, for one, replaces only RMM's default."""
    return type(kind.__name__, (kind,), {"__class__": other})


class _Refusals:
    """Tells the limiter's refusals from the upstream's, which are heard below it first."""

    def __init__(self, meter: Meter, on_limit: OnLimit) -> None:
        # A strong reference would make a cycle, and the upstream would wait for the collector.
        self._meter = weakref.ref(meter)
        self._on_limit = on_limit
        # Not by thread: a different one may make each call for a C++ thread.
        self._sizes: dict[int, bool] = {}

    def below_limiter(self, size_bytes: int, *_: int) -> bool:
        self._sizes[size_bytes] = True
        return False

    def above_limiter(self, size_bytes: int, *_: int) -> bool:
        by_upstream, meter = self._sizes.pop(size_bytes, False), self._meter()
        if meter is None or native.has_deferred():  # A pool tries smaller sizes.
            return False
        return self._on_limit(meter, size_bytes, by_upstream)

"""Caps RMM, and so cuDF and cuML, by putting a meter in each chain of memory resources.

A pool takes more from the card than it is asked for, so its meter goes below it, as it is made.
Any other resource gets a meter above it when it is the current one in a lease. The meters of a
device share RMM's part of the cap: one has all the spare room, and another takes it by asking.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import re
from _thread import get_ident
from types import ModuleType
from typing import Any

from gpu_arbiter._allocators import native
from gpu_arbiter._allocators.base import MIB, Allocator, warn_uncapped
from gpu_arbiter._allocators.blocks import Need
from gpu_arbiter._allocators.cap import Cap
from gpu_arbiter._allocators.rmm_meter import Meter, chain
from gpu_arbiter._boundary import entry, nothing
from gpu_arbiter._errors import GpuLeaseError

# The resources that keep memory for themselves, and the argument that sizes each from the card.
_POOLS = {
    "ArenaMemoryResource": "arena_size",
    "FixedSizeMemoryResource": None,
    "PoolMemoryResource": "initial_pool_size",
}

_GIL_WAS_HELD = (
    f"A C++ thread needed the GIL to ask for more, and could not get it for {native.PATIENCE_S} s. "
    "Release the GIL around that call, or put the call in a gpu_lease(mb=...) that is large enough."
)

# By device.
_meters: dict[int, list[Meter]] = collections.defaultdict(list)
_allocators: dict[int, RmmAllocator] = {}


class RmmAllocator(Allocator):
    start = "grow"
    capped_at_once = True

    def __init__(self, module: ModuleType, device: int, cap: Cap) -> None:
        super().__init__(module, device)
        self._cap = cap
        watch(module)
        self._mr = module.mr
        self._gpu = module._cuda.gpu
        self._meters = _meters[device]
        self._favourite: Meter | None = None  # It has the spare room.
        self._asking: dict[int, Meter] = {}  # By thread.
        self._dropped_peak_bytes = 0
        self._warned = False
        self.limited = False
        _allocators[device] = self

    def enter(self, shared: bool) -> None:
        if not self._cap.passive and self._gpu.getDevice() != self._device:
            self._gpu.setDevice(self._device)
        current = self._mr.get_per_device_resource(self._device)
        if self._favourite is None or self._favourite.resource is not current:
            meter, metered = _metered(self._mr, self._device, current)
            self._favourite = meter
            if metered is not current:
                self._mr._set_unmetered(self._device, metered)
        if len(self._meters) > 1:
            self.flush()
        self._exempt_managed()

    def _exempt_managed(self) -> None:
        """Managed memory is meant to exceed the card, so only a lease with a size limits it."""
        for meter in self._meters[:]:
            if meter.managed:
                meter.exempt = self._cap.grows()

    def enforced(self) -> bool:
        meter = _meter_in(self._device, self._mr.get_per_device_resource(self._device))
        return meter is not None and not meter.pools and not meter.exempt

    def set_limit(self, limit_bytes: int | None) -> None:
        """Moving ballast is slow, and the next block is likely to want it back, so it stays."""
        self.limited = limit_bytes is not None
        if limit_bytes is None:
            return
        self._exempt_managed()
        if len(self._meters) > 1 or self._favourite is None:
            self._hand_over(limit_bytes)
        else:
            self._favourite.set_limit(limit_bytes)
        if self._favourite is not None and self._favourite.pools and not self._warned:
            self._warned = True
            warn_uncapped(
                self.name,
                "its pool can grow past a lease, since it was made before gpu_arbiter was "
                "imported, or without rmm.mr. Import gpu_arbiter first.",
            )

    def _hand_over(self, limit_bytes: int) -> None:
        """Holds each meter to what it has, but for the one that asks, or else the favourite."""
        self.flush()
        needy = self._favourite = self._asking.get(get_ident()) or self._favourite
        for other in self._meters[:]:
            if other is not needy:
                other.set_limit(other.held_bytes())
                limit_bytes -= other.held_bytes()
        if needy is not None:
            needy.set_limit(limit_bytes)

    def ask(self, meter: Meter, size_bytes: int = 0, by_card: bool = False) -> bool:
        """Gives ``meter`` the spare room. Returns whether an allocation should be tried again."""
        self._asking[get_ident()] = meter
        need: Need = "flexible" if meter.is_pool_doubling(size_bytes) else "firm"
        try:
            if by_card:
                return not meter.exempt and self._cap.await_card(self, size_bytes, need)
            if size_bytes:  # The cap rounds sizes up and counts pools whole, so ask the meter too.
                had_room = self._cap.make_room(self, size_bytes, need)
                return had_room or meter.room_bytes() >= size_bytes
            self._cap.share_again(self)
            return False
        finally:
            self._asking.pop(get_ident(), None)

    def lift_limit(self) -> None:
        self.limited = False
        self.flush()
        for meter in self._meters[:]:
            meter.set_limit(None)

    def held_bytes(self) -> int:
        meters = self._meters
        return meters[0].held_bytes() if len(meters) == 1 else sum(map(Meter.held_bytes, meters))

    def least_bytes(self) -> int:
        return sum(map(Meter.least_bytes, self._meters))

    def managed_bytes(self) -> int:
        return sum(meter.used_bytes() for meter in self._meters if meter.exempt)

    def take_peak_bytes(self) -> int:
        peak_bytes = sum(map(Meter.take_peak_bytes, self._meters))
        if self._dropped_peak_bytes:
            peak_bytes, self._dropped_peak_bytes = max(peak_bytes, self._dropped_peak_bytes), 0
        return peak_bytes

    def flush(self) -> None:
        """Lets go of resources that were replaced, so that their pools go back to the card."""
        for meter in self._meters[:]:
            if meter.abandoned():
                self._dropped_peak_bytes = max(self._dropped_peak_bytes, meter.take_peak_bytes())
                self._meters.remove(meter)
                if meter is self._favourite:
                    self._favourite = None

    def out_of_memory_text(self, error: BaseException) -> str | None:
        text = str(error)
        if not isinstance(error, MemoryError) or "bad_alloc" not in text:
            return None
        # Some releases go on to quote the limiter's huge figures.
        return re.sub(r"(Exceeded memory limit(?: \(failed to allocate [^,)]*\))?).*", r"\1", text)

    def hindrance(self) -> str | None:
        return _GIL_WAS_HELD if native.gave_up_on_gil() else None

    def met_limit(self, error: BaseException) -> bool:
        return "Exceeded memory limit" in str(error)


def _meter_in(device: int, resource: Any) -> Meter | None:
    """The meter that all of the resource's allocations pass through, if there is one."""
    for link in chain(resource):
        for meter in _meters[device][:]:
            if meter.resource is link:
                return meter
        if not all(_meter_in(device, one) for one in getattr(link, "bin_mrs", ())):
            break
    return None


def _metered(mr: Any, device: int, resource: Any) -> tuple[Meter, Any]:
    """The resource's meter, which is made if need be, and what to use in the resource's place."""
    if meter := _meter_in(device, resource):
        return meter, resource
    meter = next((one for one in _meters[device][:] if one.stands_for(resource)), None)
    if meter is None:
        meter = Meter(mr, resource, functools.partial(_on_limit, device))
        _meters[device].append(meter)
    return meter, meter.resource


def _on_limit(device: int, meter: Meter, size_bytes: int, by_card: bool) -> bool:
    if _ask(device, meter, size_bytes, by_card):
        return True
    return not by_card and any(handler(size_bytes) for handler in meter.handlers)


@entry(plain=nothing)
def _ask(device: int, meter: Meter, size_bytes: int, by_card: bool) -> bool:
    # cuDF spills at RMM's own error, which is given the reason later.
    with contextlib.suppress(GpuLeaseError):
        return device in _allocators and _allocators[device].ask(meter, size_bytes, by_card)
    return False


def watch(rmm: Any) -> None:
    """Follows the pools that are made and the resources that are set. It does not start CUDA.

    Outside a lease, the only effect is a meter with no limit below each new pool.
    """
    mr, gpu = rmm.mr, rmm._cuda.gpu
    if hasattr(mr, "_set_unmetered"):
        return
    set_resource = mr._set_unmetered = mr.set_per_device_resource

    @functools.wraps(set_resource)
    @entry(plain=set_resource)
    def set_per_device_resource(device: int, mr: Any) -> None:
        set_resource(device, mr)
        if (allocator := _allocators.get(device)) and allocator.limited:
            meter, metered = _metered(rmm.mr, device, mr)
            set_resource(device, metered)
            allocator.ask(meter)

    @functools.wraps(mr.set_current_device_resource)
    def set_current_device_resource(mr: Any) -> None:
        set_per_device_resource(gpu.getDevice(), mr)

    def available_device_memory() -> tuple[int, int]:
        free_bytes, total_bytes = card_memory()
        allocator = _allocators.get(gpu.getDevice())
        return allocator._cap.free_bytes(free_bytes) if allocator else free_bytes, total_bytes

    card_memory = getattr(mr, "available_device_memory", lambda: (0, 0))
    for function in (set_per_device_resource, set_current_device_resource, available_device_memory):
        if hasattr(mr, function.__name__):
            # So that Spark still pickles it by name.
            function.__module__, function.__qualname__ = mr.__name__, function.__name__
            setattr(mr, function.__name__, function)
    for name in _POOLS:
        if hasattr(mr, name):
            setattr(mr, name, _metered_pool_class(rmm, getattr(mr, name)))
    # ``reinitialize`` looks for this in one of the two, depending on the release.
    for owner in (rmm.rmm, mr):
        if hasattr(owner, "_initialize"):
            owner._initialize = _metered_initialize(rmm, owner._initialize)


def _metered_pool_class(rmm: Any, original: Any) -> type:
    class StandsForOriginal(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return issubclass(type(instance), original if cls is Pool else cls)

    @entry(plain=lambda upstream, args, kwargs: (upstream, args, kwargs))
    def arguments(upstream: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if all(type(r).__name__ != "PinnedHostMemoryResource" for r in chain(upstream)):
            device = rmm._cuda.gpu.getDevice()
            meter, upstream = _metered(rmm.mr, device, upstream)
            meter.feeds_pool |= original.__name__ == "PoolMemoryResource"
            if (allocator := _allocators.get(device)) and allocator.limited:
                allocator.ask(meter)
                if not meter.exempt:
                    args, kwargs = _sized(original.__name__, meter.room_bytes(), args, kwargs)
        return upstream, args, kwargs

    class Pool(original, metaclass=StandsForOriginal):  # type: ignore[misc]
        def __new__(cls, upstream_mr: Any, *args: Any, **kwargs: Any) -> Any:
            metered, args, kwargs = arguments(upstream_mr, args, kwargs)
            pool = original.__new__(cls, metered, *args, **kwargs)
            pool._users_upstream = upstream_mr
            return pool

        def get_upstream(self) -> Any:
            return self._users_upstream

    Pool.__name__ = Pool.__qualname__ = original.__name__
    Pool.__module__, Pool.__doc__ = rmm.mr.__name__, original.__doc__
    return Pool


def _sized(
    kind: str, room_bytes: int, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """With no size given, RMM takes half of the card's free memory. This makes it the lease's."""
    name = _POOLS[kind]
    if name is None or (args[0] if args else kwargs.get(name)) is not None:
        return args, kwargs
    half_bytes = room_bytes // (2 * MIB) * MIB
    return (half_bytes, *args[1:]), {k: v for k, v in kwargs.items() if k != name}


def _metered_initialize(rmm: Any, initialize: Any) -> Any:
    """RMM builds its pool in compiled code, where ``watch`` cannot see. So that is done here."""

    @functools.wraps(initialize)
    def metered(
        *,
        pool_allocator: bool = False,
        initial_pool_size: Any = None,
        maximum_pool_size: Any = None,
        devices: Any = 0,
        logging: bool = False,
        log_file_name: str | None = None,
        **rest: Any,
    ) -> None:
        mr, gpu = rmm.mr, rmm._cuda.gpu
        initialize(devices=devices, **rest)
        try:
            before = gpu.getDevice()
        except gpu.CUDARuntimeError:  # There is no GPU, and RMM has warned of that.
            return
        try:
            for device in [devices] if isinstance(devices, int) else devices or [0]:
                gpu.setDevice(device)
                # In a lease this meters it, and frees the old pool before the new one is made.
                mr.set_per_device_resource(device, mr.get_per_device_resource(device))
                resource = mr.get_per_device_resource(device)
                if pool_allocator:
                    resource = mr.PoolMemoryResource(resource, initial_pool_size, maximum_pool_size)
                if logging:
                    resource = mr.LoggingResourceAdaptor(resource, log_file_name)
                mr.set_per_device_resource(device, resource)
        finally:
            gpu.setDevice(before)

    return metered

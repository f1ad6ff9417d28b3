"""Caps CuPy through the limit of its default pool."""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from gpu_arbiter._allocators import cupy_sort
from gpu_arbiter._allocators.base import Allocator, Appetite
from gpu_arbiter._allocators.cap import Cap
from gpu_arbiter._allocators.library import Hook
from gpu_arbiter._boundary import entry, nothing
from gpu_arbiter._libraries import original

_by_device: dict[int, CupyAllocator] = {}

# Stands for the pool until its first allocation. Any call to the real one would start CUDA.
_UNUSED_POOL = SimpleNamespace(
    _real_free=int, free_bytes=int, set_limit=int, total_bytes=int, used_bytes=int
)


class CupyAllocator(Allocator):
    start = "grow"

    @classmethod
    def watch_uses(cls, module: Any, hook: Hook) -> Callable[[], None]:
        """A use is an allocation, or a call that makes a context. Taking a name is neither."""
        cuda, arm_names = module.cuda, super().watch_uses(module, hook)
        _wrap_default_pool(module)
        _watch_free_memory(cuda)
        for owner, names in [
            (cuda, ["set_allocator"]),
            (cuda.Device, ["__enter__", "synchronize", "use"]),
            (cuda.Stream, ["__init__"]),
            (cuda.runtime, ["deviceSynchronize", "free", "malloc", "setDevice"]),
        ]:
            for name in names:
                _watch_call(owner, name)

        def error(text: str) -> Exception:
            made: Exception = cuda.memory.OutOfMemoryError(0, 0)
            made.args = (text,)
            return made

        def arm() -> None:
            _Asking.first_use = functools.partial(hook.use, "grow", error=error)
            _Asking.only_allocations = hook.awaits_allocation
            if not isinstance(cuda.get_allocator(), _Asking):  # Nothing hears of its allocations.
                arm_names()

        return arm

    def __init__(self, module: ModuleType, device: int, cap: Cap) -> None:
        super().__init__(module, device)
        self._cap = cap
        self._cuda = module.cuda
        self._runtime = module.cuda.runtime
        self._default_pool = module.get_default_memory_pool()
        self._limit_bytes: int | None = None
        # What the pool's limit may be if the user has not set it: two, while it is being changed.
        self._own_limits: list[int | None] = []
        self._users_limit_bytes = 0
        self.unused = cap.passive and not cap.observing
        self._pool().total_bytes()  # Fails now if CUDA does not work.
        self._shared = self.expects_use = False
        # The most that the pool held as the job emptied it, since the peak was last taken.
        self._freed_bytes = 0
        self._followed: object = None
        self.appetite = Appetite.ROUTED if self.routes_to() else Appetite.ASKS
        if not _by_device:
            cupy_sort.guard(module)
            _watch_set_allocator(self._cuda)
            _watch_free_memory(self._cuda)
            _watch_get_limit(self._cuda, self._default_pool)
            _watch_emptying(self._cuda, self._default_pool)
        _by_device[device] = self

    def _pool(self) -> Any:
        """The pool acts on the calling thread's device."""
        if self.unused:
            return _UNUSED_POOL
        if self._runtime.getDevice() != self._device:
            self._runtime.setDevice(self._device)
        return self._default_pool

    def enter(self, shared: bool) -> None:
        self._shared = shared
        self.unused &= self._cap.passive
        pool = self._pool()
        if not shared:
            return
        if self._cuda.get_allocator() is not self._followed:
            self._follow_allocator()
        elif self.appetite is Appetite.ROUTED and pool.total_bytes():
            self.flush()

    def _follow_allocator(self) -> None:
        _wrap_default_pool(self._module)
        # While CuPy routes to RMM, RMM gets all its room at once. To ask for it later RMM would
        # need the GIL, and a C++ thread whose caller holds the GIL could not have it.
        appetite = Appetite.ROUTED if self.routes_to() else Appetite.ASKS
        if appetite is Appetite.ROUTED:
            self.flush()
        if appetite is not self.appetite:
            self.appetite = appetite
            self._cap.share_again(self)
        self._followed = self._cuda.get_allocator()

    def expect_use(self) -> None:
        self.expects_use = True

    def enforced(self) -> bool:
        if self._cuda.get_allocator() == self._default_pool.malloc:
            return self.unused or bool(0 < self._read_limit() <= (self._limit_bytes or 0))
        return False

    def routes_to(self) -> str | None:
        # Importing cuDF or cuML does this.
        name = getattr(self._cuda.get_allocator(), "__name__", None)
        return "rmm" if name == "rmm_cupy_allocator" else None

    def set_limit(self, limit_bytes: int | None) -> None:
        pool = self._pool()
        if (current := self._read_limit()) not in self._own_limits:
            self._users_limit_bytes = current
        if limit_bytes is not None:  # To CuPy, 0 means no limit.
            limit_bytes = max(1, min(limit_bytes, self._users_limit_bytes or limit_bytes))
        self._own_limits.append(limit_bytes)
        pool.set_limit(limit_bytes or self._users_limit_bytes)
        self._limit_bytes, self._own_limits = limit_bytes, [limit_bytes]

    def _read_limit(self) -> int:
        return 0 if self.unused else int(self._pool()._real_limit())

    def held_bytes(self) -> int:
        return int(self._pool().total_bytes())

    def live_bytes(self) -> int:
        return int(self._pool().used_bytes())

    def least_bytes(self) -> int:
        pool = self._pool()
        return int(pool.used_bytes() + pool.free_bytes())

    def take_peak_bytes(self) -> int:
        peak_bytes = max(self.held_bytes(), self._freed_bytes)
        self._freed_bytes = 0
        return peak_bytes

    def flush(self) -> None:
        self._pool()._real_free()

    def out_of_memory_text(self, error: BaseException) -> str | None:
        return str(error) if isinstance(error, self._cuda.memory.OutOfMemoryError) else None

    def met_limit(self, error: Any) -> bool:
        return _passes(error, error._limit)

    @entry(plain=nothing)
    def prepare(self, size: int) -> bool:
        """For an allocation that may not fit. Returns whether a growing lease has refused it."""
        pool, cap = self._default_pool, self._cap
        if self.expects_use:
            self.expects_use = False
            if grower := cap.grower():
                grower.allocates()
        # The pool was unused, or the user has set a limit and the lower of the two is to stand.
        if self._limit_bytes not in (None, pool._real_limit()):
            self.unused = False
            cap.share_again(self)
        return _at_limit(pool, size) and not cap.make_room(self, size) and cap.grower() is not None

    @entry(plain=nothing)
    def should_retry(self, error: Any, size: int, seemed_to_fit: bool) -> bool:
        """Not if it passes the user's own limit, which is read afresh as room is made."""
        if self.met_limit(error):
            had_room = self._cap.make_room(self, error._size)
            return had_room and not _passes(error, self._users_limit_bytes)
        # The card refused it, or a thread freed memory before CuPy read its total.
        return not seemed_to_fit or self._cap.await_card(self, size)


def _at_limit(pool: Any, size: int) -> bool:
    """At its limit CuPy collects garbage before it gives up, which takes tens of milliseconds."""
    return bool(0 < pool._real_limit() < pool.total_bytes() + size and pool.free_bytes() < size)


def _passes(error: Any, limit_bytes: int) -> bool:
    return bool(0 < limit_bytes < error._total + error._size)


def _watch_set_allocator(cuda: Any) -> None:
    """Importing cuDF or cuML changes the allocator, often in the middle of a lease."""
    set_allocator = original(cuda, "set_allocator")

    @entry(plain=nothing)
    def follow() -> None:
        for allocator in _by_device.values():
            if allocator._limit_bytes is not None:
                allocator.enter(allocator._shared)

    @functools.wraps(set_allocator)
    def set_and_follow(*args: Any, **kwargs: Any) -> None:
        set_allocator(*args, **kwargs)
        follow()

    set_and_follow.__module__ = cuda.__name__  # So that Spark still pickles it by name.
    cuda.set_allocator = set_and_follow


def _watch_call(owner: Any, name: str) -> None:
    function = getattr(owner, name)

    @functools.wraps(function)
    def use_and_call(*args: Any, **kwargs: Any) -> Any:
        if _Asking.first_use and not _Asking.only_allocations():
            _note_use()
        return function(*args, **kwargs)

    if isinstance(owner, type):
        _set_on_class(owner, **{name: use_and_call})
    else:
        use_and_call.__module__ = owner.__name__  # So that Spark still pickles it by name.
        setattr(owner, name, use_and_call)


def _note_use() -> None:
    if (use := _Asking.first_use) and use():
        _Asking.first_use = None


def _watch_free_memory(cuda: Any) -> None:
    runtime, card_info = cuda.runtime, original(cuda.runtime, "memGetInfo")

    @functools.wraps(card_info)
    def info() -> tuple[int, int]:
        _note_use()
        free_bytes, total_bytes = card_info()
        allocator = _by_device.get(runtime.getDevice())
        return allocator._cap.free_bytes(free_bytes) if allocator else free_bytes, total_bytes

    def device_info(device: Any) -> tuple[int, int]:
        with cuda.Device(device.id):
            return info()

    info.__module__ = runtime.__name__
    runtime.memGetInfo = info
    _set_on_class(cuda.Device, mem_info=property(device_info))


def _watch_get_limit(cuda: Any, default_pool: Any) -> None:
    """A job that saved the limit and restored it later would keep a growing lease at that size."""
    real_limit = original(cuda.MemoryPool, "get_limit")

    @entry()
    def get_limit(pool: Any) -> Any:
        limit_bytes = real_limit(pool)
        ours = pool is default_pool and _by_device.get(cuda.runtime.getDevice())
        hidden = ours and ours._cap.grows() and limit_bytes == ours._limit_bytes
        return ours._users_limit_bytes if ours and hidden else limit_bytes

    _set_on_class(cuda.MemoryPool, _real_limit=real_limit, get_limit=get_limit)


def _watch_emptying(cuda: Any, default_pool: Any) -> None:
    """The pool keeps no peak, so what it held only briefly would pass for another library's."""
    real_free = original(cuda.MemoryPool, "free_all_blocks")

    @entry()
    def note_and_free(ours: CupyAllocator, stream: Any) -> None:
        ours._freed_bytes = max(ours._freed_bytes, default_pool.total_bytes())
        real_free(default_pool, stream)

    def free_all_blocks(pool: Any, stream: Any = None) -> None:
        if ours := pool is default_pool and _by_device.get(cuda.runtime.getDevice()):
            note_and_free(ours, stream)
        else:
            real_free(pool, stream)

    _set_on_class(cuda.MemoryPool, _real_free=real_free, free_all_blocks=free_all_blocks)


def _set_on_class(kind: type, **attributes: object) -> None:
    """A compiled class refuses ``setattr``, so this writes to the dictionary behind it."""
    gc.get_referents(vars(kind))[0].update(attributes)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))


def _wrap_default_pool(cupy: Any) -> None:
    cuda, pool = cupy.cuda, cupy.get_default_memory_pool()
    if not isinstance(cuda.get_allocator(), _Asking) and cuda.get_allocator() == pool.malloc:
        cuda.memory.set_allocator(_Asking(cuda, pool))


class _Asking:
    """The default pool's ``malloc``. It tells the hook of a first use, and asks for room."""

    first_use: Callable[[], bool] | None = None
    only_allocations: Callable[[], bool]

    def __init__(self, cuda: Any, pool: Any) -> None:
        self._cuda = cuda
        self._malloc = pool.malloc
        # Other code tells allocators apart by name, and finds the pool through the bound method.
        functools.update_wrapper(self, pool.malloc, updated=())
        self.__self__ = pool

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self._malloc)

    def __hash__(self) -> int:
        return hash(self._malloc)

    def __call__(self, size: int) -> Any:
        if _Asking.first_use:
            _note_use()
        allocator = _by_device and _by_device.get(self._cuda.runtime.getDevice())
        if not allocator:
            return self._malloc(size)
        # Most allocations change nothing of ours, and so need not cross the boundary.
        pool = self.__self__
        unusual = allocator.expects_use or allocator._limit_bytes not in (None, pool._real_limit())
        refused = (unusual or _at_limit(pool, size)) and allocator.prepare(size)
        seemed_to_fit = False
        while True:
            try:
                return self._malloc(size)
            except self._cuda.memory.OutOfMemoryError as error:
                allocator.unused = False
                # One allocation is refused once.
                if refused or not allocator.should_retry(error, size, seemed_to_fit):
                    raise
                seemed_to_fit |= not allocator.met_limit(error)

"""``gpu_lease``: its arguments, and its forms as a context manager and a decorator."""

from __future__ import annotations

import functools
import math
import numbers
import sys
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Sequence
from types import TracebackType
from typing import Any, Literal, TypeVar, Union, cast, overload

from gpu_arbiter._allocators.base import MIB
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.lease import Lease, OpenLease
from gpu_arbiter._worker.opening import close_lease, new_lease, open_lease

F = TypeVar("F", bound=Callable[..., Any])

Mb = Union[float, Literal["all", "auto"], None]

_MAX_MB = 1 << 29
_MAX_TIMEOUT_S = 1e9
_MAX_NAME_LENGTH = 200


@overload
def gpu_lease(mb: F) -> F: ...


@overload
def gpu_lease(
    mb: Mb = None,
    *,
    timeout: float | None = None,
    name: str | None = None,
    allow_cpu: bool = False,
) -> LeaseRequest: ...


def gpu_lease(
    mb: object = None,
    *,
    timeout: float | None = None,
    name: str | None = None,
    allow_cpu: bool = False,
) -> object:
    """Waits for a slice of the executor's GPU, and caps this process's allocators to it.

    Each Python worker otherwise takes the card for its own, and whichever allocates last dies::

        with gpu_lease(mb=2000):
            import cupy as cp
            result = cp.asarray(batch).get()

    It also decorates functions and generators. Nested and concurrent leases in one process add up.
    Outside a Spark task it only caps, so a UDF can be unit-tested. It is not isolation: a library
    missing from ``lease.enforced`` can still take more.

    Args:
        mb: The most MiB that this process may hold inside the block, counting what earlier blocks
            of this stage or this name left in it. ``"all"`` is the most that the task could get;
            ``None`` is a task slot's share, at least 2048. ``"auto"`` grows as CuPy, RMM and
            PyTorch allocate. Other libraries are measured, and a task that fails beside others
            runs again.
        timeout: The most seconds to wait. By default a wait lasts while the holders are working.
        name: Its name in errors and in ``status``; by default the function's.
        allow_cpu: With no GPU, yield a lease whose ``device`` is ``None`` rather than raise.

    Raises:
        GpuLeaseError: On entry, if the lease cannot be granted.
    """
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not isinstance(allow_cpu, bool):
        raise TypeError(f"allow_cpu must be True or False, not {allow_cpu!r}")
    if callable(mb):
        return LeaseRequest("share", _seconds(timeout), name, allow_cpu)(mb)
    return LeaseRequest(parse_size(mb), _seconds(timeout), name, allow_cpu)


gpu_lease.__module__ = "gpu_arbiter"


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def parse_size(mb: Any, argument: str = "mb") -> Size:
    if type(mb) is int and 0 < mb < _MAX_MB:  # Each block comes this way, so it is kept quick.
        return mb * MIB
    if _is_number(mb):
        if not 0 < float(max(min(mb, _MAX_MB), 0)) < _MAX_MB:
            raise ValueError(
                f"{argument} must be a positive number of MiB, below {_MAX_MB}, not {mb!r}"
            )
        return int(math.ceil(mb)) * MIB
    if mb is None:
        return "share"
    if isinstance(mb, str) and mb == "all":
        return "all"
    if isinstance(mb, str) and mb == "auto":
        return "auto"
    raise TypeError(f'{argument} must be a number of MiB, "all", "auto" or None, not {mb!r}')


def _seconds(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if not _is_number(timeout):
        raise TypeError(f"timeout must be a number of seconds or None, not {timeout!r}")
    if not timeout >= 0:
        raise ValueError(f"timeout must be 0 or more seconds, not {timeout!r}")
    return float(min(timeout, _MAX_TIMEOUT_S))


class _Exit:
    """Gives each ``with`` an ``__exit__`` of its own, which is freed as that block ends.

    A signal can stop any Python function before its first line. Its lease is then closed as it is
    freed. A bound method would not do, since Python frees that before it runs.
    """

    def __get__(self, request: LeaseRequest | None, kind: type) -> Callable[..., None]:
        if request is None:
            return LeaseRequest._exit
        own_exit = functools.partial(request._exit, own=[])
        request._exits[threading.get_ident()] = weakref.ref(own_exit)
        return own_exit


class LeaseRequest:
    """What ``gpu_lease`` returns. It can be pickled, and entered any number of times."""

    def __init__(
        self, size: Size, timeout: float | None, name: str | None, allow_cpu: bool
    ) -> None:
        self._size = size
        self._timeout = timeout
        self._name = name
        self._allow_cpu = allow_cpu
        self._entered: list[OpenLease] = []
        # By thread: the `__exit__` that was last taken, as `with` does just before it enters.
        self._exits: dict[int, weakref.ref[Any]] = {}

    def __enter__(self) -> Lease:
        name = self._name or sys._getframe(1).f_code.co_name
        opened = new_lease(self._size, name[:_MAX_NAME_LENGTH], self._timeout, self._allow_cpu)
        if (own_exit := self._exits.pop(threading.get_ident(), None)) and own_exit():
            opened.owner = weakref.ref(own_exit(), lambda _: self._close(opened, GeneratorExit()))
            cast(Any, own_exit()).keywords["own"].append(opened)
        open_lease(opened, self._size)
        self._entered.append(opened)
        return opened.lease

    __exit__ = _Exit()

    def _exit(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
        own: Sequence[OpenLease] = (),
    ) -> None:
        opened = (own or self._entered)[-1]
        if not own and len(self._entered) > 1:
            # Threads may share a request, and a generator may end on another than it began on.
            thread = threading.get_ident()
            opened = next((x for x in self._entered[::-1] if x.thread == thread), opened)
        self._close(opened, error)

    def _close(self, opened: OpenLease, error: BaseException | None) -> None:
        if opened in self._entered:
            self._entered.remove(opened)
        close_lease(opened, error)

    def __reduce__(self) -> tuple[Any, ...]:
        return self._remake(self._name), ()

    def _remake(self, name: str | None) -> Callable[[], LeaseRequest]:
        """A call to ``gpu_lease``, so that a pickle names nothing that a later release may move."""
        size = self._size
        mb: Any = size // MIB if isinstance(size, int) else None if size == "share" else size
        options = {"timeout": self._timeout, "name": name, "allow_cpu": self._allow_cpu}
        return cast("Callable[[], LeaseRequest]", functools.partial(gpu_lease, mb, **options))

    def __call__(self, function: F) -> F:
        import inspect

        if hasattr(function, "evalType"):
            raise TypeError("Put @gpu_lease below @udf or @pandas_udf, so that it runs in the task")
        asynchronous = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
        if asynchronous or inspect.isclass(function) or not callable(function):
            raise TypeError(f"gpu_lease decorates functions and generators, not {function!r}")
        name = self._name or getattr(function, "__name__", type(function).__name__)
        # Spark pickles the wrappers by value, so they refer to no global of this module.
        request = self._remake(name)

        def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
            with request():
                return (yield from function(*args, **kwargs))

        def iterate(items: Iterable[Any]) -> Generator[Any, Any, Any]:
            with request():
                return (yield from items)

        def plain(*args: Any, **kwargs: Any) -> Any:
            with request():
                result = function(*args, **kwargs)
            # A generator does its work later, so that needs the lease too.
            lazy = isinstance(result, map) or inspect.isgenerator(result)
            return iterate(result) if lazy else result

        wrapper = functools.wraps(function)(
            generator if inspect.isgeneratorfunction(function) else plain
        )
        # Spark counts a UDF's arguments with getfullargspec, which ignores __wrapped__.
        wrapper.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return cast(F, wrapper)

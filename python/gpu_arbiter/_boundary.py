"""The one way into the worker's code, from a GPU library or from ``gpu_lease``.

That code runs inside the user's allocations, where Python may run a finalizer or a signal handler
at any line. So a thread that is *inside* holds the one lock, but for its waits, and no garbage is
collected. No step undoes itself when it is cut short: the ``repairs`` do that for all of them.
"""

from __future__ import annotations

import _thread
import functools
import gc
import os
import threading
from _thread import get_ident
from collections.abc import Callable
from typing import Any, TypeVar, cast

from gpu_arbiter._errors import GpuLeaseError
from gpu_arbiter._foreign import ignoring

F = TypeVar("F", bound=Callable[..., Any])

# Each makes one module's state agree with the open leases, and can be run any number of times.
repairs: list[Callable[[], None]] = []

# Whoever has stopped garbage collection, and whether it is to start again after the last of them.
# python/native/callbacks.cpp changes these too.
pausers: set[int] = set()
was_collecting = [False]

# It is never taken twice. An RLock knows its owner, which a thread that was interrupted does not.
_lock: Any = threading.RLock()

# By thread: whether a library has called it, and the lock on which it sleeps.
_inside: dict[int, bool] = {}
_sleepers: dict[int, Any] = {}


def entry(plain: Callable[..., Any] | None = None, in_library: bool = True) -> Callable[[F], F]:
    """Makes a function run inside.

    Args:
        plain: Takes the call instead if the thread is inside already, and must not wait. Without
            it the function itself does, which suits one that only reads, or that only we call.
        in_library: Whether the caller may hold a library's mutex, which a finalizer could need.
            Garbage collection then stays off during waits too.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def enter(*args: Any, **kwargs: Any) -> Any:
            if (thread := get_ident()) in _inside:
                return (plain or function)(*args, **kwargs)
            try:
                try:
                    _come_in(thread, in_library)
                    result = function(*args, **kwargs)
                    _go_out(thread)
                    return result
                except BaseException:
                    _recover(thread)
                    raise
            except BaseException:  # The recovery from an error can itself be interrupted.
                try:
                    if thread in _inside:
                        _recover(thread)
                finally:
                    _go_out(thread)
                raise

        return cast(F, enter)

    return decorate


def nothing(*_: object, **__: object) -> None:
    """The ``plain`` of a function that only adds to what a library does."""


def force_out() -> None:
    """For a thread that cannot be inside, in case signals have cut every recovery short."""
    _go_out(get_ident())


def repair() -> None:
    for step in repairs:
        with ignoring(Exception):  # After a CUDA fault, every call to a library fails.
            step()
    notify_all()


def wait(timeout_s: float | None = None) -> None:
    """Sleeps until ``notify_all``. An interrupted ``threading.Condition`` can lose its lock."""
    sleep = _sleepers[get_ident()] = _thread.allocate_lock()
    sleep.acquire()
    aside(sleep.acquire, True, -1 if timeout_s is None else min(timeout_s, _thread.TIMEOUT_MAX))


def notify_all() -> None:
    for sleep in list(_sleepers.values()):
        if sleep.locked():
            sleep.release()
    _sleepers.clear()


def aside(function: Callable[..., object], *args: object) -> None:
    """Lets other threads in while ``function`` blocks."""
    thread = get_ident()
    if _lock._is_owned():
        try:
            _lock.release()
            if not _inside.get(thread):
                _resume(thread)
            function(*args)
        finally:
            if thread in _inside:
                _come_in(thread, _inside[thread])
    if thread not in _inside:
        raise GpuLeaseError("This process was forked from one that was taking a GPU lease.")


def start_thread(function: Callable[..., None], *args: object) -> None:
    """It is inside from first to last, so that no finalizer can make it wait for itself."""
    pausers.add(_thread.start_new_thread(entry(in_library=False)(function), args))


def _come_in(thread: int, in_library: bool) -> None:
    _inside[thread] = in_library
    pausers.add(thread)
    if gc.isenabled():
        was_collecting[0] = True
        gc.disable()
    if not _lock._is_owned():
        _lock.acquire()


def _go_out(thread: int) -> None:
    if _lock._is_owned():
        _lock.release()
    _inside.pop(thread, None)
    _resume(thread)


def _resume(thread: int) -> None:
    pausers.discard(thread)
    if not pausers and was_collecting[0]:
        # On one line, since another thread that came in between the two would go unprotected.
        was_collecting[0], _ = False, gc.enable()  # type: ignore[func-returns-value]


def _recover(thread: int) -> None:
    _come_in(thread, True)
    repair()
    _go_out(thread)


def _forget_parent() -> None:
    _lock._at_fork_reinit()
    _inside.clear()
    pausers.clear()
    _resume(0)
    notify_all()


os.register_at_fork(after_in_child=_forget_parent)

"""Loads the library that is built from ``python/native``, through which PyTorch and RMM call us.

No exception can pass through their C++. So a callback that raises refuses its allocation, and its
error is *deferred*: it is raised in the Python code that called the library.
"""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import pkgutil
import sys
from types import FrameType
from typing import Any

from gpu_arbiter import _boundary
from gpu_arbiter._errors import GpuLeaseError
from gpu_arbiter._foreign import is_foreign

# How long a library's own thread waits while no thread can get the GIL.
PATIENCE_S = 10

# The number of `memfd_create`, for which glibc has no function before 2.27.
_MEMFD_CREATE = {"aarch64": 279, "x86_64": 319}

# The error of a thread that no Python code called, such as autograd's.
orphaned: list[BaseException] = []


class _Python(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.py_object) for name in ("isenabled", "disable", "enable")),
        *((name, ctypes.py_object) for name in ("pausers", "was_collecting", "defer")),
        ("patience_s", ctypes.c_long),
        ("gave_up", ctypes.c_bool),
    ]


@functools.cache
def library() -> ctypes.CDLL:
    """Through memory, since the package may be in a jar, or on a disk mounted ``noexec``."""
    machine = os.uname().machine
    code = pkgutil.get_data(__name__, f"native-{machine}.so")
    # It stays open, or the loader would take the next library under this number for ours.
    handle = ctypes.CDLL(None).syscall(_MEMFD_CREATE[machine], b"gpu-arbiter", 1)  # MFD_CLOEXEC
    os.write(handle, code or b"")
    loaded = ctypes.CDLL(f"/proc/self/fd/{handle}")
    objects = gc.isenabled, gc.disable, gc.enable, _boundary.pausers, _boundary.was_collecting
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((*objects, defer)))  # It may call as Python exits.
    ctypes.pointer(_python(loaded))[0] = _Python(*objects, defer, PATIENCE_S)
    return loaded


def _python(loaded: ctypes.CDLL) -> _Python:
    return _Python.in_dll(loaded, "arbiter_python")


def gave_up_on_gil() -> bool:
    """Whether a library's thread has, since the last call."""
    if not library.cache_info().currsize:
        return False
    python = _python(library())
    gave_up, python.gave_up = python.gave_up, False
    return bool(gave_up)


def address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def file_and_name(code: int) -> tuple[bytes, bytes]:
    """The library and the exported function that an address is in. Either may be empty."""
    info = (ctypes.c_char_p * 4)()  # A Dl_info.
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(code), info)
    return info[0] or b"", info[2] or b""


def defer(error: BaseException) -> None:
    """Python lets a trace function raise, in place of the library's error or at the next line."""
    if caller := sys._getframe().f_back:
        caller.f_trace = functools.partial(raise_deferred, error)
        sys.settrace(sys.gettrace() or functools.partial(raise_deferred, error))
    else:
        orphaned[:] = [error]


def raise_deferred(error: BaseException, frame: FrameType, event: str, argument: Any) -> None:
    if event == "exception" and isinstance(error, GpuLeaseError) and is_foreign(argument[1]):
        raise argument[1]
    if event != "call":
        raise error


def has_deferred() -> bool:
    """For a callback. If so, it is to refuse whatever else the library tries."""
    caller = sys._getframe(1).f_back
    return getattr(caller and caller.f_trace, "func", None) is raise_deferred

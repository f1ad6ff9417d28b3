"""The Python side of c/account.h."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from ctypes import POINTER, Structure, c_bool, c_char, c_char_p, c_int, c_int32, c_int64, c_void_p
from pathlib import Path

from simgpu._paths import LIB

MAX_GPUS = 32
MAX_HOLDINGS = 256
BREAKS = ("never", "global", "always")
CHECKPOINTS = ("unsupported", "free", "keep")
PIDS = ("shown", "hidden", "host")


class Gpu(Structure):
    _fields_ = (
        ("name", c_char * 64),
        ("uuid", c_char * 48),
        ("total_bytes", c_int64),
        ("reserved_bytes", c_int64),
        ("context_bytes", c_int64),
        ("context_start_bytes", c_int64),
        ("unowned_bytes", c_int64),
        ("page_bytes", c_int64),
        ("return_us", c_int64),
        ("allocate_us", c_int64),
        ("free_us", c_int64),
        ("context_us", c_int64),
        ("reading_us", c_int64),
        ("parent", c_int32),
        ("exclusive", c_int32),
        ("unified", c_int32),
        ("forks_hold", c_int32),
        ("nvml_sees_allocations", c_int32),
        ("pool_trims", c_int32),
        ("pool_reuses", c_int32),
        ("free_waits", c_int32),
        ("free_breaks_capture", c_int32),
        ("checkpoints", c_int32),
    )


class Machine(Structure):
    _fields_ = (
        ("gpus", Gpu * MAX_GPUS),
        ("cuda_order", c_int32 * MAX_GPUS),
        ("card_count", c_int32),
        ("gpu_count", c_int32),
        ("pids", c_int32),
        ("old_driver", c_int32),
        ("broken_nvml", c_int32),
        ("wide_records", c_int32),
        ("cuda_version", c_int32),
        ("driver_version", c_char * 32),
    )


class Usage(Structure):
    _fields_ = (
        ("used_bytes", c_int64),
        ("free_bytes", c_int64),
        ("peak_bytes", c_int64),
        ("refusals", c_int64),
        ("process_count", c_int64),
        ("processes", c_int64 * 2 * MAX_HOLDINGS),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    path = LIB / "libsimgpu.so"
    if not path.exists():
        raise RuntimeError(f"{path} is missing: run `PYTHONPATH=tests python -m simgpu.build`")
    library = ctypes.CDLL(str(path), use_errno=True)
    library.account_open.argtypes = (c_char_p, c_bool)
    library.account_open.restype = c_void_p
    library.account_close.argtypes = (c_void_p,)
    library.account_reset.argtypes = (c_void_p, POINTER(Machine))
    library.account_usage.argtypes = (c_void_p, c_int, POINTER(Usage))
    library.account_set_nvml_failing.argtypes = (c_void_p, c_bool)
    return library


class Account:
    """An open account file, created if need be."""

    def __init__(self, path: Path) -> None:
        self._handle = _library().account_open(bytes(path), True)
        if not self._handle:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()), str(path))
        weakref.finalize(self, _library().account_close, self._handle).atexit = False

    def reset(self, machine: Machine) -> None:
        _library().account_reset(self._handle, machine)

    def set_nvml_failing(self, failing: bool) -> None:
        _library().account_set_nvml_failing(self._handle, failing)

    def usage(self, gpu: int) -> Usage:
        usage = Usage()
        _library().account_usage(self._handle, gpu, usage)
        return usage

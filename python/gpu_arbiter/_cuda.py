"""Finds GPUs through the CUDA driver. Nothing here creates a context."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import uuid
from typing import NamedTuple

from gpu_arbiter._foreign import ignoring


class Device(NamedTuple):
    ordinal: int
    uuid: str
    total_bytes: int


def has_started() -> bool:
    """Whether CUDA has started in this process, and so has read CUDA_VISIBLE_DEVICES."""
    return _call_if_loaded("cuDeviceGetCount", _out())


def has_context(ordinal: int) -> bool:
    """Whether this process has used that GPU already."""
    active = ctypes.c_int(0)
    _call_if_loaded("cuDevicePrimaryCtxGetState", ordinal, _out(), ctypes.byref(active))
    return bool(active.value)


def free_during_captures() -> None:
    """Lets this thread free memory without spoiling a graph that another thread is capturing."""
    relaxed = ctypes.c_int(2)
    _call_if_loaded("cuThreadExchangeStreamCaptureMode", ctypes.byref(relaxed))


class DeviceKeeping:
    """Puts the thread back on its device, if it is ``wanted``: where the job is to choose that.

    Measuring a library selects the lease's device.
    """

    def __init__(self, wanted: bool = True) -> None:
        self._context = ctypes.c_void_p() if wanted else None

    def __enter__(self) -> None:
        if self._context is not None:
            _succeeds("cuCtxGetCurrent", ctypes.byref(self._context))

    def __exit__(self, *error: object) -> None:
        if self._context:
            _succeeds("cuCtxSetCurrent", self._context)


def total_bytes(ordinal: int) -> int:
    return devices()[ordinal].total_bytes


def current_device() -> Device | None:
    """The GPU that this thread is using, or else the first."""
    found = devices()
    return found[current_ordinal()] if found else None


def current_ordinal() -> int:
    """The same, without starting CUDA."""
    current = ctypes.c_int(0)
    _call_if_loaded("cuCtxGetDevice", ctypes.byref(current))
    return current.value


def devices() -> list[Device]:
    count = ctypes.c_int(0)
    if _succeeds("cuInit", 0):
        _succeeds("cuDeviceGetCount", ctypes.byref(count))
    return [_device(ordinal) for ordinal in range(count.value)]


def uuids() -> list[str]:
    """By ordinal. If CUDA has not started, a child finds out: starting it would spoil forks."""
    if has_started():
        return [device.uuid for device in devices()]
    import subprocess

    code = f"from {__name__} import devices; print(*(device.uuid for device in devices()))"
    env = os.environ | {"PYTHONPATH": os.path.dirname(os.path.dirname(__file__))}
    command = [sys.executable, "-S", "-c", code]
    return subprocess.check_output(command, env=env, stdin=subprocess.DEVNULL, text=True).split()


def _device(ordinal: int) -> Device:
    handle, total = ctypes.c_int(), ctypes.c_size_t()
    card, instance = ctypes.create_string_buffer(16), ctypes.create_string_buffer(16)
    _succeeds("cuDeviceGet", ctypes.byref(handle), ordinal)
    _succeeds("cuDeviceTotalMem_v2", ctypes.byref(total), handle)
    _succeeds("cuDeviceGetUuid", card, handle)
    # Only v2 names a MIG slice rather than its card.
    if _succeeds("cuDeviceGetUuid_v2", instance, handle) and instance.raw != card.raw:
        return Device(ordinal, f"MIG-{uuid.UUID(bytes=instance.raw)}", total.value)
    return Device(ordinal, f"GPU-{uuid.UUID(bytes=card.raw)}", total.value)


def _out() -> object:
    return ctypes.byref(ctypes.c_int())


def _call_if_loaded(function: str, *arguments: object) -> bool:
    return _succeeds(function, *arguments, mode=os.RTLD_NOLOAD)


def _succeeds(function: str, *arguments: object, mode: int = ctypes.DEFAULT_MODE) -> bool:
    with ignoring(OSError, AttributeError):
        return bool(getattr(_driver(mode), function)(*arguments) == 0)
    return False


@functools.cache
def _driver(mode: int) -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1", mode)

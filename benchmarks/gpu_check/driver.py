"""The CUDA driver, called directly, so that no library's pool or cap comes between."""

import ctypes
import functools
import uuid
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

# By status: out of memory, and not supported.
ERRORS = {2: MemoryError, 801: NotImplementedError}


@functools.cache
def _library():
    return ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    """Sizes and pointers must be ctypes values: a plain int is passed as 32 bits."""
    status = getattr(_library(), function)(*arguments)
    if status:
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        text = f"{function}: {(name.value or b'error').decode()} ({status})"
        raise ERRORS.get(status, RuntimeError)(text)


def first_device():
    device = c_int()
    call("cuInit", 0)
    call("cuDeviceGet", byref(device), 0)
    return device


def first_uuid():
    """Without NVML's prefix. It makes no context."""
    raw = ctypes.create_string_buffer(16)
    # Only v2 names a MIG slice rather than its card, and old drivers lack it.
    version = "_v2" if hasattr(_library(), "cuDeviceGetUuid_v2") else ""
    call(f"cuDeviceGetUuid{version}", raw, first_device())
    return str(uuid.UUID(bytes=raw.raw))


def use_context():
    """Puts the calling thread on the context that the libraries use too, made if need be."""
    context = c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), first_device())
    call("cuCtxSetCurrent", context)


def allocate(size_bytes):
    pointer = c_uint64()
    call("cuMemAlloc_v2", byref(pointer), c_size_t(size_bytes))
    return pointer


def free(pointer):
    call("cuMemFree_v2", pointer)


def free_bytes():
    free, total = c_size_t(), c_size_t()
    call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value

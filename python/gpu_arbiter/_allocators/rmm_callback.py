"""Makes an RMM failure callback that is safe under a pool's mutex, and on RMM's own threads.

RMM calls one through a C function that waits for the GIL with no limit, and turns any exception
into an error of its own. Python cannot name another function, so ours is written over it in the
adaptor. If that fails, RMM's stays.
"""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Callable, Iterator
from typing import Any

from gpu_arbiter._allocators import native
from gpu_arbiter._foreign import ignoring

_WORD_BYTES = 8

# The callback's address follows a std::function, of four words, whose first is the C function.
_FUNCTION_WORDS = 4
_SEARCHED_WORDS = 24


def failure_adaptor(mr: Any, upstream: Any, callback: Callable[..., bool]) -> Any:
    adaptor = mr.FailureCallbackResourceAdaptor(upstream, callback)
    with ignoring(OSError), open("/proc/self/mem", "rb", buffering=0) as memory:
        slots = set(_function_slots(memory.fileno(), adaptor, id(callback)))
        if len(slots) == 1:
            ours = native.address(native.library().on_rmm_failure)
            ctypes.c_void_p.from_address(slots.pop()).value = ours
    return adaptor


def _function_slots(memory: int, adaptor: Any, callback: int) -> Iterator[int]:
    """Depending on the release, the C++ object is one or two pointers away from the Python one."""
    first = _read(memory, id(adaptor), type(adaptor).__basicsize__ // _WORD_BYTES)[2:]
    second = [word for start in first for word in _read(memory, start, _FUNCTION_WORDS)]
    for start in {*first, *second}:
        words = _read(memory, start, _SEARCHED_WORDS)
        for at, (function, argument) in enumerate(zip(words, words[_FUNCTION_WORDS:])):
            if argument == callback and b"rmm" in native.file_and_name(function)[0]:
                yield start + at * _WORD_BYTES


def _read(memory: int, start: int, count: int) -> tuple[int, ...]:
    """Nothing if that is no address."""
    with ignoring(OSError, OverflowError):
        data = os.pread(memory, count * _WORD_BYTES, start)
        return struct.unpack_from(f"{len(data) // _WORD_BYTES}Q", data)
    return ()

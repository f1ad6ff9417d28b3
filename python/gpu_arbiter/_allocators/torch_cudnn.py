"""Recognises the workspaces that PyTorch only tries for.

It asks for the workspace of each of cuDNN's engines in turn, catches the out-of-memory error, and
goes on to the next engine. Only the native stack tells such a request from a tensor's.
"""

from __future__ import annotations

import ctypes
import functools

from gpu_arbiter._allocators import native

_MAX_FRAMES = 128

_libc = ctypes.CDLL(None)


def is_trying_workspace() -> bool:
    """Whether a convolution itself called the patched allocator that has called us.

    The functions that try engines are not exported, so the nearest name is the convolution's. For a
    tensor it is that of ``empty`` or ``resize``.
    """
    addresses = (ctypes.c_void_p * _MAX_FRAMES)()
    names = map(_exported_name, addresses[: _libc.backtrace(addresses, _MAX_FRAMES)])
    if not any(name.startswith(b"patched_") for name in names):
        return False
    caller = next(filter(None, names), b"")
    return b"cudnn_convolution" in caller or b"convolution_backward" in caller


@functools.cache
def _exported_name(address: int) -> bytes:
    return native.file_and_name(address)[1]

"""Lets an allocation that PyTorch has refused wait for room, and try again.

PyTorch's allocator has no such callback, so its table of virtual methods is replaced by a copy that
leads to ``python/native/torch_patch.cpp``. That catches the error as it leaves the allocator, whose
mutex is free by then, and nothing has used the memory yet. No CUDA call is intercepted.

This relies on PyTorch's private C++ layout. So methods are found by symbol, the result is tested in
each process, and ``GPU_ARBITER_PATCH_TORCH=0`` turns it off.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import pkgutil
import threading
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_bool, c_int, c_size_t, c_void_p
from typing import Any, Protocol

_CURRENT_ALLOCATOR = "_ZN3c104cuda20CUDACachingAllocator9allocatorE"

# All of PyTorch's CUDA allocators have one layout, and only this one exports its methods.
_EXPORTED = "N5torch4cuda22CUDAPluggableAllocator22CUDAPluggableAllocator"
_METHODS = {
    "allocate": "8allocateEm",
    "raw_alloc": "9raw_allocEm",
    "raw_alloc_with_stream": "21raw_alloc_with_streamEmP11CUstream_st",
    "cacheInfo": "9cacheInfoEaPm",
}

# An object points two words into its table, past an offset and the type's description.
_HEADER_BYTES = 2 * ctypes.sizeof(c_void_p)

# PyTorch refuses this much before it touches the device, its cache or its counters.
_SELF_TEST_BYTES = 1 << 60

_OnUse = CFUNCTYPE(None, POINTER(c_bool))
_OnFailure = CFUNCTYPE(None, c_size_t, c_int, POINTER(c_bool))
_OnSearch = CFUNCTYPE(None, POINTER(c_size_t))


class _Links(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in _METHODS),
        ("on_use", _OnUse),
        ("on_failure", _OnFailure),
        ("on_search", _OnSearch),
        ("expects_use", c_bool),
    ]


class Listener(Protocol):
    """Called on the allocating thread, with no lock of the allocator's held. It may wait."""

    def on_use(self) -> None:
        """Comes before the first allocation that follows ``Patch.expect_use``."""

    def should_retry(self, size_bytes: int, failures: int) -> bool: ...

    def workspace_bytes(self, largest_bytes: int) -> int:
        """Corrects PyTorch's idea of the largest workspace that cuDNN may try."""


class Patch:
    """Made at most once in a process, at any time. That does not start CUDA.

    Attributes:
        obstacle: Why it cannot work in this process, if it cannot.
        listeners: By device.
    """

    def __init__(self, torch: Any) -> None:
        self.obstacle: str | None = None
        self.listeners: dict[int, Listener] = {}
        self._torch = torch
        self._tested = self._heard = False
        self._raised = threading.local()
        if os.environ.get("GPU_ARBITER_PATCH_TORCH") == "0":
            self.obstacle = "GPU_ARBITER_PATCH_TORCH=0 is set"
        else:
            self._attempt(self._install)

    def works(self) -> bool:
        """Tests it, the first time. CUDA must have started."""
        if not self._tested and not self.obstacle:
            self._tested = True
            self._attempt(self._test)
        return not self.obstacle

    def expect_use(self) -> None:
        if not self.obstacle:
            self._links.expects_use = True

    def _attempt(self, step: Callable[[], None]) -> None:
        try:
            step()
        except Exception as error:
            self.obstacle = f"this release's allocator cannot be patched ({error!r})"

    def _install(self) -> None:
        theirs, ours = ctypes.CDLL(self._torch._C.__file__, os.RTLD_NOLOAD), _load_library()
        links = self._links = _Links.in_dll(ours, "arbiter_links")
        links.on_use = _OnUse(self._callback(self._on_use))
        links.on_failure = _OnFailure(self._callback(self._on_failure))
        links.on_search = _OnSearch(self._callback(self._on_search))

        exported = _exported_table(theirs)
        pointer = c_void_p.from_address(c_void_p.in_dll(theirs, _CURRENT_ALLOCATOR).value or 0)
        original = pointer.value or 0
        table = type(exported)(*type(exported).from_address(original - _HEADER_BYTES))
        for name, symbol in _METHODS.items():
            slot = list(exported).index(_address(theirs[f"_Z{_EXPORTED}{symbol}"]))
            setattr(links, name, table[slot])
            table[slot] = _address(ours[f"patched_{name}"])

        # Another thread may be inside these at any time, even as Python exits.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((links, table)))
        self._undo = functools.partial(setattr, pointer, "value", original)
        atexit.register(self._undo)
        pointer.value = ctypes.addressof(table) + _HEADER_BYTES

    def _test(self) -> None:
        self._links.expects_use = False
        with contextlib.suppress(Exception):
            self._torch.UntypedStorage(_SELF_TEST_BYTES, device="cuda")
        if not self._heard:
            self._undo()
            raise RuntimeError("its errors are not seen")
        self._raise_in_place_of(self._torch.cuda.OutOfMemoryError)

    def _callback(self, method: Callable[..., None]) -> Callable[..., None]:
        """No exception can pass through C++, so it waits to take the place of PyTorch's."""
        frames = self._torch._C._dynamo.eval_frame

        def callback(*arguments: Any) -> None:
            # Inside torch.compile, every Python function that runs would be compiled.
            compiler = frames.set_eval_frame(None)
            try:
                self._raised.error = None
                method(*arguments)
            except BaseException as error:
                self._raised.error = error
            finally:
                frames.set_eval_frame(compiler)

        if hasattr(frames, "skip_code"):
            frames.skip_code(callback.__code__)
        else:
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(callback.__code__, frames._FrameExecStrategy(skip, skip))
        return callback

    def _raise_in_place_of(self, kind: Any) -> None:
        initialise = kind.__init__

        def initialise_or_raise(error: BaseException, *args: Any) -> None:
            initialise(error, *args)
            if raised := vars(self._raised).pop("error", None):
                raise raised

        kind.__init__ = initialise_or_raise

    def _listener(self) -> Listener | None:
        return self.listeners.get(self._torch._C._cuda_getDevice())

    def _on_use(self, proceed: Any) -> None:
        self._torch.cuda._lazy_init()  # TorchScript starts CUDA without telling Python.
        if listener := self._listener():
            listener.on_use()
        proceed[0] = True

    def _on_failure(self, size_bytes: int, failures: int, retry: Any) -> None:
        if size_bytes == _SELF_TEST_BYTES:
            self._heard = True
        elif listener := self._listener():
            retry[0] = listener.should_retry(size_bytes, failures)

    def _on_search(self, largest_bytes: Any) -> None:
        if listener := self._listener():
            largest_bytes[0] = listener.workspace_bytes(largest_bytes[0])


_patches: list[Patch] = []
_lock = threading.RLock()


def patch_for(torch: Any) -> Patch:
    if not _patches:
        with _lock:
            _patches[:] = _patches or [Patch(torch)]
    return _patches[0]


def _load_library() -> ctypes.CDLL:
    """Through memory, since the package may be in a jar, or on a disk mounted ``noexec``."""
    code = pkgutil.get_data(__name__, f"torch_patch-{os.uname().machine}.so")
    # It stays open, or the loader would take the next library under this number for ours.
    handle = ctypes.CDLL(None).memfd_create(b"gpu-arbiter", 1)  # MFD_CLOEXEC
    os.write(handle, code or b"")
    return ctypes.CDLL(f"/proc/self/fd/{handle}")


def _address(function: Any) -> int | None:
    return ctypes.cast(function, c_void_p).value


def _exported_table(library: ctypes.CDLL) -> Any:
    """Its length is the third word of its ELF symbol."""
    address = ctypes.addressof(c_void_p.in_dll(library, f"_ZTV{_EXPORTED}E"))
    info, symbol, want_symbol = (c_void_p * 4)(), POINTER(ctypes.c_uint64)(), 1
    ctypes.CDLL(None).dladdr1(c_void_p(address), info, ctypes.byref(symbol), want_symbol)
    return (c_void_p * (symbol[2] // ctypes.sizeof(c_void_p))).from_address(address)

"""Lets an allocation that PyTorch has refused wait for room, and try again.

PyTorch's allocator has no such callback, so its table of virtual methods is replaced by a copy that
leads to ``python/native/torch_patch.cpp``. That catches the error as it leaves the allocator, whose
mutex is free by then, and nothing has used the memory yet. No CUDA call is intercepted.

This relies on PyTorch's private C++ layout. So methods are found by symbol, the result is tested in
each process, and ``GPU_ARBITER_PATCH_TORCH=0`` turns it off.
"""

from __future__ import annotations

import atexit
import ctypes
import functools
import os
from collections.abc import Callable
from ctypes import POINTER, c_bool, c_void_p, py_object
from typing import Any, Protocol

from gpu_arbiter._allocators import native
from gpu_arbiter._foreign import ignoring
from gpu_arbiter._libraries import original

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


class _Links(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in _METHODS),
        *((name, py_object) for name in ("on_use", "on_failure", "on_search")),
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
    """A process has one, which can be installed at any time. That does not start CUDA.

    Attributes:
        obstacle: Why it cannot work in this process, if it cannot.
        listeners: By device.
        before_use: Comes before ``on_use``, and may add the listener for that device.
    """

    def __init__(self, torch: Any) -> None:
        self.obstacle: str | None = None
        self.listeners: dict[int, Listener] = {}
        self.before_use: Callable[[], None] = lambda: None
        self._torch = torch
        self._installed = self._tested = self._heard = False
        if os.environ.get("GPU_ARBITER_PATCH_TORCH") == "0":
            self.obstacle = "GPU_ARBITER_PATCH_TORCH=0 is set"

    def install(self) -> None:
        if not self._installed:
            self._attempt(self._install)
            self._installed = True

    def works(self) -> bool:
        """Tests it, the first time. CUDA must have started."""
        if not self._tested:
            self._attempt(self._test)
            self._tested = True
        return not self.obstacle

    def expect_use(self) -> None:
        if not self.obstacle:
            self._links.expects_use = True

    def _attempt(self, step: Callable[[], None]) -> None:
        with ignoring(Exception) as fault:
            if not self.obstacle:
                step()
        if fault.text:
            self.obstacle = f"this release's allocator cannot be patched ({fault.text})"

    def _install(self) -> None:
        theirs, ours = ctypes.CDLL(self._torch._C.__file__, os.RTLD_NOLOAD), native.library()
        links = self._links = _Links.in_dll(ours, "arbiter_links")
        links.on_use = self._callback(self._on_use)
        links.on_failure = self._callback(self._on_failure)
        links.on_search = self._callback(self._on_search)

        exported = _exported_table(theirs)
        allocator = c_void_p.in_dll(theirs, _CURRENT_ALLOCATOR).value or 0
        pointer = c_void_p.from_address(allocator)
        unpatched = _unpatched.setdefault(allocator, pointer.value or 0)
        table = type(exported)(*type(exported).from_address(unpatched - _HEADER_BYTES))
        for name, symbol in _METHODS.items():
            slot = list(exported).index(native.address(theirs[f"_Z{_EXPORTED}{symbol}"]))
            setattr(links, name, table[slot])
            table[slot] = native.address(ours[f"patched_{name}"])

        # Another thread may be inside these at any time, even as Python exits.
        ctypes.pythonapi.Py_IncRef(py_object((links, table)))
        self._undo = functools.partial(setattr, pointer, "value", unpatched)
        atexit.register(self._undo)
        pointer.value = ctypes.addressof(table) + _HEADER_BYTES

    def _test(self) -> None:
        self._links.expects_use = False
        with ignoring(Exception):
            self._torch.UntypedStorage(_SELF_TEST_BYTES, device="cuda")
        if not self._heard:
            self._undo()
            raise RuntimeError("its errors are not seen")
        _raise_orphans_in_place_of(self._torch.cuda.OutOfMemoryError)

    def _callback(self, method: Callable[[int, int], int]) -> Callable[[int, int], int]:
        """Inside ``torch.compile``, every Python function that runs would be compiled."""
        frames = self._torch._C._dynamo.eval_frame

        def callback(size_bytes: int, count: int) -> int:
            compiler = frames.set_eval_frame(None)
            try:
                return 0 if native.has_deferred() else method(size_bytes, count)
            finally:
                frames.set_eval_frame(compiler)

        for function in (callback, native.defer, native.raise_deferred):
            if hasattr(frames, "skip_code"):
                frames.skip_code(function.__code__)
            else:
                skip = frames._FrameAction.SKIP
                strategy = frames._FrameExecStrategy(skip, skip)
                frames.set_code_exec_strategy(function.__code__, strategy)
        return callback

    def _listener(self) -> Listener | None:
        return self.listeners.get(self._torch._C._cuda_getDevice())

    def _on_use(self, *_: int) -> bool:
        self._torch.cuda._lazy_init()  # TorchScript starts CUDA without telling Python.
        self.before_use()
        if listener := self._listener():
            listener.on_use()
        return True

    def _on_failure(self, size_bytes: int, failures: int) -> bool:
        native.orphaned.clear()  # Only that of the latest failure can be the cause of an error.
        if size_bytes == _SELF_TEST_BYTES:
            self._heard = True
        elif listener := self._listener():
            return listener.should_retry(size_bytes, failures)
        return False

    def _on_search(self, largest_bytes: int, _: int) -> int:
        listener = self._listener()
        return listener.workspace_bytes(largest_bytes) if listener else largest_bytes


_patches: list[Patch] = []

# Each allocator's own table of methods, by its address.
_unpatched: dict[int, int] = {}


def patch_for(torch: Any) -> Patch:
    """Only inside the boundary."""
    if not _patches:
        _patches.append(Patch(torch))
    _patches[0].install()
    return _patches[0]


def _raise_orphans_in_place_of(kind: Any) -> None:
    """``backward()`` raises what PyTorch threw on a thread of its own."""
    initialise = original(kind, "__init__")

    def initialise_or_raise(error: BaseException, *args: Any) -> None:
        initialise(error, *args)
        if native.orphaned:
            raise native.orphaned.pop()

    kind.__init__ = initialise_or_raise


def _exported_table(library: ctypes.CDLL) -> Any:
    """Its length is the third word of its ELF symbol."""
    address = ctypes.addressof(c_void_p.in_dll(library, f"_ZTV{_EXPORTED}E"))
    info, symbol, want_symbol = (c_void_p * 4)(), POINTER(ctypes.c_uint64)(), 1
    ctypes.CDLL(None).dladdr1(c_void_p(address), info, ctypes.byref(symbol), want_symbol)
    return (c_void_p * (symbol[2] // ctypes.sizeof(c_void_p))).from_address(address)

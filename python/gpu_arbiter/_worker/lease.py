"""An open lease, and how one is opened and closed."""

from __future__ import annotations

import os
import threading

from gpu_arbiter._errors import NoGpuError
from gpu_arbiter._worker import gpus, threads
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.gpus import LocalGpu
from gpu_arbiter.allocators import Block
from gpu_arbiter.allocators.base import MIB


class Lease:
    """A slice of GPU memory, as ``with gpu_lease(...) as lease`` yields it.

    Attributes:
        name: Its name in errors and in ``status``.
    """

    def __init__(self, name: str, block: Block, gpu: LocalGpu) -> None:
        self.name = name
        self._block = block
        self._gpu = gpu

    @property
    def mb(self) -> int:
        """The size granted, in MiB."""
        return self._gpu.lease_bytes(self._block) // MIB

    @property
    def device(self) -> int | None:
        """The GPU's CUDA ordinal in this process, or ``None`` without a GPU."""
        return self._gpu.identity()[0]

    @property
    def uuid(self) -> str | None:
        """The GPU's UUID, or ``None`` without a GPU."""
        return self._gpu.identity()[1]

    @property
    def enforced(self) -> tuple[str, ...]:
        """The libraries capped right now. Nothing stops any other from passing the lease."""
        return self._gpu.cap.enforced() if any(x.lease is self for x in _open[:]) else ()

    @property
    def peak_mb(self) -> int:
        """The most that this process's allocators were seen to hold during the block."""
        return -(-self._gpu.cap.peak_bytes(self._block) // MIB)

    def __repr__(self) -> str:
        return f"Lease(name={self.name!r}, mb={self.mb}, device={self.device})"


class OpenLease:
    """A lease as this package sees it. Users get only ``lease``."""

    __slots__ = ("block", "gpu", "lease", "thread")

    def __init__(self, name: str, block: Block, gpu: LocalGpu) -> None:
        self.lease = Lease(name, block, gpu)
        self.block = block
        self.gpu = gpu
        self.thread = threading.get_ident()


_open: list[OpenLease] = []
os.register_at_fork(after_in_child=_open.clear)


def current_lease() -> Lease | None:
    """The innermost lease that this thread has open, or ``None``."""
    return next((x.lease for x in reversed(_of_this_thread())), None)


def open_lease(
    size: Size, name: str, timeout: float | None, allow_cpu: bool, capped: bool = True
) -> OpenLease:
    try:
        gpu = gpus.find()
    except NoGpuError as error:
        if not allow_cpu:
            raise NoGpuError(
                f"{name} asked for a GPU lease, but {error}. Pass allow_cpu=True to run without a "
                "GPU, or set spark.gpuArbiter.deviceMemory for a dry run or unified memory."
            ) from None
        gpu = LocalGpu(None, None)
    if not capped:
        gpu = gpu.uncapped()
    try:
        block = gpu.enter(size, name, timeout, _nested_bytes)
    except Exception as error:
        from gpu_arbiter._worker.diagnosis import explain_entry

        explain_entry(error, nested=_nested_bytes(gpu) > 0)
        raise
    _open.append(opened := OpenLease(name, block, gpu))
    threads.holders.append(opened.thread)
    return opened


def close_lease(opened: OpenLease, error: BaseException | None) -> None:
    if opened not in _open:  # It was opened before a fork.
        return
    _open.remove(opened)
    threads.holders.remove(opened.thread)
    try:
        if isinstance(error, Exception):
            from gpu_arbiter._worker.diagnosis import explain

            explain(error, opened.lease.name, opened.block, opened.gpu)
    finally:
        opened.gpu.leave(opened.lease.name, opened.block, error is not None)


def _of_this_thread() -> list[OpenLease]:
    thread = threading.get_ident()
    return [opened for opened in _open[:] if opened.thread == thread]


def _nested_bytes(gpu: LocalGpu) -> int:
    return sum(x.block.size_bytes for x in _of_this_thread() if x.gpu.account is gpu.account)

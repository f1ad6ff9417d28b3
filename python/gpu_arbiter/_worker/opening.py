"""Opens and closes the leases that are asked for. The start-up hook's makes way for them."""

from __future__ import annotations

import _thread
import os

from gpu_arbiter._allocators.blocks import LOCK
from gpu_arbiter._errors import NoGpuError
from gpu_arbiter._worker import gpus
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.growth import GrowingLease
from gpu_arbiter._worker.hook.lease import hook
from gpu_arbiter._worker.lease import OpenLease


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
        gpu = gpus.Gpu(None, None)
    if not capped:
        gpu = gpu.uncapped()
    if size == "auto" and isinstance(gpu, gpus.LeasedGpu):
        opened: OpenLease = GrowingLease(name, gpu, timeout)
    else:
        opened = OpenLease(name, gpu, timeout)
    hook.suspend()
    try:
        opened.open(size)
    except BaseException as error:
        from gpu_arbiter._worker.diagnosis import explain_entry

        hook.resume()
        if isinstance(error, Exception):
            explain_entry(error, nested=opened.nested_bytes() > 0)
        raise
    return opened


def close_lease(opened: OpenLease, error: BaseException | None) -> None:
    if opened.pid != os.getpid():  # It was opened before a fork.
        return
    if LOCK._is_owned():  # Garbage collection has ended a generator, in the middle of our own code.
        _thread.start_new_thread(close_lease, (opened, error))
        return
    try:
        opened.close(error)
    finally:
        hook.resume()

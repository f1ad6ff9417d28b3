"""Opens and closes the leases that are asked for. The start-up hook's makes way for them."""

from __future__ import annotations

import _thread

from gpu_arbiter import _boundary
from gpu_arbiter._cuda import DeviceKeeping
from gpu_arbiter._errors import GpuLeaseError, NoGpuError, TaskKilled
from gpu_arbiter._worker import gpus, model_cache
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.growth import GrowingLease
from gpu_arbiter._worker.hook.lease import hook
from gpu_arbiter._worker.lease import OpenLease, asked, discard


def new_lease(
    size: Size, name: str, timeout: float | None, allow_cpu: bool, capped: bool = True
) -> OpenLease:
    """It is yet to be opened."""
    model_cache.drop_unless_predicting()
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
        return GrowingLease(name, gpu, timeout)
    return OpenLease(name, gpu, timeout)


def open_lease(opened: OpenLease, size: Size) -> None:
    try:
        _open(opened, size)
    except BaseException as error:
        _discard(opened)
        if isinstance(error, TaskKilled):
            raise GpuLeaseError(*error.args) from None
        if isinstance(error, Exception):
            from gpu_arbiter._worker.diagnosis import explain_entry

            explain_entry(error, nested=opened.nested_bytes() > 0)
        raise


def close_lease(opened: OpenLease, error: BaseException | None) -> None:
    try:
        _close(opened, error)
    except BaseException:
        _discard(opened)
        raise


def _refuse(opened: OpenLease, size: Size) -> None:
    raise GpuLeaseError(
        f"{opened.name} asked for a GPU lease from a signal handler or a finalizer, which ran "
        "while its thread was taking or growing another. Take the lease in the task's own code."
    )


def _close_later(opened: OpenLease, error: BaseException | None) -> None:
    """A finalizer or a signal handler has ended a generator, in the middle of our own code."""
    _thread.start_new_thread(close_lease, (opened, error))


@_boundary.entry(plain=_refuse, in_library=False)
def _open(opened: OpenLease, size: Size) -> None:
    asked.append(opened)
    with DeviceKeeping(opened.cap.observing):
        hook.suspend()
        opened.open(size)


@_boundary.entry(plain=_close_later, in_library=False)
def _close(opened: OpenLease, error: BaseException | None) -> None:
    with DeviceKeeping(opened.cap.observing):
        opened.close(error)
    opened.owner = None
    if opened in asked:  # Unless it is from before a fork, or its task has ended.
        asked.remove(opened)
        hook.resume()


_discard = _boundary.entry(plain=_boundary.nothing)(discard)

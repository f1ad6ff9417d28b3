"""Adds to a library's error what went wrong, and who is at fault. Nothing here starts CUDA."""

from __future__ import annotations

import ctypes
import glob
import importlib.metadata
import os
import re
import resource
import sys
import traceback
from collections.abc import Iterator
from typing import Protocol

from gpu_arbiter._allocators.base import MIB, requested_bytes
from gpu_arbiter._errors import GpuLeaseError, LeaseTooLargeError
from gpu_arbiter._foreign import ignoring
from gpu_arbiter._worker.connection import MAX_BYTES, call
from gpu_arbiter._worker.gpus import Gpu

_FAILURE = re.compile(
    "cudaError(MemoryAllocation|InsufficientDriver|InitializationError|CallRequiresNewerDriver)"
    "|CUDA_ERROR_(OUT_OF_MEMORY|NOT_INITIALIZED)|CUDA error: out of memory"
    "|driver version is insufficient|driver on your system is too old"
)

# For messages, and for how long a re-run waits. Whether a task runs again never depends on it.
_OUT_OF_MEMORY = re.compile(
    r"(?i:cuda)\S*( error| failure 2)?:? out of memory|\(out of memory\)"
    r"|Out of memory( allocating|\. Requested)|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY"
    "|Failed to allocate memory for requested buffer|Memory allocation error on worker"
    "|CU(BLAS|DNN)_STATUS_ALLOC_FAILED|bad_alloc: out_of_memory"
    "|_DEVICE_ALLOCATION_FAILED|CUFFT_ALLOC_FAILED|with error out of memory|2 'out of memory'"
    "|RESOURCE_EXHAUSTED|OOM when allocating"
)

# cupy_cuda12x-13.3.0, rmm_cu12-24.10.0, torch-2.4.0+cu121 and nvidia_cuda_runtime-13.0.96 from pip,
# and cuda-version-12.5 from conda.
_BUILT_FOR = re.compile(
    r"[_-]cu(?:da)?(\d\d)x?-|\+cu(\d\d)\d\b|^(?:nvidia[_-]cuda[_-]runtime|cuda-version)-(\d\d)\."
)
_MAX_ERROR_LENGTH = 570
_HEADING = "This need not mean that the GPU is full. Likely causes:"

# Attributes that mark an error, so that it is explained once however many leases it leaves.
_RAN_OUT = "gpu_lease_ran_out"
_HAS_CAUSES = "gpu_lease_has_causes"


class _Lease(Protocol):
    name: str
    gpu: Gpu
    size_bytes: int
    grows: bool
    refusal: str | None
    ran_out: bool


def explain(error: Exception, lease: _Lease) -> None:
    """For an error that is leaving a lease. It raises nothing of its own."""
    with ignoring(Exception):
        if not ran_out(error):
            _name_lease(error, lease)
        lease.ran_out = ran_out(error)
    add_likely_causes(error)


def explain_entry(error: Exception, nested: bool) -> None:
    """For an error on entering a lease, inside other leases of its thread if it is ``nested``."""
    if not isinstance(error, GpuLeaseError):
        add_likely_causes(error)
    elif isinstance(error, LeaseTooLargeError) and nested and _in_event_loop():
        set_message(
            error,
            f"{error}\n  If the open leases are other coroutines', this one cannot wait for them: "
            "that would block the event loop on which they run. Limit the coroutines with an "
            "asyncio.Semaphore, or run each block with asyncio.to_thread.",
        )


def _in_event_loop() -> bool:
    asyncio = sys.modules.get("asyncio")
    with ignoring(RuntimeError):
        return bool(asyncio and asyncio.get_running_loop())
    return False


def ran_out(error: BaseException) -> bool:
    """Whether ``error`` is a library's out-of-memory error that has left a lease."""
    return hasattr(error, _RAN_OUT)


def reads_as_out_of_memory(error: BaseException) -> bool:
    text = "".join(traceback.format_exception(type(error), error, None))
    return bool(_OUT_OF_MEMORY.search(text))


def set_message(error: BaseException, text: str) -> None:
    """Rewrites ``args``: notes print only from Python 3.11, and Spark drops ``__cause__``."""
    error.args = (text,)
    for name in ("_message", "_error_message"):  # TensorFlow's and JAX's errors print these.
        if hasattr(error, name):
            setattr(error, name, text)


def _name_lease(error: Exception, lease: _Lease) -> None:
    cap, link, name = lease.gpu.cap, lease.gpu.link, lease.name
    text = cap.out_of_memory_text(error)
    if text is None and not _OUT_OF_MEMORY.search(str(error)):
        return
    met_limit = (
        text is not None and not cap.observing and bool(lease.refusal or cap.met_limit(error))
    )
    more_bytes = min(requested_bytes(error), MAX_BYTES)
    if not met_limit:
        answer = link and link.inquire("shortage", more=more_bytes)
        why = answer["message"] if answer else "The GPU refused the memory, not the lease."
    elif not lease.grows:
        mb = -((cap.beside_bytes - cap.usage()[1] - more_bytes) // MIB)
        why = "Ask for more, or hold less at once" + (
            f": it needed {mb} MiB." if more_bytes else "."
        )
    elif cause := cap.hindrance() or lease.refusal:
        why = f"It could not grow: {cause}"
    else:
        why = "It met a limit that the job had set in the library. Raise that, or hold less."
    mb, total_mb = lease.size_bytes // MIB, cap.leased_bytes // MIB
    others = f" ({total_mb} MiB with the other open leases)" if total_mb > mb else ""
    size = "" if lease.grows else f" of {mb} MiB{others}"
    at_limit = met_limit or not lease.grows
    kind = "GPU lease" if at_limit else "automatic GPU lease"
    set_message(error, f"{text or error}\n  This was inside {kind} '{name}'{size}. {why}")
    setattr(error, _RAN_OUT, True)
    if link:
        link.send({"type": "failed", "name": name, "size": lease.size_bytes, "error": _gist(error)})
        call(link.port, {"type": "ranOut", "token": link.token, "atLimit": at_limit})


def _gist(error: Exception) -> str:
    """The start and the end of an error say most: what was refused, and why."""
    text = f"{type(error).__name__}: {error}"
    if len(text) > _MAX_ERROR_LENGTH:
        start, end = text[: _MAX_ERROR_LENGTH // 3], text[-_MAX_ERROR_LENGTH * 2 // 3 :]
        text = f"{start.rsplit(' ', 1)[0]} ... {end.split(' ', 1)[-1]}"
    # In JSON, a character outside ASCII takes up to twelve of a frame's bytes.
    return "".join(c if c.isprintable() else " " for c in text).encode("ascii", "replace").decode()


def add_likely_causes(error: BaseException) -> None:
    if causes := likely_causes(error):
        set_message(error, f"{error}{causes}")
        setattr(error, _HAS_CAUSES, True)


def likely_causes(error: BaseException) -> str | None:
    """Lines to append to a CUDA start-up failure, if this process shows a cause."""
    with ignoring(Exception):
        if _FAILURE.search(str(error)) and not hasattr(error, _HAS_CAUSES):
            causes = list(filter(None, (_address_space_limit(), old_driver())))
            if causes:
                return "\n  - ".join([f"\n  {_HEADING}", *causes])
    return None


def old_driver() -> str | None:
    """Says so if this Python has libraries for a later major CUDA version than the driver's."""
    version = ctypes.c_int(0)
    with ignoring(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    newer = sorted({(built_for, name) for name, built_for in _libraries() if built_for > major})
    if not major or not newer:
        return None
    names = [f"{name} (CUDA {built_for})" for built_for, name in newer]
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return (
        f"The GPU driver supports CUDA {major}.{minor}, so it is older than these libraries: "
        f"{', '.join(names[:3])}{more}. Upgrade the driver, or install builds for CUDA {major}."
    )


def _libraries() -> Iterator[tuple[str, int]]:
    """Installed packages that are built for one major version of CUDA, and that version."""
    records = [f"{d.metadata['Name']}-{d.version}" for d in importlib.metadata.distributions()]
    conda = os.path.join(glob.escape(sys.prefix), "conda-meta", "cuda-version-*.json")
    for record in [*records, *map(os.path.basename, glob.glob(conda))]:
        if match := _BUILT_FOR.search(record):
            name = re.split(r"-\d", record)[0].replace("_", "-")
            yield name, int(next(filter(None, match.groups())))


def _address_space_limit() -> str | None:
    limit_bytes, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit_bytes == resource.RLIM_INFINITY:
        return None
    fix = (
        "Remove spark.executor.pyspark.memory, which sets it, and add its size to "
        "spark.executor.memoryOverhead."
        if "PYSPARK_EXECUTOR_MEMORY_MB" in os.environ
        else "Lift the limit (ulimit -v)."
    )
    return (
        f"This process's address space is limited to {limit_bytes >> 20} MiB, and CUDA reserves "
        f"far more than it uses. {fix}"
    )

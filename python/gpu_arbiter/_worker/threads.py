"""What this process's stacks show: whose code runs, and whether its threads will go on."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterable
from types import FrameType

from gpu_arbiter._allocators.blocks import stack
from gpu_arbiter._libraries import LIBRARIES

# No function of these packages is the user's.
_PLUMBING = frozenset(
    ["concurrent", "contextlib", "gpu_arbiter", "importlib", "multiprocessing", "pandas"]
    + ["pyarrow", "pyspark", "runpy", "threading"]
)
_GPU_PACKAGES = frozenset([*LIBRARIES, "cudf", "cuml", "cupyx"])

# Code in these waits on behalf of its caller.
_TRANSPARENT = ["socket", "pyarrow", "threading", "queue", "concurrent", "multiprocessing.pool"]
_TRANSPARENT += ["gpu_arbiter._boundary"]

_WAITS_ON_TASK = ("pyspark", "gpu_arbiter._worker.growth")


def users_frames() -> list[FrameType]:
    """This thread's calls between Spark's worker and the GPU library, outermost first."""
    found: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        spec = frame.f_globals.get("__spec__")
        module = str(spec.name if spec else frame.f_globals.get("__name__"))
        if module == "pyspark.worker" and frame.f_code.co_name == "main":
            break
        if (package := module.partition(".")[0]) in _GPU_PACKAGES:
            found.clear()
        elif package not in _PLUMBING:
            found.append(frame)
        frame = frame.f_back
    return found[::-1]


def parked(asking: Iterable[int] = ()) -> bool:
    """Whether the process waits for Spark or a lease, and so does each thread with a lease open.

    A worker that is parked and uses no CPU waits on its task. A holder that sleeps, or waits for a
    GPU or a server, will go on by itself. So will one that waits for a thread that does.

    Args:
        asking: The threads that wait for a lease.
    """
    frames = _current_frames()
    awaited = {thread: _awaited(frame) for thread, frame in frames.items()}
    awaited.update(dict.fromkeys(asking, "task"))
    # The caller may be a holder itself, and is then at work. A generator can outlive its thread.
    awaited[threading.get_ident()] = None
    held = {awaited.get(block.thread, "thread") for block in stack[:] if block.thread}
    if "thread" in held:
        held |= {awaited.get(t.ident or 0, "thread") for t in threading.enumerate() if not t.daemon}
    return "task" in awaited.values() and None not in held


def _current_frames() -> dict[int, FrameType]:
    """The other threads'. Before Python 3.11.9 that call needs garbage collection to be off."""
    frames = sys._current_frames()
    # This frame would refer to itself, and the cycle would keep every UDF's arrays alive.
    del frames[threading.get_ident()]
    return frames


def _awaited(frame: FrameType | None) -> str | None:
    """``task`` for Spark or a lease, ``thread`` for another thread, or ``None`` if it goes on."""
    on_thread = frame is not None and _waits_for_thread(frame)
    while frame is not None and _within(frame, *_TRANSPARENT):
        frame = frame.f_back
    if frame is not None and _within(frame, *_WAITS_ON_TASK):
        return "task"
    return "thread" if on_thread else None


def _waits_for_thread(frame: FrameType) -> bool:
    if _within(frame, "threading"):
        return frame.f_locals.get("timeout") in (None, -1)
    return _within(frame, "concurrent", "multiprocessing.pool")


def _within(frame: FrameType, *packages: str) -> bool:
    module = f"{frame.f_globals.get('__name__')}."
    return any(module.startswith(f"{package}.") for package in packages)

"""Whether this process's threads will release memory by themselves, judged from their stacks."""

from __future__ import annotations

import os
import sys
import threading
from types import FrameType

# Code in these waits on behalf of its caller.
_TRANSPARENT = ("socket", "pyarrow", "threading", "queue", "concurrent", "multiprocessing.pool")

_WAITS_ON_TASK = ("pyspark", "gpu_arbiter._worker.questions", "gpu_arbiter._worker.growth")

# The thread of each open lease.
holders: list[int] = []
os.register_at_fork(after_in_child=holders.clear)


def parked() -> bool:
    """Whether the process waits for Spark or a lease, and so does each thread with a lease open.

    A worker that is parked and uses no CPU waits on its task. A holder that sleeps, or waits for a
    GPU or a server, will go on by itself. So will one that waits for a thread that does.
    """
    frames = sys._current_frames()
    # This frame would refer to itself, and the cycle would keep every UDF's arrays alive.
    del frames[threading.get_ident()]
    awaited = {thread: _awaited(frame) for thread, frame in frames.items()}
    # The caller may be a holder itself, and is then at work. A generator can outlive its thread.
    awaited[threading.get_ident()] = None
    held = {awaited.get(thread, "thread") for thread in holders[:]}
    if "thread" in held:
        held |= {awaited.get(t.ident or 0, "thread") for t in threading.enumerate() if not t.daemon}
    return "task" in awaited.values() and None not in held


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

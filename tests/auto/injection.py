"""Runs a short job in a worker, and interferes with it at one line of the product's code.

A *point* is the first time that a line runs under one statement of the job.
"""

import contextlib
import faulthandler
import gc
import os
import signal
import sys

from auto.jobs import lease
from integrations.tensors import allocate, out_of_memory
from support.work import MIB, eventually


class Alarm(TimeoutError):
    """What a job's own signal handler raises. Like a socket's timeout, it is an `OSError`."""


def free_bytes(library):
    module = __import__(library)
    if library == "rmm":
        return module.mr.available_device_memory()[0]
    return (module.cuda.runtime.memGetInfo if library == "cupy" else module.cuda.mem_get_info)()[0]


def empty_cache(library):
    module = __import__(library)
    if library == "cupy":
        module.get_default_memory_pool().free_all_blocks()
    elif library == "torch":
        module.cuda.empty_cache()


def unedited(library):
    kept = [allocate(100, library)]
    kept.append(allocate(1500, library))
    assert free_bytes(library) > 1000 * MIB
    kept.clear()
    empty_cache(library)


def pooled(library):
    import rmm

    card = rmm.mr.get_current_device_resource()
    pool = rmm.mr.PoolMemoryResource(card, 100 * MIB)
    kept = [rmm.DeviceBuffer(size=50 * MIB, mr=pool)]
    Garbage.resource = pool
    kept.append(rmm.DeviceBuffer(size=1500 * MIB, mr=pool))


def sized(library):
    from gpu_arbiter import gpu_lease

    with gpu_lease(2000) as held:
        kept = [allocate(500, library)]
        kept.append(allocate(500, "cupy"))
        assert held.peak_mb >= 1000 and library in held.enforced
        kept.clear()
    try:
        with gpu_lease(500):
            allocate(3000, library)
        raise AssertionError("the lease did not cap it")
    except out_of_memory(library):
        pass


def growing(library):
    from gpu_arbiter import gpu_lease

    with gpu_lease("auto"):
        unedited(library)
        with gpu_lease(300):
            allocate(200, library)


def refused(library):
    from gpu_arbiter import LeaseTooLargeError, gpu_lease

    with contextlib.suppress(LeaseTooLargeError), gpu_lease(9000):
        raise AssertionError("the card is not that large")
    with contextlib.suppress(out_of_memory(library)):
        allocate(9000, library)


class Garbage:
    """Its finalizer frees what it holds, allocates, and looks at the card."""

    resource = None
    errors = []

    def __init__(self, library):
        self.library, self.cycle = library, self

    def __del__(self):
        try:
            if Garbage.resource:  # As a free would, this takes the pool's mutex.
                __import__("rmm").DeviceBuffer(size=256, mr=Garbage.resource)
            allocate(20, self.library)
            free_bytes(self.library)
        except Exception as error:
            # As collection stops or starts, a finalizer has only the room that the lease has.
            inside = any(
                frame.f_code.co_name in ("aside", "_come_in") for frame in _stack(sys._getframe())
            )
            if not (inside and isinstance(error, out_of_memory(self.library))):
                Garbage.errors.append(repr(error))


def _stack(frame):
    while frame := frame.f_back:
        yield frame


def _raise(_):
    raise Alarm("too slow")


def _finalize(library):
    """Python collects only while collection is on."""
    Garbage(library)
    if gc.isenabled():
        gc.collect(0)


def _reenter(library):
    """As a signal handler can, whatever collection does. It need not be given room."""
    with contextlib.suppress(out_of_memory(library)):
        allocate(20, library)
    free_bytes(library)


def _fork(_):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0, "the child was not clean"
        return
    status = 1
    try:
        signal.alarm(20)
        from gpu_arbiter import gpu_lease

        was_clean = gc.isenabled() and lease() is None
        with contextlib.suppress(RuntimeError), gpu_lease(1, timeout=0):  # CUDA may refuse it.
            pass
        status = 0 if was_clean else 1
    finally:
        os._exit(status)


# After "raise" the task ends, and after the others it runs its job once more.
ACTIONS = {
    "raise": _raise,
    "raise and go on": _raise,
    "finalize": _finalize,
    "re-enter": _reenter,
    "fork": _fork,
}


def _trace(job, library, visit):
    def on_line(frame, event, _):
        if event == "line":
            statement = next(f.f_lineno for f in _stack(frame) if f.f_globals is globals())
            visit((frame.f_globals["__name__"], frame.f_lineno, statement), frame)
        return on_line

    def on_call(frame, *_):
        ours = str(frame.f_globals.get("__name__")).startswith("gpu_arbiter")
        return on_line if ours else None

    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # The simulated card's own Python runs under a pool's mutex too.
    sys.settrace(on_call)
    try:
        job(library)
    finally:
        sys.settrace(None)
        gc.set_threshold(*thresholds)


def points(job, library):
    """Each with whether it runs as a module is imported."""
    found = {}

    def visit(point, frame):
        found[point] = any(f.f_code.co_name == "_find_and_load" for f in _stack(frame))

    _trace(job, library, visit)
    return found


def trial(job, library, action, point):
    """Returns whether the point was reached. Raises if the job saw anything but its own error."""
    reached = []

    def visit(here, _):
        if here == point and not reached:
            reached.append(here)
            ACTIONS[action](library)

    alarmed = False
    try:
        _trace(job, library, visit)
    except Alarm as alarm:
        alarmed = alarm.args == ("too slow",)
    except Exception as error:
        # As it starts CUDA, PyTorch imports modules and wraps whatever that raises, with us or not.
        importing = point[0] == "gpu_arbiter._libraries"
        if not (alarmed := importing and isinstance(error.__cause__, Alarm)):
            raise
    assert alarmed == bool(reached and ACTIONS[action] is _raise), "the job's error was lost"
    if action != "raise":
        gc.collect(0)
        job(library)
    assert not Garbage.errors, Garbage.errors
    return bool(reached)


def check_clean(library, hooked):
    """What a new task finds."""
    from gpu_arbiter import gpu_lease

    eventually(gc.isenabled, 5)  # It is off while the executor is being answered.
    assert sys.gettrace() is None
    assert lease() is None or lease()[0] not in globals(), "the job's lease is open"
    Garbage.resource = None
    gc.collect(1)
    allocate(4000, library)
    assert (lease() is not None) == hooked, "the hook is off"
    empty_cache(library)
    with gpu_lease(7000, timeout=20) as held:
        assert library in held.enforced


@contextlib.contextmanager
def watchdog():
    """A worker that hangs prints its stacks and exits."""
    faulthandler.register(signal.SIGALRM, sys.__stderr__, chain=True)
    signal.alarm(60)
    yield
    signal.alarm(0)


def retire():
    """Spark does not reuse a worker whose task ends with the wrong mark."""
    sys.modules["pyspark.serializers"].SpecialLengths.END_OF_STREAM = -99

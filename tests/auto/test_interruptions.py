"""Jobs whose finalizers, alarms and cancellations land in our code."""

import builtins
import contextlib
import ctypes
import gc
import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from unittest import mock

import pytest

from auto import injection
from auto.injection import Alarm
from auto.jobs import attempt, lease, use
from gpu_arbiter import GpuLeaseError, LeaseTimeoutError, gpu_lease
from integrations.tensors import TORCH, allocate, needs_torch, out_of_memory
from support import cudnn, rmm_threads
from support.sessions import gpu_status, in_background, run_tasks
from support.work import MIB, eventually

WITH_TORCH = {"spark.python.daemon.module": "auto.torch_daemon"}


def conf_for(library):
    return WITH_TORCH if library == "torch" else {}


def time_out(row, seconds):
    """Does rows until the alarm rings, and fails unless that raises here."""
    rang = []

    def ring(_, frame):
        rang.append("".join(traceback.format_stack(frame, 8)))
        raise Alarm("too slow")

    signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        while not rang:
            row()
    except Alarm:
        return
    raise AssertionError(f"The alarm was lost in\n{rang[0]}")


def use_native_rmm(mb):
    import rmm

    rmm.mr.set_current_device_resource(rmm_threads.native_resource(mb))


def test_a_pool_grows_while_garbage_owns_one_of_its_buffers(start):
    """Collection is set to start at each of the next objects in turn."""

    def task(_):
        import rmm

        card = rmm_threads.native_resource(3000)
        with injection.watchdog():
            for objects in range(1, 200):
                with gpu_lease(100):  # The automatic lease starts again.
                    pool = rmm.mr.PoolMemoryResource(card, 2 * MIB)
                gc.collect(0)
                garbage = [rmm.DeviceBuffer(size=MIB, mr=pool)]
                garbage.append(garbage)
                del garbage
                gc.set_threshold(gc.get_count()[0] + objects)
                size = rmm.DeviceBuffer(size=(1000 + objects) * MIB, mr=pool).size
                gc.set_threshold(700)
                del pool
                gc.collect(1)
        return size // MIB

    assert run_tasks(start(1), 1, task) == [1199]


@pytest.mark.parametrize("library", ["cupy", TORCH])
def test_a_finalizer_looks_at_the_card_while_tasks_compete(start, library):
    class Looker:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            seen.append(injection.free_bytes(library))
            if not done:
                Looker()

    seen, done = [], []

    def task(_):
        allocate(1, library)
        gc.freeze()
        gc.set_threshold(1, 1, 1)
        Looker()
        with injection.watchdog():
            for mb in (2000, 4500, 3000, 5000):
                array = allocate(mb, library)
                time.sleep(0.1)
                del array
        # Collection is paused in our code, so it may not have run yet. It must run again.
        looks, new_objects = len(seen), []
        eventually(lambda: new_objects.append([]) or len(seen) > looks, 10)
        done.append(True)

    run_tasks(start(2, conf=conf_for(library)), 4, task)


@pytest.mark.parametrize("library", ["cupy", "rmm", TORCH])
@pytest.mark.parametrize("edited", [False, True])
def test_a_timeout_for_each_row_is_the_jobs_own_and_leaves_the_next_job_alone(
    start, sessions, library, edited
):
    def row():
        with gpu_lease(2000) if edited else contextlib.nullcontext():
            allocate(random.randrange(1, 50) * 20, library)
        injection.empty_cache(library)
        if not edited:
            with gpu_lease(1):  # The automatic lease starts again.
                pass

    def task(number):
        if library == "rmm" and not hasattr(builtins, "native"):
            builtins.native = use_native_rmm(2000)
        allocate(1, library)
        random.seed(number)
        for _ in range(200):
            time_out(row, 0.0005 * 40 ** random.random())
        return os.getpid()

    def next_job(_):
        array = allocate(1500 if library == "rmm" else 6000, library)  # noqa: F841
        return os.getpid(), lease()[0], attempt()

    spark = start(1, conf=conf_for(library))
    (pid,) = set(run_tasks(spark, 3, task))
    assert run_tasks(spark, 1, next_job) == [(pid, "next_job", 0)]
    assert "Automatic leases are off" not in sessions.log()


def test_an_alarm_is_not_lost_in_an_error_that_the_last_one_caused(start):
    """RMM runs Python code to build an error's traceback, and drops what that code raises."""

    def task(_):
        import rmm

        from gpu_arbiter._allocators.rmm_meter import Meter

        def take_peak(alarm_at):
            calls = []

            def ring(frame, *_):
                calls.append(frame.f_code.co_filename)
                if len(calls) == alarm_at:
                    raise Alarm("too slow")

            sys.settrace(ring)
            try:
                meter.take_peak_bytes()
                assert len(calls) < alarm_at, f"The alarm was lost in {calls[-1]}"
            except Alarm:
                pass
            finally:
                sys.settrace(None)

        meter = Meter(rmm.mr, rmm_threads.native_resource(100), lambda *_: False)
        kept = rmm.DeviceBuffer(size=MIB, mr=meter.resource)
        for first, second in itertools.product(range(1, 12), repeat=2):
            take_peak(first)
            take_peak(second)
            meter.take_peak_bytes()
            rmm.DeviceBuffer(size=2 * MIB, mr=meter.resource)
            assert (meter.take_peak_bytes(), meter.least_bytes()) == (3 * MIB, kept.size)

    run_tasks(start(1), 1, task)


@pytest.mark.parametrize("library", ["cupy", TORCH])
def test_alarms_among_refusals_leave_nothing_open(start, neighbour, library):
    """The job keeps its request and its errors, so neither is freed."""

    def task(_):
        sized, errors = gpu_lease(1000, timeout=5), []

        def row():
            try:
                with sized:
                    allocate(100, library)
                with contextlib.suppress(LeaseTimeoutError), gpu_lease("auto", timeout=0):
                    allocate(5000, library)
            except Alarm as alarm:
                errors.append(alarm)
                raise

        row()
        random.seed(0)
        for _ in range(300):
            time_out(row, 0.0005 * 40 ** random.random())
            assert lease() is None
        with sized:
            allocate(1000, library)

    spark = start(2, conf=conf_for(library), autoLease="false")
    with neighbour(spark, 5000):
        run_tasks(spark, 1, task)


def test_an_error_that_another_thread_raises_in_the_job_reaches_it(start, sessions):
    class RowTimeout(Exception):
        def __init__(self):
            super().__init__("the row took too long")

    def task(_):
        raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
        arguments = ctypes.c_ulong(threading.get_ident()), ctypes.py_object(RowTimeout)
        use(1)
        for number in range(100):
            timer = threading.Timer(number / 10000, raise_in, arguments)
            with pytest.raises(RowTimeout):
                timer.start()
                while timer.is_alive():
                    with gpu_lease(1):
                        pass
                    use(100 + number)
                    injection.empty_cache("cupy")

    run_tasks(start(1), 1, task)
    assert "Automatic leases are off" not in sessions.log()


@pytest.mark.parametrize("hooked", [False, True])
def test_a_lease_that_is_left_open_ends_with_its_task(start, hooked):
    @gpu_lease(500)
    def rows():
        yield use(100)

    def leave_open(_):
        builtins.kept = rows()
        next(builtins.kept)
        return os.getpid()

    def next_job(_):
        before = lease()
        use(6000)
        with gpu_lease(7400, timeout=10):
            builtins.kept.close()
            use(7400)
        return os.getpid(), before

    spark = start(1, autoLease=str(hooked))
    (pid,) = run_tasks(spark, 1, leave_open)
    assert run_tasks(spark, 1, next_job) == [(pid, None)]


@pytest.mark.parametrize("library", ["cupy", "rmm", TORCH, "gpu_lease"])
def test_an_interrupted_wait_is_withdrawn(start, neighbour, signals, library):
    def interrupt_when_told(*_):
        raise Alarm("too slow")

    def task(_):
        signal.signal(signal.SIGUSR1, interrupt_when_told)
        with pytest.raises(Alarm):
            if library == "gpu_lease":
                with gpu_lease(5000):
                    pass
            else:
                allocate(5000, library)
        signals.set("interrupted")
        signals.wait("seen")
        return attempt()

    spark = start(2, conf=conf_for(library))
    with neighbour(spark, 5000):
        job = in_background(run_tasks, spark, 1, task)
        (waiter,) = eventually(lambda: [w for w in gpu_status(spark).waiters if w.wait_s > 1])
        os.kill(waiter.pid, signal.SIGUSR1)
        signals.wait("interrupted", 20)
        eventually(lambda: not gpu_status(spark).waiters, 10)
        signals.set("seen")
        assert job.result(30) == [0]


@pytest.mark.parametrize("library", ["cupy", "rmm", TORCH, "gpu_lease"])
def test_a_killed_task_stops_although_it_catches_each_rows_error(
    start, neighbour, signals, library
):
    """`gpu_lease` was asked for by name, and raises its own error."""

    def task(_):
        try:
            with contextlib.suppress(Exception):
                if library != "gpu_lease":
                    allocate(5000, library)
                with (
                    pytest.raises(GpuLeaseError, match="killed"),
                    gpu_lease("auto"),
                    gpu_lease(5000),
                ):
                    pass
            signals.set("end", "went on")
        except BaseException as error:
            signals.set("end", type(error).__name__)
            raise

    def run():
        spark.sparkContext.setJobGroup("doomed", "")
        run_tasks(spark, 1, task)

    conf = conf_for(library) | {"spark.python.task.killTimeout": "30s"}
    spark = start(2, conf=conf)
    with neighbour(spark, 5000):
        in_background(run)
        eventually(lambda: [w for w in gpu_status(spark).waiters if w.wait_s > 1])
        spark.sparkContext.cancelJobGroup("doomed")
        assert signals.wait("end", 20) == ("went on" if library == "gpu_lease" else "TaskKilled")


@needs_torch
def test_a_lease_that_times_out_on_torchs_own_thread_says_so(start, neighbour):
    def task(_):
        import torch

        with gpu_lease("auto", timeout=1):
            weight = torch.empty(1, device="cuda", requires_grad=True)
            # Only the gradient of this view takes memory.
            loss = weight.expand(5000 * MIB // 4)[0]
            with pytest.raises(LeaseTimeoutError, match="waited"):
                loss.backward(torch.empty((), device="cuda"))

    spark = start(2, conf=WITH_TORCH, autoLease="false")
    with neighbour(spark, 5000):
        run_tasks(spark, 1, task)


@needs_torch
def test_a_size_is_learned_although_torch_has_had_a_workspace(start, tmp_path):
    def model(_):
        from gpu_arbiter._worker.link import Link

        with mock.patch.object(Link, "send", autospec=True, side_effect=Link.send) as send:
            with gpu_lease("auto"):
                kept = [allocate(10, "torch")]
                assert cudnn.convolve(library, 1000) == 1000
                kept.append(allocate(2800, "torch"))
            with gpu_lease("auto"):
                assert cudnn.convolve(library, 4000) == 4000
        messages = [call.args[1] for call in send.mock_calls]
        return max([m["bytes"] // MIB for m in messages if m["type"] == "used"], default=0)

    spark, library = start(1, conf=WITH_TORCH, autoLease="false"), cudnn.build(tmp_path)
    (told_mb,) = run_tasks(spark, 1, model)
    assert 2800 < told_mb < 4000


@needs_torch
def test_torch_is_patched_where_glibc_has_no_memfd_create(start):
    def task(_):
        find = ctypes.CDLL.__getitem__

        def find_as_in_glibc_2_26(library, name):
            return find(library, "no_such_function" if name == "memfd_create" else name)

        ctypes.CDLL.__getitem__ = find_as_in_glibc_2_26
        with gpu_lease("auto") as held:
            allocate(100, "torch")
            return held.enforced

    assert run_tasks(start(1, conf=WITH_TORCH, autoLease="false"), 1, task) == [("torch",)]


def test_a_cpp_thread_grows_its_lease_or_fails_if_its_caller_keeps_the_gil(start, tmp_path):
    def task(_):
        use_native_rmm(3000)
        with injection.watchdog():
            assert rmm_threads.allocates(library, 1000, holding_gil=False)
            assert rmm_threads.allocates(library, 1000, holding_gil=True)
            with pytest.raises(MemoryError, match="needed the GIL"), gpu_lease("auto"):
                if not rmm_threads.allocates(library, 2900, holding_gil=True):
                    raise out_of_memory("rmm")("std::bad_alloc: Exceeded memory limit")
            assert rmm_threads.allocates(library, 2900, holding_gil=False)
            with gpu_lease(2900):
                assert rmm_threads.allocates(library, 2900, holding_gil=True)

    library = rmm_threads.build(tmp_path)
    run_tasks(start(1), 1, task)

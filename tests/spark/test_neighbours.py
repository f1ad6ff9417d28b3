"""Workers beside a RAPIDS pool, a leak and a stranger."""

import time

import pytest

from gpu_arbiter import LeaseTimeoutError, gpu_lease, jar_path, status
from simgpu import exact_card
from support.sessions import gpu_status, in_background, run_tasks
from support.work import allocate, eventually, hold, holding, most_at_once


def test_cupy_beside_a_default_pool_fails_without_the_plugin(sessions):
    spark = sessions.start("local[4]", rapids=True, plugin=False)
    spark.sparkContext.addPyFile(jar_path())
    with pytest.raises(Exception, match="OutOfMemoryError|cudaErrorMemoryAllocation"):
        spark.range(0, 8, numPartitions=8).foreachPartition(lambda _: allocate(2300))
    assert sessions.host.failed_allocations() > 0
    with pytest.raises(Exception, match="ArbiterUnavailableError: .* first in spark.plugins"):
        run_tasks(spark, 1, lambda _: hold(2300, 0))


def test_with_the_plugin_cupy_tasks_run_two_at_a_time_beside_the_pool(sessions, signals):
    def task(rows):
        number = next(rows).id
        with holding(2300):
            entered = time.time()
            signals.meet("inside", number, 2)
            time.sleep(0.3)
            signals.set(f"span{number}", [entered, time.time()])

    spark = sessions.start("local[4]", rapids=True)
    spark.range(0, 8, numPartitions=8).foreachPartition(task)
    assert most_at_once([signals.wait(f"span{number}") for number in range(8)]) == 2
    assert sessions.host.failed_allocations() == 0


def test_a_leak_fails_at_its_lease_and_its_neighbours_finish(sessions, signals):
    def neighbour(number):
        with gpu_lease(3000):
            signals.set(f"neighbour{number}")
            signals.wait("leaked")
            return allocate(3000).nbytes >> 20

    def leak(_):
        with gpu_lease(2000, name="leaky"):
            arrays = [allocate(800)]
            while len(arrays) < 37:
                arrays.append(allocate(200))
                signals.set("reached", 600 + 200 * len(arrays))

    spark = sessions.start_with(10000, slots=3)
    neighbours = in_background(run_tasks, spark, 2, neighbour)
    eventually(lambda: signals.count("neighbour") == 2)
    with pytest.raises(Exception, match="OutOfMemoryError: .*\n.*GPU lease 'leaky' of 2000 MiB"):
        run_tasks(spark, 1, leak)
    signals.set("leaked")
    assert (signals.wait("reached"), neighbours.result()) == (2000, [3000, 3000])
    assert sessions.host.failed_allocations() == 0


def test_a_stranger_that_comes_later_is_waited_for_and_named(sessions):
    def impatient(_):
        with pytest.raises(LeaseTimeoutError) as caught, gpu_lease(6000, timeout=0.2):
            pass
        return str(caught.value)

    spark = sessions.start_with(10000, slots=1, card=exact_card())
    run_tasks(spark, 1, lambda _: hold(100, 0))
    with sessions.host.stranger(5000):
        eventually(lambda: gpu_status(spark).stranger_mb == 5000)
        assert "other processes 5000 MiB" in run_tasks(spark, 1, impatient)[0]
        patient = in_background(run_tasks, spark, 1, lambda _: hold(6000, 0))
        eventually(lambda: [w for w in gpu_status(spark).waiters if w.wait_s > 0.5])
    patient.result()
    assert sessions.host.failed_allocations() == 0


def test_a_task_with_no_context_is_not_killed_behind_a_stranger(sessions, shorten_timings):
    def killed_or_waited():
        return status(spark).totals.preemptions or [
            w for w in gpu_status(spark).waiters if w.wait_s > 4
        ]

    shorten_timings(starvationMs=2000)
    spark = sessions.start("local[1]", autoLease="true")
    run_tasks(spark, 1, lambda _: None)
    with sessions.host.stranger(9000):
        eventually(lambda: gpu_status(spark).stranger_mb >= 9000)
        patient = in_background(run_tasks, spark, 1, lambda _: allocate(8000).nbytes)
        eventually(killed_or_waited)
    assert patient.result() and status(spark).totals.preemptions == 0


def test_a_stranger_that_came_first_is_named_in_a_refusal(sessions):
    with sessions.host.stranger(9000):
        spark = sessions.start("local[1]", autoLease="true")
        for work in (lambda _: allocate(8000).nbytes, lambda _: hold(8000, 0)):
            with pytest.raises(Exception, match="other processes have had 900. MiB of it"):
                run_tasks(spark, 1, work)


def test_a_small_context_is_charged_no_less_than_the_setting(sessions):
    spark = sessions.start_with(12000, slots=1, contextSize="2000m")
    run_tasks(spark, 1, lambda _: hold(100, 0))
    eventually(lambda: [h.charge_mb for h in gpu_status(spark).holders] == [2100])
    with sessions.host.stranger(5000):
        eventually(lambda: gpu_status(spark).stranger_mb >= 5000)
        # Its wait has the worker recalled, which leaves only the context.
        waiter = in_background(run_tasks, spark, 1, lambda _: hold(9000, 0))
        eventually(lambda: [w for w in gpu_status(spark).waiters if w.wait_s > 1])
        assert [h.charge_mb for h in gpu_status(spark).holders] == [2000]
    waiter.result()

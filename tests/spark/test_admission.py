"""Workloads that hang or crawl under simpler rules.

Every lease is filled through CuPy on a card with no room to spare, so a wrong grant fails a task.
"""

import contextlib
import os
import random
import sys
import time

import pytest

from gpu_arbiter import LeaseTooLargeError, gpu_lease
from support.sessions import gpu_status, in_background, run_tasks
from support.work import allocate, eventually, hold, holding, most_at_once


@pytest.fixture(autouse=True)
def card_never_runs_out(sessions):
    yield
    assert sessions.host.failed_allocations() == 0


def run_barrier(spark, count, rank):
    def run(numbers):
        from pyspark import BarrierTaskContext

        yield rank(*numbers, BarrierTaskContext.get())

    numbers = spark.sparkContext.parallelize(range(count), count)
    return numbers.barrier().mapPartitions(run).collect()


def chained(spark, tasks, batches, first, second):
    """Two UDFs that run in two workers at once, with batches too large for the pipe between."""

    def feed(inputs):
        import pyarrow

        list(inputs)
        return first(pyarrow.record_batch([[bytes(8 << 20)]], ["data"]) for _ in range(batches))

    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "1")
    frame = spark.range(0, tasks, numPartitions=tasks).mapInArrow(feed, "data binary")
    return frame.mapInArrow(second, "data binary").count()


@pytest.mark.parametrize("late_s", [0, 4])
def test_two_tasks_nest_leases_that_fit_only_one_of_them(
    sessions, signals, shorten_timings, late_s
):
    if late_s:
        shorten_timings(quietMs=500, preemptMs=3000)  # The pause outlasts both together.

    def task(number):
        with holding(4000):
            if signals.count("outer-") < 2:
                signals.meet("outer", number, 2)
                time.sleep(late_s)
            with holding(4000):
                return number

    assert run_tasks(sessions.start_with(10000, slots=2), 2, task) == [0, 1]
    assert sessions.log().count("where every holder was waiting. It will run again.") == 1


def test_two_tasks_chain_udfs_that_fit_only_one_of_them(sessions, signals):
    def first(batches):
        with holding(4000):
            signals.meet("first", os.getpid(), 2)
            yield from batches

    def second(batches):
        head = next(batches)
        with holding(4000):
            yield head
            yield from batches

    assert chained(sessions.start_with(10000, slots=2), 2, 8, first, second) == 16
    assert "It will run again" in sessions.log()


def test_chained_udfs_take_turns_batch_by_batch(sessions):
    def per_batch(batches):
        for batch in batches:
            hold(6000, 2)
            yield batch

    assert chained(sessions.start_with(10000, slots=1), 1, 3, per_batch, per_batch) == 3
    assert "preempted" not in sessions.log()


def test_chained_udfs_that_can_never_overlap_fail_soon(sessions):
    @gpu_lease(6000)
    def streaming(batches):
        yield from batches

    with pytest.raises(Exception, match="LeaseTooLargeError: .* its task need 13200 MiB at once"):
        chained(sessions.start_with(10000, slots=1), 1, 8, streaming, streaming)


def test_two_barrier_stages_that_cannot_fit_together_both_finish(sessions, signals):
    def rank(number, context):
        signals.meet("running", os.getpid(), 4)
        time.sleep(number * 0.5)  # Both stages' first ranks ask before either second.
        with holding(4000):
            context.barrier()
        return number

    spark = sessions.start_with(10000, slots=4)
    stages = [in_background(run_barrier, spark, 2, rank) for _ in range(2)]
    assert [stage.result() for stage in stages] == [[0, 1], [0, 1]]
    assert "Traceback" not in sessions.log()


def test_barrier_tasks_that_cannot_fit_together_fail_at_once(sessions, signals):
    def rank(number, context):
        asked = time.time()
        try:
            with gpu_lease(6000):
                context.barrier()
        except LeaseTooLargeError:
            signals.set("waited", time.time() - asked)
            raise

    with pytest.raises(Exception, match="LeaseTooLargeError: .* barrier stage need 13200 MiB"):
        run_barrier(sessions.start_with(10000, slots=2), 2, rank)
    assert signals.wait("waited") < 5


def test_a_late_barrier_rank_passes_a_starving_request_and_all_finish(
    sessions, signals, shorten_timings
):
    starvation_s = 6
    shorten_timings(starvationMs=starvation_s * 1000)

    def rank(number, context):
        if number == 1:
            signals.wait("starving")
        with holding(3000):
            signals.set(f"rank{number}")
            context.barrier()
        return number

    def stream(_):
        blocks = 0
        while not signals.is_set("large"):
            hold(500, 0.2)
            blocks += 1
        return blocks

    def large(_):
        with holding(8000):
            signals.set("large")

    spark = sessions.start_with(10000, slots=4)
    barrier = in_background(run_barrier, spark, 2, rank)
    signals.wait("rank0")
    small = in_background(run_tasks, spark, 1, stream)
    eventually(lambda: len(gpu_status(spark).holders) == 2)
    starving = in_background(run_tasks, spark, 1, large)

    def large_has_starved():
        waiters = gpu_status(spark).waiters
        return any(w.asked_mb == 8000 and w.wait_s > starvation_s + 3 for w in waiters)

    eventually(lambda: starving.done() or large_has_starved())
    signals.set("starving")
    starving.result()
    assert barrier.result() == [0, 1] and small.result()[0] > 10
    assert "Traceback" not in sessions.log()


def test_models_stay_loaded_from_task_to_task(sessions):
    def task(_):
        loads = 0
        for _ in range(2):
            with gpu_lease(4000):
                if not hasattr(sys, "model"):
                    sys.model = allocate(3000)
                    loads += 1
                allocate(1000)
        return loads

    assert 1 <= sum(run_tasks(sessions.start_with(10000, slots=8), 200, task)) <= 8


def test_a_large_request_is_not_starved_by_long_tasks(sessions, signals, shorten_timings):
    starvation_s = 3
    shorten_timings(starvationMs=starvation_s * 1000)

    def long_task(number):
        while not signals.is_set("granted"):
            with holding(3000):
                signals.set(f"inside{number}")
                # They leave half a second apart, so both are never out at once.
                time.sleep(1 - (time.time() + number / 2) % 1)

    def large(_):
        asked = time.time()
        with holding(7000):
            signals.set("granted")
            return time.time() - asked

    spark = sessions.start_with(10000, slots=3)
    long_tasks = in_background(run_tasks, spark, 2, long_task)
    eventually(lambda: signals.count("inside") == 2)
    assert run_tasks(spark, 1, large)[0] < starvation_s + 5
    long_tasks.result()


def give_eight_workers_contexts(spark, signals, mb):
    def task(number):
        with holding(mb, timeout=0):
            signals.meet("inside", number, 8)
            return os.getpid()

    assert len(set(run_tasks(spark, 8, task))) == 8


def test_idle_workers_contexts_give_way_to_large_tasks(sessions, signals):
    spark = sessions.start_with(10000, slots=8)
    give_eight_workers_contexts(spark, signals, 500)
    assert most_at_once(run_tasks(spark, 8, lambda _: hold(7000, 0.05))) == 1


def test_small_groups_run_side_by_side_among_large_ones(sessions):
    def task(number):
        sizes = [9000] + [1200] * 19
        random.Random(number).shuffle(sizes)
        return [hold(mb, 0.05) for mb in sizes]

    spans = sum(run_tasks(sessions.start_with(12000, slots=8), 16, task), [])
    assert len(spans) == 320 and most_at_once(spans) >= 3


def test_memory_left_behind_is_granted_while_its_task_still_runs(sessions, signals):
    def task(number):
        if number == 0:
            hold(8000, 0)
            signals.set("left")
            while not signals.is_set("granted"):
                sum(range(10000))
            return None
        signals.wait("left")
        asked = time.time()
        with holding(8000):
            signals.set("granted")
            return time.time() - asked

    assert run_tasks(sessions.start_with(10000, slots=2), 2, task)[1] < 10


def test_with_room_for_all_none_waits(sessions, signals):
    give_eight_workers_contexts(sessions.start_with(14000, slots=8), signals, 1000)


def test_workers_whose_contexts_crowd_out_a_lease_are_retired(sessions, signals):
    def task(number):
        """On a busy machine, workers are slow to close and to start their next tasks.

        So tasks keep coming until four meet, and each stays longer than that gap.
        """
        if not signals.is_set("four"):
            with holding(2800):
                signals.set(f"entered-{number}")
                if signals.count("entered-") - signals.count("left-") >= 4:
                    signals.set("four")
                with contextlib.suppress(TimeoutError):
                    signals.wait("four", 3)
                signals.set(f"left-{number}")

    spark = sessions.start_with(14000, slots=8)
    give_eight_workers_contexts(spark, signals, 1000)
    # Beside eight contexts only three of these fit.
    run_tasks(spark, 80, task)
    assert signals.is_set("four") and sessions.host.failed_allocations() == 0


def test_threads_of_one_worker_wait_for_one_another(sessions):
    def task(_):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda _: hold(4000, 0.2), range(8)))

    assert most_at_once(run_tasks(sessions.start_with(10000, slots=1), 1, task)[0]) == 2


def test_barrier_stages_that_block_each_other_across_executors(sessions, signals):
    def rank_of(stage):
        def rank(number, context):
            executor = sorted(info.address for info in context.getTaskInfos()).index(
                context.getTaskInfos()[number].address
            )
            if executor != stage:
                eventually(lambda: signals.count("holds") == 2)
            with gpu_lease(6000):
                signals.set(f"holds{stage}")
                # Not barrier(): Spark loses the executor of a task that is killed in there.
                signals.meet(f"stage{stage}", number, 2)
            return number

        return rank

    sessions.reset(cards=[])
    conf = {"spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s"}
    conf["spark.scheduler.barrier.maxConcurrentTasksCheck.maxFailures"] = "120"
    spark = sessions.start("local-cluster[2,2,1024]", deviceMemory="10512m", conf=conf)
    run_barrier(spark, 4, lambda number, context: number)  # Both executors are up.
    stages = [in_background(run_barrier, spark, 2, rank_of(stage)) for stage in range(2)]
    errors = [str(stage.exception()) for stage in stages if stage.exception()]
    assert len(errors) == 1, errors
    assert "LeaseDeadlockError" in errors[0] and "barrier stages each hold memory" in errors[0]

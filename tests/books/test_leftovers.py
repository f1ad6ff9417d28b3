"""What one job leaves in a worker does not fail the next job there."""

import os
import sys

import pytest

from gpu_arbiter import gpu_lease, status
from simgpu import Card
from support.sessions import gpu_status, run_tasks
from support.work import Native, allocate, eventually, hold, holding

# These turn on what the capped libraries report, and not on how the card lists processes.
any_pids = pytest.mark.parametrize("pids", ["hidden"])


def leave_models(spark, signals, workers, mb, load=allocate):
    """Job A. Returns the workers that hold its model."""

    def task(number):
        with gpu_lease(mb + 500, name="embed"):
            sys.model = load(mb)
            signals.meet("loaded", number, workers)
        return os.getpid()

    return set(run_tasks(spark, workers, task))


@pytest.mark.parametrize("load", [allocate, Native])
def test_another_jobs_models_stay_loaded_beside_a_lease(start, signals, load):
    def job(lease_mb, used_mb, at_once):
        def task(number):
            with gpu_lease(lease_mb, name="score"):
                array = allocate(used_mb)
                signals.meet(f"job{lease_mb}", number, at_once)
                del array
            return os.getpid(), hasattr(sys, "model")

        return set(run_tasks(spark, 4, task))

    spark = start(14400, 4)
    workers = leave_models(spark, signals, 4, 1500, load)
    assert job(896, 800, at_once=4) == {(pid, True) for pid in workers}
    assert job(2000, 1000, at_once=2) <= {(pid, True) for pid in workers}


@any_pids
def test_a_lease_beside_anothers_model_is_still_capped_at_its_own_size(start, signals):
    spark = start(10000, 1)
    leave_models(spark, signals, 1, 1500)
    with pytest.raises(Exception, match="GPU lease 'score' of 2000 MiB. Ask for more"):
        run_tasks(spark, 1, gpu_lease(2000, name="score")(lambda _: allocate(2002).size))
    assert status(spark).totals.preemptions == 0


@pytest.mark.parametrize(
    "model_mb, lease_mb, load",
    [(5000, 6000, allocate), (6000, 4000, allocate), (6000, 4000, Native)],
    ids=["runs out", "is refused", "is refused for a native model"],
)
def test_with_no_room_for_both_a_task_moves_to_a_fresh_worker(
    start, signals, model_mb, lease_mb, load
):
    def task(_):
        hold(lease_mb, 0, name="score")
        return os.getpid()

    spark = start(10000, 1)
    workers = leave_models(spark, signals, 1, model_mb, load)
    if load is Native:
        eventually(lambda: [h for h in gpu_status(spark).holders if h.held_mb > 5000])
    # Local mode has no retries, so a failure that counted would end the job.
    assert workers.isdisjoint(run_tasks(spark, 1, task))


@any_pids
def test_all_is_not_cut_down_by_anothers_model(start, signals):
    def task(_):
        with holding("all", name="score") as lease:
            return os.getpid(), lease.mb

    spark = start(10000, 1)
    workers = leave_models(spark, signals, 1, 5000)
    ((worker, mb),) = run_tasks(spark, 1, task)
    assert worker not in workers and mb == 9400


@any_pids
def test_a_barrier_task_cannot_move_so_its_error_names_the_owner(start, signals):
    spark = start(10000, 1)
    leave_models(spark, signals, 1, 5000)
    ranks = spark.sparkContext.parallelize([0], 1).barrier()
    with pytest.raises(Exception, match="5000 MiB that lease 'embed' of stage 0 left") as caught:
        ranks.mapPartitions(lambda _: [hold(6000, 0, name="fit")]).collect()
    assert "Ask for more" not in str(caught.value)


@any_pids
def test_a_task_moves_before_any_of_its_block_has_run(start, signals):
    def task(_):
        signals.set(f"attempt-{os.getpid()}")
        raise ValueError("could not load the model")

    spark = start(10000, 1)
    leave_models(spark, signals, 1, 5000)
    with pytest.raises(Exception, match="ValueError: could not load the model"):
        run_tasks(spark, 1, gpu_lease(6000, name="score")(task))
    assert signals.count("attempt-") == 1


@any_pids
def test_a_later_action_that_finds_its_own_model_fails_as_usual(sessions, start):
    @gpu_lease(2500)
    def score(_):
        if hasattr(sys, "model"):
            raise ValueError("a bad row")
        sys.model = allocate(2000)

    spark = start(10000, 1)
    run_tasks(spark, 1, score)
    with pytest.raises(Exception, match="ValueError: a bad row"):
        run_tasks(spark, 1, score)
    assert "It will run again" not in sessions.log()


@any_pids
def test_a_job_whose_lease_has_the_same_name_is_not_failed_by_the_last_ones_model(start, signals):
    spark = start(10000, 1)
    workers = leave_models(spark, signals, 1, 2000)
    task = gpu_lease(2500, name="embed")(lambda _: allocate(2000).size and os.getpid())
    assert workers.isdisjoint(run_tasks(spark, 1, task))


@any_pids
@pytest.mark.parametrize("second", ["another name", "another stage"])
def test_one_leases_cache_is_not_in_the_way_of_the_next_ones_native_memory(start, second):
    def prepare(_):
        with gpu_lease(4000, name="step"):
            allocate(3900)

    def infer(_):
        with gpu_lease(4000, name="infer" if second == "another name" else "step"):
            Native(3900)

    spark = start(8000, 1)
    if second == "another stage":
        run_tasks(spark, 1, prepare)
    run_tasks(spark, 1, lambda n: (second == "another name" and prepare(n)) or infer(n))
    assert status(spark).totals.preemptions == 0


@any_pids
@pytest.mark.parametrize("same_task", [True, False])
def test_a_small_result_that_pins_a_large_block_does_not_keep_out_a_lease(start, same_task):
    def first(_):
        with gpu_lease(4000, name="step"):
            allocate(4000)
            sys.result = allocate(1)

    def second(_):
        with gpu_lease(500, name="step"):
            # Only CuPy could use what is left of the block.
            return allocate(490, "rmm").size >> 20

    spark = start(6930, 1)
    if not same_task:
        run_tasks(spark, 1, first)
    assert run_tasks(spark, 1, lambda n: (same_task and first(n)) or second(n)) == [490]


def test_the_default_size_is_never_less_than_the_worker_holds(start):
    """JAX and TensorFlow take all of their first lease for good. CuPy stands in for them here."""

    def task(_):
        with gpu_lease(name="model") as lease:
            if not hasattr(sys, "arena"):
                sys.arena = allocate(lease.mb)
            return lease.mb

    spark = start(10000, 2, card=Card(context_mb=700))
    assert run_tasks(spark, 1, task) == [4400]
    eventually(lambda: [h for h in gpu_status(spark).holders if h.charge_mb >= 5100])
    assert run_tasks(spark, 1, task)[0] >= 4400

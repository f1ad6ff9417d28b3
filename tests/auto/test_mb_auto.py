"""`gpu_lease(mb="auto")`, with the setting off."""

import pickle
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from auto.jobs import LARGEST_MB, attempt, batches, use
from gpu_arbiter import LeaseTimeoutError, gpu_lease, predict_batch_udf
from support.sessions import run_tasks
from support.work import MIB, Native, allocate, most_at_once


@pytest.fixture
def spark(start):
    return start(autoLease="false")


def test_it_grows_and_a_size_inside_it_is_hard(spark):
    @pickle.loads(pickle.dumps(gpu_lease("auto")))
    def task(_):
        arrays = [allocate(3, library) for library in ("cupy", "rmm") * 200]
        with gpu_lease(100) as inner, pytest.raises(MemoryError):
            allocate(2000)
        return inner.mb, len([*arrays, allocate(2000), allocate(3000, "rmm")])

    assert run_tasks(spark, 1, task) == [(100, 402)]


def test_what_it_has_been_given_ahead_does_not_keep_out_a_size_inside_it(spark):
    def task(number):
        with gpu_lease("auto"):
            if number == 0:
                return allocate(LARGEST_MB - 1000).size >> 20
            with gpu_lease(4000):
                return allocate(4000).size >> 20

    results = [run_tasks(spark, 1, lambda _, n=n: task(n)) for n in range(2)]
    assert results == [[LARGEST_MB - 1000], [4000]]


def test_an_rmm_pool_grows_with_it(spark, sessions):
    def task(_):
        with gpu_lease("auto") as lease:
            import rmm

            pool = rmm.mr.PoolMemoryResource(rmm.mr.get_current_device_resource())
            rmm.mr.set_current_device_resource(pool)
            buffers = [allocate(1000, "rmm") for _ in range(7)]
            return len(buffers), lease.enforced

    assert run_tasks(spark, 1, task) == [(7, ("cupy", "rmm"))]
    assert sessions.host.failed_allocations() == 0


def test_tasks_and_threads_that_do_not_fit_together_take_turns(spark, sessions):
    def block(_):
        with gpu_lease("auto"):
            return use(4000, 0.3)

    def task(_):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(block, range(2)))

    assert most_at_once(sum(run_tasks(spark, 3, task), [])) == 1
    assert sessions.host.failed_allocations() == 0


def test_the_timeout_bounds_each_wait_to_grow(spark, neighbour):
    def task(_):
        with gpu_lease("auto", timeout=0.5), pytest.raises(LeaseTimeoutError):
            allocate(3000)
        with pytest.raises(MemoryError, match="could not grow.* waited"):  # noqa: SIM117
            with gpu_lease("auto", timeout=0.5):
                allocate(3000, "rmm")

    with neighbour(spark, 5000):
        run_tasks(spark, 1, task)


@pytest.mark.parametrize("pids", ["shown", "hidden"])
def test_a_native_librarys_first_task_runs_alone_and_sizes_the_rest(start, sessions, pids):
    def task(_):
        with gpu_lease("auto"):
            memory, began = Native(2400), time.time()
            time.sleep(1)
            del memory
            return began, time.time(), attempt()

    results = run_tasks(start(autoLease="false", pids=pids), 6, task)
    assert sessions.host.failed_allocations() == 0
    assert {again for *_, again in results} == {0}
    assert most_at_once([span[:2] for span in results]) <= 2
    assert "Give that lease its real size" not in sessions.log()


def test_a_barrier_task_gets_all(spark):
    def task(_):
        with gpu_lease("auto") as lease:
            return [allocate(100).size and lease.mb]

    ranks = spark.sparkContext.parallelize(range(2), 2).barrier().mapPartitions(task)
    assert ranks.collect() == [4000 - 600] * 2


def test_predict_batch_udf_takes_it(spark, sessions):
    from pyspark.sql.types import LongType

    def load():
        model = allocate(2000)
        return lambda ids: use(3000, 0.1) and model.size and ids

    predict = predict_batch_udf(load, mb="auto", return_type=LongType(), batch_size=1)
    assert sorted(row[0] for row in batches(spark, 3, 2).select(predict("id")).collect()) == [
        *range(6)
    ]
    assert sessions.host.failed_allocations() == 0


def test_outside_a_task_it_is_the_whole_card(on_gpu):
    @on_gpu
    def _():
        with gpu_lease("auto") as lease:
            assert allocate(LARGEST_MB).size == LARGEST_MB * MIB < lease.mb * MIB

"""A pool lends to the other executors on its card, as it does to its own workers."""

import os
import signal
import sys

import pytest

from gpu_arbiter import status
from hosts.neighbour import Neighbour
from support.lending import POOL_MB
from support.sessions import environment, run_tasks
from support.work import allocate, eventually


@pytest.fixture
def node_dir(tmp_path):
    return str(tmp_path / "node")


@pytest.fixture
def other(sessions, node_dir, tmp_path):
    neighbour = Neighbour(environment(sessions.host), tmp_path)
    neighbour.start("local[1]", autoLease="true", nodeDir=node_dir)
    yield neighbour
    neighbour.close()


def test_an_application_borrows_and_rapids_has_its_pool_back_however_that_ends(
    lending, other, node_dir, signals
):
    def keep_model(_):
        sys.model = allocate(9000)
        return os.getpid()

    def work(name):
        def task(_):
            array = allocate(9000)
            signals.set(f"{name}-inside")
            signals.wait(f"{name}-leave")
            return array.size >> 20

        return other.submit(lambda spark: run_tasks(spark, 1, task))

    both = lending(nodeDir=node_dir)
    assert both.etl.run("spillable 8 1024; spilled") == [0]

    # An idle worker is closed.
    other.submit(lambda spark: run_tasks(spark, 1, keep_model)).result(60)
    assert both.etl.run("block 12000") == [1]

    # A task is waited for.
    job = work("first")
    signals.wait("first-inside")
    waited_s, etl = both.totals().rapids_wait_s, both.start_etl("block 8000")
    both.await_rapids_waiting(waited_s + 1, etl)
    assert not etl.done()
    signals.set("first-leave")
    assert (job.result(60), etl.result(60)) == ([9000], [[1]])
    assert other.submit(lambda spark: status(spark).totals.preemptions).result(60) == 0

    work("second")
    signals.wait("second-inside")
    etl = both.start_etl(f"block {POOL_MB - 160}")
    os.kill(other.jvm_pid, signal.SIGKILL)
    assert etl.result(60) == [[1]]
    both.assert_pool_is_whole()


def test_rapids_spills_for_an_application_and_reads_its_buffers_back(
    lending, other, node_dir, signals
):
    both = lending(nodeDir=node_dir)
    etl = both.start_etl("spillable 12 1024; set full; wait done; spilled; read")
    signals.wait("full")
    job = other.submit(lambda spark: run_tasks(spark, 1, lambda _: allocate(5000).size >> 20))
    assert job.result(60) == [5000]
    signals.set("done")
    ((spilled, right),) = etl.result(60)
    assert spilled > 0 and right == 12


def test_two_pools_on_one_card_take_turns(lending, node_dir):
    both = lending(cores=1, executors=2, nodeDir=node_dir)
    assert len({gpu.uuid for gpu in status(both.spark).gpus}) == 1
    for _ in range(2):
        assert both.etl.run_all(["block 9000, work 300"] * 4) == [[1]] * 4
    eventually(lambda: both.totals().rapids_wait_s > 0)

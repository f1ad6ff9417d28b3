"""Applications with no budget and no edit on one card, each in a JVM of its own."""

import getpass
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pyspark import TaskContext

from gpu_arbiter import LeaseTimeoutError, gpu_lease, status
from hosts.cluster import all_at_once, fill
from hosts.neighbour import Neighbour
from hosts.peers import budgets_mb, live, peer
from support.sessions import ROOT, environment, gpu_status, in_background, run_tasks
from support.work import allocate, eventually, hold, holding

FRACTION = {
    "spark.rapids.memory.gpu.allocFraction": "0.3",
    "spark.rapids.memory.gpu.minAllocFraction": "0",
}


@pytest.fixture(scope="module")
def other_jvm(jvm_sessions, tmp_path_factory):
    neighbour = Neighbour(environment(jvm_sessions.host), tmp_path_factory.mktemp("neighbour"))
    yield neighbour
    neighbour.close()


@pytest.fixture
def other(sessions, other_jvm):
    yield other_jvm
    other_jvm.stop()


@pytest.fixture
def recipe(node_dir):
    return {"nodeDir": str(node_dir), "autoLease": "true"}


def predict(mb, _=None):
    """Keeps a model in its worker, and says which worker that is."""
    if not hasattr(sys, "model"):
        sys.model = allocate(mb)
    return os.getpid()


def one_task(task):
    return lambda spark: run_tasks(spark, 1, task)[0]


def acts(spark):
    totals = status(spark).totals
    return totals.preemptions + totals.retirements + totals.refusals


def test_sessions_that_use_only_the_cpu_take_nothing(sessions, other, recipe, node_dir):
    other.start(**recipe)
    assert other.submit(one_task(lambda _: 1)).result(60) == 1
    spark = sessions.start(**recipe)
    assert run_tasks(spark, 2, lambda n: n) == [0, 1] and not list(node_dir.iterdir())
    assert run_tasks(spark, 1, fill)[0].mb == 14972 - 512 - 600
    assert "WARN DriverSide" not in sessions.log()


@pytest.mark.parametrize("pids", ["shown", "hidden"])
def test_a_notebook_keeps_its_model_beside_a_job_that_fits(sessions, other, recipe, card, pids):
    sessions.reset(cards=[card], pids=pids)
    other.start("local[1]", **recipe)
    worker = other.submit(one_task(partial(predict, 1060))).result(60)
    spark = sessions.start("local[1]", **recipe)
    # The second fits only if the headroom is spent.
    for mb in (8000, 14972 - 1060 - 2 * 600 - 100):
        assert run_tasks(spark, 2, lambda _, mb=mb: allocate(mb).size >> 20) == [mb] * 2
    assert other.submit(one_task(partial(predict, 1060))).result(60) == worker
    assert acts(spark) == other.submit(acts).result(60) == 0
    assert "WARN DriverSide" not in sessions.log()


def test_pools_that_the_user_sized_reserve_only_themselves(sessions, other, recipe, node_dir):
    other.start(rapids=FRACTION, **recipe)
    spark = sessions.start(rapids=True, conf=FRACTION, **recipe)
    assert run_tasks(spark, 1, lambda _: allocate(1000).size) == [1000 << 20]
    assert sum(budgets_mb(node_dir)) < 11000 and sessions.host.failed_allocations() == 0


def test_barrier_ranks_in_two_executors_divide_the_card(sessions, recipe, signals):
    def unedited():
        array = allocate(2000)
        signals.meet("unedited", os.getpid(), 2)
        return array.size >> 20

    def with_all():
        with holding("all") as lease:
            signals.meet("all", os.getpid(), 2)
            return lease.mb

    spark = sessions.start("local-cluster[2,1,1024]", **recipe)
    eventually(lambda: spark._jsc.sc().getExecutorIds().size() == 2, 120)
    assert all_at_once(spark, 2, unedited) == [2000] * 2
    assert all_at_once(spark, 2, with_all) == [(14972 - 512) // 2 - 600] * 2
    assert sessions.host.failed_allocations() == 0


def test_an_idle_model_makes_way_and_its_notebook_works_afterwards(sessions, other, recipe):
    other.start("local[1]", **recipe)
    worker = other.submit(one_task(partial(predict, 9000))).result(60)
    spark = sessions.start("local[1]", **recipe)
    run_tasks(spark, 1, partial(predict, 9000))
    assert other.submit(one_task(partial(predict, 9000))).result(60) != worker
    assert status(spark).totals.preemptions == sessions.host.failed_allocations() == 0


def test_a_slot_that_waits_for_its_own_jobs_model_keeps_no_neighbour_out(
    sessions, other, recipe, signals
):
    def task(number):
        predict(9000)
        signals.set(f"ran-{number}")
        time.sleep(0 if signals.is_set("done") else 0.3)

    other.start("local[2]", **recipe)
    theirs = other.submit(lambda spark: run_tasks(spark, 80, task) and None)
    spark = sessions.start("local[1]", **recipe)
    eventually(lambda: signals.count("ran-") > 3)
    run_tasks(spark, 1, partial(predict, 9000))
    assert signals.count("ran-") < 70
    signals.set("done")
    theirs.result(120)


def test_a_plain_bug_costs_a_neighbour_nothing(sessions, other, recipe):
    def typo(_):
        allocate(100)
        raise ValueError("typo")

    other.start("local[1]", **recipe)
    worker = other.submit(one_task(partial(predict, 4000))).result(60)
    with pytest.raises(Exception, match="typo"):
        run_tasks(sessions.start(**recipe), 2, typo)
    assert other.submit(one_task(partial(predict, 4000))).result(60) == worker


def test_an_error_names_the_neighbour_whose_budget_is_in_the_way(sessions, recipe, node_dir):
    remedy = r"executor 3 keeps 7486 MiB of this one for life"
    with peer(node_dir, sessions.host.uuid(), 7486), pytest.raises(Exception, match=remedy):
        run_tasks(sessions.start(**recipe), 1, lambda _: hold(9000, 0))


def test_a_deadlock_across_applications_runs_one_task_again(sessions, other, recipe, signals):
    def task(name, _):
        first = allocate(6000)
        signals.meet("first", name, 2)
        return (first.size + allocate(4000).size) >> 20, TaskContext.get().attemptNumber()

    other.start(**recipe)
    theirs = other.submit(one_task(partial(task, "theirs")))
    (ours,) = run_tasks(sessions.start(**recipe), 1, partial(task, "ours"))
    assert sorted([ours, tuple(theirs.result(60))]) == [(10000, 0), (10000, 1)]
    assert sessions.host.failed_allocations() == 0


def test_a_small_application_gets_its_share_beside_a_large_one(sessions, other, recipe, signals):
    def crowd(number):
        if not signals.is_set("done"):
            hold(3000, 0.3 + number % 5 / 10)
            signals.set(f"ran-{number}")

    other.start("local[6]", **recipe)
    large = other.submit(lambda spark: run_tasks(spark, 200, crowd) and None)
    spark = sessions.start("local[1]", **recipe)
    eventually(lambda: signals.count("ran-") > 6)
    run_tasks(spark, 3, lambda _: hold(6000, 0.1))
    signals.set("done")
    large.result(120)
    assert signals.count("ran-") < 150 and sessions.host.failed_allocations() == 0


def test_a_waiter_is_told_whose_memory_it_waits_for(sessions, other, recipe, signals):
    def holder(_):
        with gpu_lease(9000):
            array = allocate(5000)
            signals.set("inside")
            signals.wait("leave")
            return array.size

    def impatient(_):
        with pytest.raises(LeaseTimeoutError) as caught, gpu_lease(9000, timeout=3):
            pass
        return str(caught.value)

    other.start(name="nightly", **recipe)
    theirs = other.submit(one_task(holder))
    spark = sessions.start(**recipe)
    signals.wait("inside")
    job = in_background(run_tasks, spark, 1, impatient)
    who = f"(nightly, user {getpass.getuser()}) executor driver with 9600 MiB, 5600 in use"
    eventually(lambda: any(who in waiter.why for waiter in gpu_status(spark).waiters))
    assert gpu_status(spark).neighbour_mb == 9600 and who in job.result(60)[0]
    signals.set("leave")
    theirs.result(60)


def test_the_gauges_say_who_keeps_whom_waiting(sessions, other, recipe, signals, node_dir):
    def holder(_):
        array = allocate(9000)
        signals.set("inside")
        signals.wait("leave")
        return array.size

    def above(gauge, least):
        command = [sys.executable, "-m", "gpu_arbiter.cli", "status", "--node-dir", node_dir]
        env = os.environ | sessions.host.env() | {"PYTHONPATH": str(ROOT / "python")}
        text = subprocess.check_output([*command, "--prometheus"], env=env, text=True)
        samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
        ours = (s for s in samples if s.name == f"gpu_arbiter_application_{gauge}")
        return [s.labels["name"] for s in ours if s.value >= least]

    other.start(name="nightly", **recipe)
    theirs = other.submit(one_task(holder))
    spark = sessions.start("local[1]", **recipe)
    signals.wait("inside")
    job = in_background(run_tasks, spark, 1, partial(predict, 9000))
    ours, size = [spark.sparkContext.appName], 7000 << 20
    eventually(lambda: above("waiting_bytes", size) == above("in_line", 1) == ours)
    assert above("used_bytes", size) == ["nightly"] and above("idle_bytes", size) == []
    signals.set("leave")
    assert theirs.result(60) and job.result(60)
    eventually(lambda: above("idle_bytes", size) == ours and above("in_line", 1) == [])


def test_an_executor_with_a_budget_waits_in_the_same_line(sessions, other, recipe, node_dir):
    other.start("local[1]", **recipe)
    other.submit(one_task(partial(predict, 9000))).result(60)
    spark = sessions.start(budget="50%", **recipe)
    assert run_tasks(spark, 1, fill)[0].mb == 7486 - 512 - 600
    assert other.submit(one_task(lambda _: fill().mb)).result(60) == 7486 - 512 - 600
    assert "WARN DriverSide" not in sessions.log() and sessions.host.failed_allocations() == 0


def test_a_neighbour_that_is_stopped_as_it_waits_or_killed_as_it_holds_keeps_nobody_out(
    sessions, recipe, signals, node_dir, tmp_path
):
    def holder(name, _):
        with holding(9000):
            signals.set(f"{name}-inside")
            signals.wait(f"{name}-leave", 300)

    doomed = Neighbour(environment(sessions.host), tmp_path)
    try:
        doomed.start(**recipe)
        spark = sessions.start(**recipe)
        ours = in_background(run_tasks, spark, 1, partial(holder, "ours"))
        signals.wait("ours-inside")
        doomed.submit(one_task(partial(holder, "theirs")))
        eventually(lambda: any('"ticket"' in path.read_text() for path in node_dir.glob("*.json")))
        os.kill(doomed.jvm_pid, signal.SIGSTOP)
        signals.set("ours-leave")
        ours.result(60)
        run_tasks(spark, 1, lambda _: hold(9000, 0))

        os.kill(doomed.jvm_pid, signal.SIGCONT)
        signals.wait("theirs-inside")
        ours = in_background(run_tasks, spark, 1, lambda _: hold(9000, 0))
        eventually(lambda: gpu_status(spark).waiters)
        killed = time.time()
        os.kill(doomed.jvm_pid, signal.SIGKILL)
        assert ours.result(60)[0][0] > killed
    finally:
        doomed.close()
    assert len(live(node_dir)) == 1 and sessions.host.failed_allocations() == 0

"""Executors and applications on the same cards."""

import contextlib
import getpass
import os
import signal
import subprocess
import sys
from collections import Counter

import pytest

from hosts.cluster import all_at_once, fill, wait_for_gpus
from hosts.peers import budgets_mb, live, new_name, peer
from rapids.standin import standin_jar
from simgpu import exact_card
from support.sessions import ROOT, environment, gpu_status, run_tasks
from support.work import eventually

HOLDER = "app-20260314093000-0007 (nightly) executor 3"


def test_executors_spread_and_one_with_no_room_waits_for_it(sessions, start, node_dir):
    sessions.reset(cards=[exact_card(), exact_card()], cuda_order=[1, 0])
    host, spark = sessions.host, start("local-cluster[3,1,1024]", rapids=True, budget="100%")
    gpus = wait_for_gpus(sessions, spark, 2)
    assert {gpu.uuid for gpu in gpus} == {host.uuid(0), host.uuid(1)}
    eventually(lambda: "It waits for up to 1800 s" in sessions.log())
    context, user = spark.sparkContext, getpass.getuser()
    holder = f"{context.applicationId} ({context.appName}, user {user}) executor"
    assert any(f"{holder} {gpu.executor_id} with 14972 MiB" in sessions.log() for gpu in gpus)

    def holders():
        """The one that waits has a file too."""
        return {r.gpu: r.pid for r in live(node_dir) if r.budget_bytes}

    workers = {seen.uuid: seen for seen in all_at_once(spark, 2, fill)}
    jvms = holders()
    for card in (0, 1):
        worker = workers[host.uuid(card)]
        assert (worker.device, worker.visible, worker.mb) == (0, host.uuid(card), 6330)
        # So the driver has no context, and no one has a second.
        assert set(host.processes(card)) == {jvms[host.uuid(card)], worker.pid}

    os.kill(jvms[host.uuid(0)], signal.SIGKILL)
    eventually(lambda: set(holders().values()) - set(jvms.values()))
    assert budgets_mb(node_dir) == [14972, 14972]
    assert host.failed_allocations() == 0


@pytest.mark.timeout(400)
def test_four_applications_share_three_cards(host, node_dir, signals, tmp_path):
    cards = [exact_card()] * 3
    host.reset(cards)
    standin_jar()
    env = os.environ | environment(host)
    env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'python'}"

    def all_have(event):
        def happened():
            assert [application.poll() for application in applications] == [None] * 4
            return signals.count(event) == 4

        eventually(happened, 300)

    with contextlib.ExitStack() as stack:
        applications = []
        for number in "0123":
            arguments = [number, node_dir, signals._folder, "25%", "50%"]
            command = [sys.executable, "-m", "hosts.application", *arguments]
            process = subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True)
            applications.append(stack.enter_context(process))
            stack.callback(os.killpg, process.pid, signal.SIGKILL)

        for budget, budget_mb, lease_mb in (("25%", 3743, 716), ("50%", 7486, 2587)):
            all_have(f"{budget}-inside")
            uuids, sizes = zip(*(signals.wait(f"{budget}-inside-{n}") for n in range(4)))
            assert sorted(Counter(uuids).values()) == [1, 1, 2]
            assert (sizes, budgets_mb(node_dir)) == ((lease_mb,) * 4, [budget_mb] * 4)
            assert sum(map(host.used_mb, range(3))) == 4 * (budget_mb - 512)
            assert host.failed_allocations() == 0
            signals.set(f"{budget}-leave")
            all_have(f"{budget}-stopped")
            eventually(lambda: not live(node_dir))
            if budget == "25%":
                host.reset(cards)
                signals.set(f"{budget}-next")


def test_an_executor_gives_up_after_the_stall_timeout(sessions, start, node_dir):
    with peer(node_dir, sessions.host.uuid(), 14972):
        start("local-cluster[1,1,1024]", stallTimeout="1s", budget="50%")
        eventually(lambda: "cannot start: There is no room for executor 0" in sessions.log())
    assert f"Held by {HOLDER} with 14972 MiB." in sessions.log()
    first_warning = sessions.log().split("WARN DriverSide: ")[1]
    assert "Make them smaller, here or in the holders" in first_warning


def test_local_mode_fails_at_once_and_names_the_holders(sessions, start, node_dir):
    with peer(node_dir, sessions.host.uuid(), 10000), pytest.raises(Exception) as caught:
        start(budget="50%")
    assert "budget is 7486 MiB for each executor, but only 4972 of 14972 MiB" in str(caught.value)
    assert "Remove" not in str(caught.value)
    assert f"Held by {HOLDER} with 10000 MiB." in str(caught.value)
    spark = start(budget="50%")
    assert gpu_status(spark).budget_mb == 7486
    # Otherwise the refused executor's heartbeats would end this JVM in ten minutes.
    assert int(spark.sparkContext.getConf().get("spark.executor.heartbeat.maxFailures")) > 10**9


@pytest.mark.parametrize("pids", ["shown", "hidden", "host"])
def test_a_peer_counts_once_whether_or_not_it_has_allocated(sessions, start, node_dir, pids):
    sessions.reset(cards=[exact_card()], pids=pids)
    host = sessions.host
    with contextlib.ExitStack() as stack:
        allocated = stack.enter_context(host.stranger(3000))
        stack.enter_context(peer(node_dir, host.uuid(), 4000, pid=allocated, stranger_mb=1000))
        stack.enter_context(peer(node_dir, host.uuid(), 2000))
        with host.stranger(1000):
            spark = start(rapids=True)
            assert gpu_status(spark).budget_mb == 14972 - 4000 - 2000 - 1000
            assert run_tasks(spark, 1, fill)[0].mb == (7972 - 512 - 600) // 2 - 600
            assert budgets_mb(node_dir) == [2000, 4000, 7972 - 512]
    assert host.failed_allocations() == 0


def test_what_strangers_and_budgets_leave_can_be_leased(sessions, start, node_dir):
    with peer(node_dir, sessions.host.uuid(), 4000), sessions.host.stranger(1000):
        spark = start()
        assert run_tasks(spark, 1, fill)[0].mb == 9972 - 512 - 600
    eventually(lambda: gpu_status(spark).budget_mb == 14972)
    assert run_tasks(spark, 1, fill)[0].mb == 14972 - 512 - 600
    assert [own.application for own in live(node_dir)] == [spark.sparkContext.applicationId]
    sessions.stop()
    eventually(lambda: not live(node_dir))


def test_a_stranger_beside_a_peer_shrinks_pythons_part(sessions, start, node_dir):
    with peer(node_dir, sessions.host.uuid(), 7486):
        spark = start(budget="50%")
        spark.range(1).count()
        with sessions.host.stranger(2000):
            eventually(lambda: gpu_status(spark).stranger_mb == 2000)
        eventually(lambda: gpu_status(spark).stranger_mb == 0)


def test_a_bad_file_is_warned_of_on_the_driver(sessions, start, node_dir):
    new_name(node_dir).write_text('{"version": 2}')
    assert gpu_status(start()).budget_mb == 14972
    sessions.wait_for_log("it has version 2, and this release reads version 1")


def test_without_its_folder_an_executor_carries_on_alone(sessions, start, node_dir):
    node_dir.touch()
    assert run_tasks(start(), 1, fill)[0].mb == 14972 - 512 - 600
    sessions.wait_for_log("carries on alone")
    assert sessions.log().count("WARN DriverSide: Executor driver carries on alone") == 1


def test_a_start_that_fails_in_rapids_keeps_no_room(sessions, start, node_dir):
    with pytest.raises(Exception, match="more than the maximum"):
        start(rapids=True, conf={"spark.rapids.memory.gpu.maxAllocFraction": "0.5"})
    assert "is likely to exit. RAPIDS would refuse to start" in sessions.log()
    sessions.reset(cards=[exact_card()])
    assert gpu_status(start()).budget_mb == 14972


@pytest.mark.parametrize("mode", ["observe", "off"])
def test_other_modes_neither_reserve_nor_steer_nor_wait(sessions, start, node_dir, mode):
    sessions.reset(cards=[exact_card(), exact_card()])
    with peer(node_dir, sessions.host.uuid(0), 14972) as path:
        (seen,) = run_tasks(start(mode=mode, budget="100g"), 1, lambda _: fill(mb=1000))
        assert (seen.uuid, seen.visible) == (sessions.host.uuid(0), None)
        assert list(node_dir.iterdir()) == [path]

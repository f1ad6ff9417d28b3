"""`make test-rest`: neighbours that are another user's or in a container, and a line at start."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gpu_arbiter.cli.reservations import DEFAULT_NODE_DIR
from hosts.neighbour import Neighbour
from hosts.peers import live, peer
from simgpu import Card, Host
from support.sessions import ROOT, environment, run_tasks
from support.work import Signals, allocate, eventually

APART = {
    # It may read the checkout and Python wherever they are, but it writes only as that user.
    "user": "setpriv --reuid=65534 --regid=65534 --clear-groups "
    "--inh-caps=+dac_read_search --ambient-caps=+dac_read_search",
    "container": "unshare --pid --fork --mount-proc",
}


def keep_model(spark):
    run_tasks(spark, 1, lambda _: setattr(sys, "model", allocate(9000)))


@pytest.mark.parametrize("apart", APART)
def test_a_neighbour_gives_way_and_keeps_nobody_out_when_stopped_or_killed(apart, tmp_path):
    under = APART[apart].split()
    if subprocess.run([*under, "true"]).returncode:
        pytest.skip(f"This user may not run {under[0]}")

    def holder(name):
        def task(_):
            array = allocate(9000)
            signals.set(f"{name}-inside")
            signals.wait(f"{name}-leave", 300)
            return array.size >> 20

        return lambda spark: run_tasks(spark, 1, task)

    def someone_waits():
        return any('"ticket"' in path.read_text() for path in folder.glob("node/*.json"))

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder, signals = Path(name), Signals(name)
        host = Host(folder, [Card()], pids="hidden" if apart == "container" else "shown")
        for path in (folder, host.path):
            path.chmod(0o777)
        theirs = Neighbour(environment(host) | {"HOME": name}, folder, under)
        ours = Neighbour(environment(host), tmp_path)
        for application in (ours, theirs):
            stack.callback(application.close)
            application.start("local[1]", autoLease="true", nodeDir=folder / "node")

        theirs.submit(keep_model).result(60)
        (file,) = folder.glob("node/*.json")
        namespace = json.loads(file.read_text())["pidNamespace"]
        assert (file.stat().st_uid, namespace) != (os.getuid(), os.readlink("/proc/self/ns/pid"))
        first = ours.submit(holder("first"))
        signals.wait("first-inside")

        theirs.submit(holder("theirs"))
        eventually(someone_waits)
        theirs.signal(signal.SIGSTOP)
        for name in ("first", "second"):
            signals.set(f"{name}-leave")
        assert first.result(60) == ours.submit(holder("second")).result(60) == [9000]

        theirs.signal(signal.SIGCONT)
        signals.wait("theirs-inside")
        third = ours.submit(holder("third"))
        eventually(someone_waits)
        assert not signals.is_set("third-inside")
        theirs.signal(signal.SIGKILL)
        signals.set("third-leave")
        assert third.result(60) == [9000] and host.failed_allocations() == 0


@pytest.mark.skipif(os.getuid() != 0, reason="Only root can make the folder for a group")
def test_the_guides_folder_admits_its_group_alone():
    (recipe,) = re.findall(r"(?m)^install -d .*", (ROOT / "docs/rolling-out.md").read_text())

    def may(action, groups):
        user = ["setpriv", "--reuid=65534", "--regid=65534", groups]
        return subprocess.run([*user, "sh", "-c", action], cwd=folder).returncode == 0

    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        folder = Path(name)
        host = Host(folder, [Card()])
        folder.chmod(0o1777)
        host.path.chmod(0o777)
        assert may("mkdir node", "--clear-groups")  # The recipe takes it over.
        ours = recipe.replace(DEFAULT_NODE_DIR, "node").replace("-g spark", "-g 4242")
        subprocess.run(ours.split(), cwd=folder, check=True)
        for action in ("touch node/a", "flock -n node true", "rmdir node", "mv node other"):
            assert not may(action, "--clear-groups")

        member = APART["user"].replace("--clear-groups", "--groups=4242").split()
        application = Neighbour(environment(host) | {"HOME": name}, folder, member)
        stack.callback(application.close)
        application.start("local[1]", autoLease="true", nodeDir=folder / "node")
        application.submit(keep_model).result(60)
        assert [r.budget_bytes >> 20 >= 9000 for r in live(folder / "node")] == [True]
        assert (folder / "node").stat().st_mode & 0o7777 == 0o3770


def test_executors_that_wait_for_room_start_in_order_of_arrival(sessions, tmp_path):
    node_dir, budget_mb = tmp_path / "node", 14972 // 4

    def line():
        files = [(json.loads(path.read_text()), path) for path in node_dir.glob("*.json")]
        return sorted((f["ticket"], path, f["executor"]) for f, path in files if "ticket" in f)

    def started():
        return re.findall(r"GPU memory on executor (\d)", sessions.log())

    with contextlib.ExitStack() as stack:
        holders = [stack.enter_context(contextlib.ExitStack()) for _ in range(4)]
        for holder in holders:
            holder.enter_context(peer(node_dir, sessions.host.uuid(), budget_mb))
        sessions.start("local-cluster[4,1,1024]", budget=f"{budget_mb}m", nodeDir=str(node_dir))
        eventually(lambda: len(line()) == 4, 120)
        arrivals = [executor for _, _, executor in line()]
        for count, holder in enumerate(holders, 1):
            holder.close()
            eventually(lambda count=count: len(started()) >= count)
            assert started() == arrivals[:count]

"""`make soak`: three applications with no budgets on one card, stopped and killed at random."""

import collections
import contextlib
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import pytest

from hosts.neighbour import Neighbour
from simgpu import Card
from slow.soak_checks import HANG_S, MINUTES, TASKS
from support.sessions import environment
from support.work import eventually

NAMES = ["per_batch", "nested", "kept_model", "native_model", "child_process", "unedited"]


class Application:
    """It runs one job after another, and is replaced when it has been killed."""

    def __init__(self, host, folder, node_dir):
        self.neighbour = Neighbour(environment(host), Path(tempfile.mkdtemp(dir=folder)))
        self.neighbour.start("local[3]", autoLease="true", headroom="64m", nodeDir=node_dir)
        self.job = self.stopped_until = None

    def submit(self):
        def run(spark, name=random.choice(NAMES)):  # noqa: B008
            from slow.soak_checks import JOBS

            return JOBS[name](spark)

        self.job, self.began = self.neighbour.submit(run), time.monotonic()

    def signal(self, number):
        os.kill(self.neighbour.jvm_pid, number)


@pytest.mark.timeout(MINUTES * 60 + 4 * HANG_S)
def test_three_applications(host, tmp_path):
    # Too little headroom to hide a wrong grant.
    host.reset([Card(total_mb=14064, reserved_mb=0)])
    node_dir, tally = tmp_path / "node", collections.Counter()
    with contextlib.ExitStack() as stack:
        running = [Application(host, tmp_path, node_dir) for _ in range(3)]
        stack.callback(lambda: [each.neighbour.close() for each in running])
        end, next_fault = time.monotonic() + MINUTES * 60, time.monotonic() + 10
        while (now := time.monotonic()) < end or any(each.job for each in running):
            for each in running:
                if each.stopped_until and each.stopped_until < now:
                    each.signal(signal.SIGCONT)
                    each.stopped_until = None
                if each.job and each.job.done():
                    assert each.job.result() == list(range(TASKS))
                    tally["finished"], each.job = tally["finished"] + 1, None
                assert not each.job or now - each.began < HANG_S
                if not each.job and now < end:
                    each.submit()
            if next_fault < now < end:
                fault = random.choices(["stopped", "killed"], [3, 1])[0]
                victim = running[index := random.randrange(3)]
                if fault == "stopped":
                    victim.signal(signal.SIGSTOP)
                    victim.stopped_until = now + random.uniform(1, 10)
                else:
                    victim.signal(signal.SIGKILL)
                    victim.neighbour.close()
                    running[index] = Application(host, tmp_path, node_dir)
                tally[fault] += 1
                next_fault = time.monotonic() + random.uniform(5, 20)
            assert host.failed_allocations() == 0
            time.sleep(0.1)
        for each in running:
            each.signal(signal.SIGCONT)

        def files():
            return [json.loads(path.read_text()) for path in node_dir.glob("*.json")]

        eventually(lambda: not any("wantBytes" in file for file in files()))
    print(f"\n{dict(tally)}")
    assert tally["finished"] > MINUTES and tally["stopped"]

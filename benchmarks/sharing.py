"""Applications with no budgets on one card, beside the same on fixed halves."""

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from gpu_arbiter import gpu_lease
from hosts.neighbour import Neighbour
from hosts.peers import peer
from rows import Row
from simgpu import Card, Host
from support.sessions import environment, run_tasks
from support.work import allocate

HALVES = {"budget": "50%"}
REPEATS = 3


def inference(tasks, model_mb):
    """Unedited. A model takes 3 s to load, and a task 0.5 s. Gives the job's seconds."""

    def task(_):
        if not hasattr(sys, "model"):
            sys.model = allocate(model_mb)
            time.sleep(3)
        batch = allocate(300)
        time.sleep(0.5)
        return batch.size

    def job(spark):
        started = time.perf_counter()
        run_tasks(spark, tasks, task)
        return time.perf_counter() - started

    return job


def crowded(first, second, settings):
    for application in (first, second):
        application.start("local[8]", autoLease="true", **settings)
    jobs = [application.submit(inference(160, 2000)) for application in (first, second)]
    return max(job.result(900) for job in jobs)


def beside_notebook(batch, notebook, settings):
    """The notebook keeps a model of 1000, and runs one task every 10 s."""
    notebook.start("local[1]", autoLease="true", **settings)
    notebook.submit(inference(1, 1000)).result(120)
    batch.start("local[8]", autoLease="true", **settings)
    job = batch.submit(inference(240, 2000))
    while True:
        with contextlib.suppress(TimeoutError):
            return job.result(10)
        notebook.submit(inference(1, 1000)).result(120)


def alone(first, second, settings):
    second.stop()
    first.start("local[8]", autoLease="true", **settings)
    return first.submit(inference(160, 2000)).result(900)


def first_leases(application, host, node_dir, executors):
    """Each lease is larger than the last, so that it has to be booked. Gives their microseconds."""

    def task(number):
        started = time.perf_counter()
        with gpu_lease(1000 + 10 * number):
            return (time.perf_counter() - started) * 1e6

    with contextlib.ExitStack() as stack:
        application.start("local[1]", nodeDir=node_dir)
        for _ in range(executors - 1):
            stack.enter_context(peer(node_dir, host.uuid(), 10))
        return application.submit(lambda spark: run_tasks(spark, 600, task)[400:]).result(900)


def measure():
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        host = Host(Path(folder), [Card(allocate_ms=2, free_ms=2, context_ms=300)])
        node_dir = Path(folder, "node")
        pair = [Neighbour(environment(host), Path(tempfile.mkdtemp(dir=folder))) for _ in "ab"]
        for application in pair:
            stack.callback(application.close)

        def row(work, scene, beside, theirs, **target):
            samples = [], []
            for _ in range(REPEATS):
                for settings, found in zip(({}, theirs), samples):
                    for application in pair:
                        application.stop()
                    found.append(scene(*pair, settings | {"nodeDir": node_dir}))
            return Row(work, "s", samples[0], beside, samples[1], **target)

        few, many = (first_leases(pair[0], host, node_dir, n) for n in (4, 40))
        whole = {"budget": "100%"}
        return [
            row("Two equal, crowded applications", crowded, "halves", HALVES, at_most=1.15),
            row("A batch job beside a notebook", beside_notebook, "halves", HALVES, at_least=1.5),
            row("An executor that is alone", alone, "`budget=100%`", whole, at_most=1.02),
            Row("A first lease, with 40 executors on the host", "µs", many, "4", few, at_most=10),
        ]

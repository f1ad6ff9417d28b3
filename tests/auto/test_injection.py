"""At each line of our code in turn, the job is interrupted: see injection.py.

GPU_ARBITER_POINTS is how many points each test takes for each action, or `all`.
"""

import gc
import itertools
import os
import random
from traceback import format_exc

import pytest

from auto import injection
from auto.jobs import attempt
from integrations.tensors import needs_torch
from support.sessions import run_tasks

POINTS = os.environ.get("GPU_ARBITER_POINTS", "10")
DAEMONS = {"cupy": "support.warm_daemon", "rmm": "support.rmm_daemon", "torch": "auto.torch_daemon"}

JOBS = [
    ("unedited", "cupy", True),
    ("unedited", "rmm", True),
    ("pooled", "rmm", True),
    ("refused", "cupy", True),
    ("sized", "rmm", True),
    ("sized", "cupy", False),
    ("growing", "cupy", False),
    pytest.param("unedited", "torch", True, marks=needs_torch),
    pytest.param("sized", "torch", False, marks=needs_torch),
]


def sample(points, seed, share=1.0):
    if POINTS == "all":
        return points
    return random.Random(seed).sample(points, min(len(points), int(int(POINTS) * share)))


def each_line(points):
    """The first point on each line."""
    return {point[:2]: point for point in reversed(points)}


def run_steps(spark, steps, library, hooked, fresh):
    """Each step is a task, and the next task checks its worker. Returns the steps' results."""

    def task(number):
        function, *arguments = steps[number // 2]
        result = failure = None
        if not gc.get_freeze_count():
            gc.freeze()  # Spark collects after each task, which would take most of the time.
        try:
            with injection.watchdog():
                if number % 2 == 0:
                    result = function(*arguments)
                else:
                    injection.check_clean(library, hooked)
        except Exception:
            failure = f"{'After' if number % 2 else 'In'} {arguments[2:]}: {format_exc(-3)}"
        if failure or fresh and number % 2:
            injection.retire()
        return result, failure, os.getpid(), attempt()

    results, failures, pids, attempts = zip(*run_tasks(spark, 2 * len(steps), task))
    failures = list(filter(None, failures))
    assert not failures, "\n".join([f"{len(failures)} of {len(steps)} failed", *failures[:20]])
    assert pids[::2] == pids[1::2] and set(attempts) == {0}
    # A long run can use a pid twice, so only neighbours are compared.
    assert len(list(itertools.groupby(pids))) == (len(steps) if fresh else 1)
    return results[::2]


@pytest.mark.timeout(3600 if POINTS == "all" else 180)
@pytest.mark.parametrize("name, library, hooked", JOBS)
def test_the_job_sees_its_own_error_and_the_next_task_a_clean_worker(
    start, sessions, name, library, hooked
):
    """A worker's first job runs lines that no later one does, so those get a new worker each."""
    conf = {"spark.python.daemon.module": DAEMONS[library]}
    spark, job = start(1, conf=conf, autoLease=str(hooked)), getattr(injection, name)
    look = (injection.points, job, library)
    (first,) = run_steps(spark, [look], library, hooked, fresh=True)
    *_, later = run_steps(spark, [look] * 3, library, hooked, fresh=False)
    lines = each_line(later)
    first_only = [point for line, point in each_line(first).items() if line not in lines]
    imports = [point for point in first_only if first[point]]
    first_only = [point for point in first_only if not first[point]]

    warm = {action: list(lines.values()) for action in injection.ACTIONS} | {"raise": list(later)}
    if name == "pooled":  # A signal handler that uses a pool under its mutex hangs: a stated limit.
        del warm["re-enter"]
    # An import is mostly `def` lines, and half a module is of no use to a finalizer or a child.
    cold = {
        "raise and go on": first_only + imports[::10],
        "finalize": first_only,
        "fork": first_only,
    }

    reached = []
    for fresh, plan, share in [(False, warm, 1), (True, cold, 0.2)]:
        steps = [
            (injection.trial, job, library, action, point)
            for action, points in plan.items()
            for point in sample(points, f"{name} {library} {action}", share)
        ]
        run_tasks(spark, 1, lambda _: injection.retire())
        warm_up = [] if fresh else [look] * 3
        reached += run_steps(spark, warm_up + steps, library, hooked, fresh)[len(warm_up) :]
    print(f"{name} {library}: {sum(reached)} of {len(reached)} trials reached their line")
    assert sum(reached) > len(reached) * 0.75
    assert "Automatic leases are off" not in sessions.log()

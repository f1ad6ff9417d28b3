"""At each line of our code in turn, the job is interrupted: see injection.py.

GPU_ARBITER_POINTS is how many points each test takes for each action, or `all`.
"""

import os
import random

import pytest

from auto import injection
from auto.jobs import attempt
from integrations.tensors import needs_torch
from support.sessions import run_tasks

POINTS = os.environ.get("GPU_ARBITER_POINTS", "12")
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


def run_steps(spark, steps, library, hooked, fresh):
    """Each step is a task, and the next task checks its worker. Returns the steps' results."""

    def task(number):
        function, *arguments = steps[number // 2]
        try:
            with injection.watchdog():
                if number % 2 == 0:
                    return function(*arguments), os.getpid(), attempt()
                injection.check_clean(library, hooked)
        except BaseException as error:
            raise AssertionError(f"in or after {arguments[1:]}: {error!r}") from error
        if fresh:
            injection.retire()
        return None, os.getpid(), attempt()

    results, pids, attempts = zip(*run_tasks(spark, 2 * len(steps), task))
    assert pids[::2] == pids[1::2] and set(attempts) == {0}
    assert len(set(pids)) == (len(steps) if fresh else 1)
    return results[::2]


@pytest.mark.timeout(3000 if POINTS == "all" else 180)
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
    lines = {point[:2] for point in later}
    first = list({point[:2]: point for point in first if point[:2] not in lines}.values())

    # A signal handler that allocates from a pool, under that pool's mutex, would hang: see the docs.
    actions = [action for action in injection.ACTIONS if (name, action) != ("pooled", "re-enter")]
    for fresh, points, share in [(False, later, 1), (True, first, 0.1)]:
        steps = [
            (injection.trial, job, library, action, point)
            for action in actions
            for point in sample(points, f"{name} {library} {action}", share)
        ]
        if fresh:
            run_tasks(spark, 1, lambda _: injection.retire())
        reached = run_steps(spark, steps, library, hooked, fresh)
        print(f"{name} {library}: {sum(reached)} of {len(steps)} reached, fresh={fresh}")
        assert sum(reached) > len(steps) / 2
    assert "Automatic leases are off" not in sessions.log()

"""What leases gain when there is no room. Tasks only hold memory and sleep."""

import multiprocessing
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from rows import Row
from schedules import CONTEXT_MB, charging_card, lower_bound_s
from simgpu import Host
from support.sessions import Sessions, run_tasks

PYTHON_MB, SLOTS, TASKS = 14000, 8, 400
SIZES = {
    "skewed": [9000] + [1200] * 19,
    "mixed": [1000, 1000, 1000, 2000, 2000, 4000, 8000],
    "equal": [2800],
}


def workload(shape, seed):
    rng = random.Random(seed)
    sizes = (SIZES[shape] * TASKS)[:TASKS]
    rng.shuffle(sizes)
    seconds = [0.5 + n / (TASKS - 1) for n in range(TASKS)]
    rng.shuffle(seconds)
    return list(zip(sizes, seconds))


def run(shape, slots, leased, repeats, start):
    """In a process and JVM of its own. Returns each run's seconds and failed tasks."""

    def task(work):
        import contextlib

        import cupy

        mb, seconds = work
        if leased:
            from gpu_arbiter import gpu_lease
        try:
            with gpu_lease(mb) if leased else contextlib.nullcontext():
                array = cupy.empty(mb << 20, "uint8")
                time.sleep(seconds)
                del array
            return 0
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError):
            return 1
        finally:
            if not leased:  # Otherwise the pool would keep it, to the alternative's cost.
                cupy.get_default_memory_pool().free_all_blocks()

    def timed(spark, tasks):
        started = time.perf_counter()
        failures = sum(run_tasks(spark, len(tasks), lambda n: task(tasks[n])))
        return time.perf_counter() - started, failures

    with tempfile.TemporaryDirectory() as folder:
        host = Host(Path(folder), cards=[charging_card(PYTHON_MB)])
        sessions = Sessions(host, Path(folder), java_options="")
        spark = sessions.start(f"local[{slots}]", plugin=leased, headroom="0")
        timed(spark, [(mb, 0.2) for mb, _ in workload(shape, 0)[: 3 * slots]])
        start.wait(600)
        runs = [timed(spark, workload(shape, seed)) for seed in range(1, repeats + 1)]
        sessions.stop()
    return runs


def run_at_once(plans, run=run):
    """The sessions mostly sleep, so a few can share the cores. Each has a card of its own."""
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, ProcessPoolExecutor(len(plans), spawn) as pool:
        start = manager.Barrier(len(plans))
        jobs = {key: pool.submit(run, key[0], *plan, start) for key, plan in plans.items()}
        return {key: list(zip(*job.result())) for key, job in jobs.items()}


def measure():
    safe = {shape: PYTHON_MB // (max(sizes) + CONTEXT_MB) for shape, sizes in SIZES.items()}
    results = run_at_once({("skewed", "none"): (SLOTS, False, 1)})
    for shapes in (["skewed", "mixed"], ["equal"]):
        plans = {(shape, "ours"): (SLOTS, True, 3) for shape in shapes}
        # One worker runs the tasks one after another, so there is nothing to repeat.
        plans |= {(s, "fixed"): (safe[s], False, 1 if safe[s] == 1 else 3) for s in shapes}
        results |= run_at_once(plans)

    def row(shape, work, **target):
        beside = f"{safe[shape]} fixed worker" + "s" * (safe[shape] > 1)
        bound_s = min(lower_bound_s(workload(shape, n), PYTHON_MB, SLOTS) for n in (1, 2, 3))
        ours, fixed = results[shape, "ours"][0], results[shape, "fixed"][0]
        return Row(work, "s", ours, beside, fixed, lower_bound=bound_s, **target)

    ours_failed = [count for shape in SIZES for count in results[shape, "ours"][1]]
    return [
        row("skewed", "400 tasks: 5% ask 9000, the rest 1200", at_least=4),
        row("mixed", "400 tasks: sizes from 1000 to 8000", at_least=3),
        row("equal", "400 tasks: all ask 2800", at_most=1.05),
        Row("Skewed tasks out of memory: 8 slots, no arbiter", "", results["skewed", "none"][1]),
        Row("Tasks out of memory under leases, in all runs", "", [sum(ours_failed)], at_most=0),
    ]

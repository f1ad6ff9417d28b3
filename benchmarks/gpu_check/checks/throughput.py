"""With real kernels, do leases beat the most fixed workers that can never run out?

The job is the skewed one of `make bench`, scaled to the card. It runs twice each way: as matrix
products alone, and with tasks that spend half of their time on the host, as reading input does.
Only the second is judged. A card runs one process's kernels at a time, so where one task's products
fill it, more tasks at once can gain nothing.
"""

import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from gpu_check import steps

SLOTS = 8
LARGE, SMALL = 9000 / 14000, 1200 / 14000
MATRICES_MB = 256
# Less than this could be noise.
LEAST_GAIN = 1.1


class Work(NamedTuple):
    side: int
    products: int
    host_s: float


def check(bench):
    count, task_s, side = (20, 0.1, 64) if bench.rehearsal else (40, 0.3, 4096)
    python_mb = bench.server.books()["python_mb"]
    sizes_mb = [int(python_mb * (SMALL if n % 20 else LARGE)) for n in range(count)]
    random.Random(1).shuffle(sizes_mb)
    fixed = max(1, python_mb // (max(sizes_mb) + bench.context_mb))
    bench.note(tasks=count, large_mb=max(sizes_mb), small_mb=min(sizes_mb), fixed_workers=fixed)

    # The fixed workers go first, while theirs are the only contexts on the card.
    worker = _warm_up(bench, fixed, side)
    products = max(2, round(task_s / worker(seconds_per_product, side)))
    bench.end_task(worker)
    shapes = {"gpu": Work(side, products, 0), "half_host": Work(side, products // 2, task_s / 2)}
    fixed_s = {}
    for shape, work in shapes.items():
        fixed_s[shape] = _run(bench, fixed, run_unleased, sizes_mb, work)
        bench.note(**{f"{shape}_fixed_s": round(fixed_s[shape], 2)})

    bench.end_task(_warm_up(bench, SLOTS, side))
    gains = {}
    for shape, work in shapes.items():
        leased_s = _run(bench, SLOTS, run_leased, sizes_mb, work)
        gains[shape] = round(fixed_s[shape] / leased_s, 2)
        bench.note(**{f"{shape}_leased_s": round(leased_s, 2), f"{shape}_gain": gains[shape]})
    bench.expect(
        gains["half_host"] >= LEAST_GAIN, "leases gain nothing where the card is half idle"
    )


def _warm_up(bench, count, side):
    """Has so many workers load their kernels. Returns one of them, whose task is still open."""
    with ThreadPoolExecutor(count) as threads:
        workers = list(threads.map(lambda _: bench.task("cupy"), range(count)))
        list(threads.map(lambda w: w(run_leased, 2 * MATRICES_MB, Work(side, 1, 0)), workers))
    for worker in workers[1:]:
        bench.end_task(worker)
    return workers[0]


def _run(bench, slots, function, sizes_mb, work):
    """Runs the job, and returns its seconds."""

    def task(mb):
        worker = bench.task("cupy")
        succeeded = worker(function, mb, work)
        bench.end_task(worker)
        return succeeded

    started = time.monotonic()
    with ThreadPoolExecutor(slots) as threads:
        failures = list(threads.map(task, sizes_mb)).count(False)
    bench.expect(not failures, f"{failures} tasks failed on {slots} workers")
    return time.monotonic() - started


def seconds_per_product(side):
    steps.enter(2 * MATRICES_MB)
    started = time.monotonic()
    steps.library.multiply(side, 20)
    seconds = (time.monotonic() - started) / 20
    steps.leave()
    return seconds


def run_leased(mb, work):
    if refusal := steps.try_to_enter(mb, "task", 60):
        print(refusal)
        return False
    try:
        return _hold_and_multiply(mb, work)
    finally:
        steps.leave()


def run_unleased(mb, work):
    """The cache stays between tasks, which is the best case for fixed workers."""
    return _hold_and_multiply(mb, work)


def _hold_and_multiply(mb, work):
    try:
        if not steps.keep(mb - MATRICES_MB):
            return False
        time.sleep(work.host_s)
        return steps.library.multiply(work.side, work.products)
    except MemoryError:
        return False
    finally:
        steps.drop()

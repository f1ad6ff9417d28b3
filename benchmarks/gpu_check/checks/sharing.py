"""Do two executors with no budgets take turns on the card? Each has its own lease server."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

from gpu_arbiter import _cuda
from gpu_arbiter._worker import following
from gpu_check import steps
from gpu_check.checks import growing

MOST_HANDOVER_S = 3
WORKERS, TASKS = 3, 20


def check_handover(bench):
    other = bench.next_executor()
    model_mb = bench.server.books()["python_mb"] * 6 // 10
    notebook, batch = growing.start_hooked(bench), growing.start_hooked(other)
    bench.expect(notebook(steps.keep, model_mb), "the notebook could not load its model")
    bench.end_task(notebook)
    bench.settled_books()
    began = time.monotonic()
    bench.expect(batch(steps.keep, model_mb), "the batch job ran out of memory")
    waited_s = time.monotonic() - began
    bench.note(model_mb=model_mb, handed_over_ms=round(waited_s * 1000))
    bench.expect(waited_s <= MOST_HANDOVER_S, f"the batch job waited over {MOST_HANDOVER_S} s")
    bench.expect(batch(steps.use, "compute", 64), "kernels gave a wrong result")


def check_race(bench):
    """Any two leases fit, and no three do."""
    executors = [bench, bench.next_executor()]
    lease_mb = bench.server.books()["python_mb"] * 35 // 100

    def run_tasks(executor):
        attempts = []
        for _ in range(TASKS):
            worker = executor.task()
            attempts.append(worker(steps.fill_lease, lease_mb, 60))
            executor.end_task(worker)
        return attempts

    with ThreadPoolExecutor(2 * WORKERS) as threads:
        attempts = [a for some in threads.map(run_tasks, executors * WORKERS) for a in some]
    longest_ms = max(attempt.wait_ms for attempt in attempts)
    bench.note(leases=len(attempts), lease_mb=lease_mb, longest_wait_ms=longest_ms)
    for attempt in attempts:
        bench.expect_filled(attempt, "a task")


def check_which_card(bench):
    worker = bench.task("cupy")
    found, started, child_works = worker(look_for_cards)
    bench.note(cards=len(found))
    bench.expect(bench.cuda_uuid in "".join(found), "the card was not found")
    bench.expect(not started and child_works, "looking for cards started CUDA")
    bench.expect(not worker(following.cards_with_contexts), "a context was seen too early")
    worker(steps.keep, 16)
    bench.expect(worker(following.cards_with_contexts) == found[:1], "the context was not seen")
    bench.expect(worker(following.card_in_use, True) == found[0], "the allocation was not followed")


def look_for_cards():
    found, started = following.uuids(), _cuda.has_started()
    with multiprocessing.get_context("fork").Pool(1) as child:
        return found, started, not started and child.apply(steps.can_allocate, [2])

"""Under real kernels, does an automatic lease grow, and does PyTorch's error bring a re-run?"""

import traceback

from gpu_arbiter import current_lease, gpu_lease
from gpu_check import steps
from gpu_check.assumed import CONTEXT_MB, MIB, SLACK_MB

BLOCK_MB, STEPS, BLOCKS_A_STEP = 64, 5, 9
NEED_MB = BLOCK_MB * STEPS * BLOCKS_A_STEP


def check_cupy(bench):
    side = 64 if bench.rehearsal else 1024
    holder = bench.task("cupy")
    holder(steps.enter, "auto")
    bench.expect(holder(steps.use, "compute", side), "kernels gave a wrong result")
    before_mb, sizes_mb = bench.card.used_mb(), []
    for _ in range(STEPS):
        bench.expect(
            holder(steps.keep, BLOCK_MB, BLOCKS_A_STEP) == BLOCKS_A_STEP, "it did not grow"
        )
        bench.expect(holder(steps.use, "compute", side), "kernels gave a wrong result")
        sizes_mb.append(holder(lease_mb))

    # This fits only once the holder has given up what it was granted to spare.
    neighbour = bench.warm_task()
    attempt = neighbour(steps.fill_lease, bench.spare_mb() + (sizes_mb[-1] - NEED_MB) // 2)
    bench.expect_filled(attempt, "a neighbour that needs the spare part")
    grown_mb, final_mb = bench.card.used_mb() - before_mb, holder(lease_mb)
    bench.note(lease_sizes_mb=sizes_mb, recalled_to_mb=final_mb, handed_over_ms=attempt.wait_ms)
    bench.expect(grown_mb <= final_mb + CONTEXT_MB + SLACK_MB, "the card shows more than the lease")
    bench.expect(holder(steps.use, "compute", side), "kernels gave a wrong result after a recall")


def check_torch(bench):
    side = 64 if bench.rehearsal else 1024
    first = bench.task("torch")
    first_mb, error, taken_mb = first(run_task, side)
    bench.note(first_lease_mb=first_mb, card_taken_mb=taken_mb)
    bench.expect(error is not None, "it allocated more than its estimate")
    bench.expect(taken_mb <= first_mb + SLACK_MB, "the card shows more than the lease")
    bench.expect(bench.fail_task(first, error or ""), f"its error brings no re-run: {error}")

    second_mb, error, _ = bench.task("torch", attempt=1)(run_task, side)
    bench.note(second_lease_mb=second_mb)
    bench.expect(error is None, f"the re-run failed too: {error}")


def lease_mb():
    return current_lease().mb


def run_task(side):
    """Returns the lease's size, an error's text as Spark gets it, and the card's growth."""
    library, mb, taken_mb = steps.library, 0, 0
    try:
        with gpu_lease("auto", name="check") as lease:
            library.start()
            mb, (free_bytes, _) = lease.mb, library.module.cuda.mem_get_info()
            for _ in range(4 * STEPS * BLOCKS_A_STEP):
                steps.kept.append(library.allocate(BLOCK_MB // 4 * MIB))
                taken_mb = (free_bytes - library.module.cuda.mem_get_info()[0]) // MIB
            if not library.compute(side):
                raise ArithmeticError("kernels gave a wrong result")
        return mb, None, taken_mb
    except library.module.cuda.OutOfMemoryError:
        return mb, traceback.format_exc(), taken_mb

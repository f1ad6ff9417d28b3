"""Is the memory there when every slot's PyTorch worker is granted a lease with a size at once?

All are granted before any kernel has loaded, so no reading can warn the ledger. What the contexts
then take beyond `contextSize` has to fit in the headroom.
"""

from concurrent.futures import ThreadPoolExecutor

from gpu_check import steps

SLOTS = 16
# PyTorch rounds a large block up to this.
PAGE_MB = 2


def check(bench):
    python_mb, context_mb = bench.server.books()["python_mb"], bench.context_mb
    # The plugin warns of more slots than this, whose contexts would take half of Python's part.
    count = min(4 if bench.rehearsal else SLOTS, python_mb // (2 * context_mb))
    lease_mb = python_mb // count - context_mb
    bench.note(workers=count, context_size_mb=context_mb, lease_mb=lease_mb)

    with ThreadPoolExecutor(count) as threads:
        workers = list(threads.map(lambda _: bench.task("torch"), range(count)))

        def each(*call):
            return list(threads.map(lambda worker: worker(*call), workers))

        each(steps.enter, lease_mb)
        right = each(compute, *((64, 16) if bench.rehearsal else (2048, 224)))
        bench.expect(all(right), "a kernel gave a wrong result")
        held_mb = each(steps.use, "held_mb")
        bench.note(each_context_mb=round((bench.card.used_mb() - sum(held_mb)) / count))
        ran_out = each(fill, lease_mb).count(0)
    bench.note(ran_out=ran_out, card_mb=bench.card.used_mb())
    bench.expect(not ran_out, f"{ran_out} of {count} workers ran out inside their leases")


def compute(matrix_side, image_side):
    steps.library.start()
    right = steps.library.multiply(matrix_side) and steps.library.convolve(image_side)
    steps.library.empty_cache()
    return right


def fill(lease_mb):
    return steps.keep(lease_mb - steps.library.held_mb() - PAGE_MB)

"""Does an automatic lease reach the end of the card, wait there for a neighbour, and go on?

The ledger grants by NVML's figure once its margins are spent. Only a real card can show whether
CUDA agrees with that figure, and what handles and kernels then do with no headroom.
"""

import contextlib

from gpu_arbiter import LeaseTimeoutError
from gpu_check import driver, steps
from gpu_check.assumed import HEADROOM_MB, MIB

NEIGHBOUR_MB, SMALL_MB = 1024, 32
# What is given back before the first kernels run. It is still less than the headroom.
KERNELS_MB = 384

_native = []


def check(bench, library):
    neighbour = bench.warm_task()
    # It is promised a whole `contextSize` too, and what it left unused would stay free.
    promised_mb = NEIGHBOUR_MB + max(0, bench.context_mb - bench.card.used_mb())
    holder = bench.task(library)
    # Until a task of its code has finished, a lease would wait for the margins.
    holder(steps.enter, "auto"), holder(steps.keep, 1), holder(steps.leave)
    bench.end_task(holder)
    holder = bench.task()
    neighbour(steps.enter, NEIGHBOUR_MB, "neighbour"), neighbour(take_natively, promised_mb)

    holder(steps.enter, "auto", "check", 1)
    left_mb = holder(fill_card)
    bench.note(left_mb=left_mb, nvml_left_mb=bench.card.memory().free // MIB)
    bench.expect(left_mb < HEADROOM_MB // 2, f"it stopped with {left_mb} MiB of the card free")
    holder(steps.leave), holder(steps.enter, "auto")

    holder(give_back, KERNELS_MB)
    for name, outcome in holder(first_kernels, 64 if bench.rehearsal else 256).items():
        bench.note(**{name: outcome})
        bench.expect(outcome == "right", f"with the headroom spent, the {name} {outcome}")

    # The lease has room for this, but the card no longer does.
    holder(steps.keep, SMALL_MB), holder(give_back, 2 * SMALL_MB)
    holder(take_the_rest)
    holder.send(steps.keep, SMALL_MB)
    waited = bench.books_show(lambda books: books["waiters"], 5) and not holder.answers_within(0.7)
    neighbour(free_natively), neighbour(steps.leave)
    bench.expect(waited, "it did not wait when the card refused it")
    bench.expect(holder.receive(), "it did not go on once its neighbour had left")


def fill_card():
    """Keeps blocks until even a small one has to wait. Returns what CUDA then says is free."""
    driver.use_context()
    steps.keep(driver.free_bytes() // MIB - 4 * HEADROOM_MB)
    with contextlib.suppress(LeaseTimeoutError):
        steps.keep(SMALL_MB, 8 * HEADROOM_MB // SMALL_MB)
    return driver.free_bytes() // MIB


def give_back(mb):
    steps.drop(mb // SMALL_MB)
    steps.library.empty_cache()


def first_kernels(side):
    outcomes = {}
    for name in ("multiply", "convolve"):
        if step := getattr(steps.library, name, None):
            try:
                outcomes[name] = "right" if step(side) else "gave a wrong result"
            except Exception as error:
                outcomes[name] = f"failed: {error}"
    steps.library.empty_cache()
    return outcomes


def take_natively(mb):
    driver.use_context()
    _native.append(driver.allocate(mb * MIB))


def take_the_rest():
    with contextlib.suppress(MemoryError):
        while True:
            take_natively(SMALL_MB // 2)


def free_natively():
    driver.free(_native.pop())

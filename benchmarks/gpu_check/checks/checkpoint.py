"""Can the driver move a worker that waits inside an allocation to the host, and bring it back?

Nothing in the plugin rests on this. The calls are made from outside the worker.
"""

import time
from ctypes import c_uint

from gpu_check import driver, steps
from gpu_check.assumed import SLACK_MB
from gpu_check.checks import growing
from gpu_check.outcomes import Unavailable

HELD_MB = 4096
LOCK_TIMEOUT_MS = 10_000
LEAVES_WITHIN_S = 2


def check(bench):
    driver.first_device()  # A restore needs CUDA to have started in its caller.
    neighbour, worker = bench.warm_task(), growing.start_hooked(bench)
    if fault := worker(growing.find_fault):
        bench.expect(False, fault)
        return
    worker(steps.keep, HELD_MB)
    worker(growing.prepare, growing.transformer, bench.rehearsal)
    held_mb = worker(steps.use, "held_mb")
    waited = growing.run_until_it_waits(bench, worker, neighbour)
    bench.expect(waited, "the worker did not wait for room, so this shows nothing")

    before_mb = bench.card.used_mb()
    _call(bench, "Lock", worker.pid, LOCK_TIMEOUT_MS)
    _call(bench, "Checkpoint", worker.pid)
    left = bench.card.wait_for_use_below(before_mb - held_mb + SLACK_MB, LEAVES_WITHIN_S)
    bench.note(held_mb=held_mb, freed_mb=before_mb - bench.card.used_mb())
    bench.expect(left, "the worker's memory stays on the card")
    _call(bench, "Restore", worker.pid)
    _call(bench, "Unlock", worker.pid)

    neighbour(steps.leave)
    outcome, _ = worker.receive()
    bench.note(result=outcome)
    bench.expect(outcome == "right", f"once restored, the transformer {outcome}")


def _call(bench, name, pid, *fields):
    """Each call takes 64 bytes of options, which are zeros but for `fields`."""
    started = time.monotonic()
    try:
        driver.call(f"cuCheckpointProcess{name}", pid, (c_uint * 16)(*fields))
    except (AttributeError, NotImplementedError) as error:
        raise Unavailable(f"this driver cannot checkpoint: {error}") from None
    bench.note(**{f"{name.lower()}_ms": round((time.monotonic() - started) * 1000)})

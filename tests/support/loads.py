"""Ordinary tasks that simple admission rules serve badly. Tests and benchmarks share them."""

import contextlib
import time

from gpu_arbiter import gpu_lease
from support.work import MIB, allocate


def hand_over(step_s, nested=False):
    """Makes an array in a lease of 2000 MiB, and uses it in one that brings the total to 6000."""
    with contextlib.ExitStack() as first:
        first.enter_context(gpu_lease(2000, name="step"))
        arrays = [allocate(2000)]
        time.sleep(step_s)
        if not nested:
            first.close()
        with gpu_lease(4000 if nested else 6000, name="step"):
            arrays.append(allocate(4000))
            time.sleep(step_s)
            arrays.clear()


def per_batch(blocks, block_s, leased=True):
    """Each block fills 2000 MiB with ten arrays. Returns how many of them were not in the cache."""
    import cupy

    pool, allocations = cupy.get_default_memory_pool(), 0
    for _ in range(blocks):
        with gpu_lease(2000) if leased else contextlib.nullcontext():
            cached_bytes = pool.total_bytes()
            arrays = [allocate(200) for _ in range(10)]
            allocations += (pool.total_bytes() - cached_bytes) // (200 * MIB)
            time.sleep(block_s)
            del arrays
    return allocations

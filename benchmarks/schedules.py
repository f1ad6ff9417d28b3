"""What the benchmarks of admission share: their card, and the least time that a job can take."""

import collections
import itertools

from scipy import optimize

from simgpu import exact_card

CONTEXT_MB = 600


def charging_card(python_mb):
    """All of it is Python's part, and its calls take time. The times are estimates."""
    return exact_card(total_mb=python_mb, reserved_mb=0, allocate_ms=2, free_ms=2, context_ms=300)


def lower_bound_s(steps, python_mb, slots):
    """The time of `steps`, pairs of MiB and seconds, if they could be cut up and packed at will.

    Only a step that holds memory needs a context, and nothing else takes any time.
    """
    seconds = collections.Counter()
    for mb, step_s in steps:
        seconds[mb and mb + CONTEXT_MB] += step_s
    packings = [
        packing
        for count in range(1, slots + 1)
        for packing in itertools.combinations_with_replacement(seconds, count)
        if sum(packing) <= python_mb
    ]
    served = [[-packing.count(size) for packing in packings] for size in seconds]
    return optimize.linprog([1] * len(packings), served, [-s for s in seconds.values()]).fun

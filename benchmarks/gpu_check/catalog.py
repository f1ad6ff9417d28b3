"""Every check, most important first. docs/real-hardware.md has the questions that they answer."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from gpu_check.checks import (
    automatic,
    caps,
    checkpoint,
    contexts,
    costs,
    crowd,
    death,
    full,
    growing,
    pids,
    pool,
    recall,
    rounding,
    sharing,
    throughput,
    trim,
    unseen,
    workspaces,
)

CUPY, TORCH = ("cupy",), ("torch",)


class Check(NamedTuple):
    question: int
    name: str
    run: Callable
    needs: tuple = ()
    limit_s: int = 45
    needs_java: bool = True


def _cap_torch(name, allocator):
    return Check(6, f"cap-torch-{name}", partial(caps.check_torch, allocator=allocator), TORCH)


CHECKS = [
    # One check of each thing that the plugin promises.
    Check(1, "pool", pool.check, needs_java=False),
    Check(1, "trim", trim.check),
    Check(3, "pids", pids.check),
    Check(4, "death-alone", partial(death.check, forks=False)),
    _cap_torch("native", "native"),
    Check(12, "grow-torch", growing.check, TORCH, 90),
    Check(6, "cap-cupy", partial(caps.check, library="cupy"), CUPY),
    Check(12, "auto-cupy", automatic.check_cupy, CUPY),
    Check(13, "full-torch", partial(full.check, library="torch"), TORCH),
    Check(13, "full-cupy", partial(full.check, library="cupy"), CUPY),
    Check(15, "share-idle", sharing.check_handover, TORCH, 60),
    Check(15, "share-race", sharing.check_race, (), 90),
    Check(16, "which-card", sharing.check_which_card, CUPY),
    Check(1, "pool-pending", pool.check_pending, CUPY, needs_java=False),
    Check(8, "recall-kernel", recall.check_kernel, CUPY),
    Check(5, "unseen-cudamalloc", partial(unseen.check, library="cudaMalloc"), CUPY),
    # The figures behind the defaults, and the headline.
    Check(1, "pool-overshoot", pool.check_overshoot, CUPY, needs_java=False),
    Check(2, "context-torch", contexts.check_torch, TORCH),
    Check(2, "context-cupy", contexts.check_cupy, CUPY),
    Check(2, "crowd-torch", crowd.check, TORCH, 90),
    Check(11, "throughput", throughput.check, CUPY, 120),
    # Rarer cases, and the other libraries.
    Check(8, "recall-capture-cupy", partial(recall.check_capture, library="cupy"), CUPY),
    Check(8, "recall-capture-torch", partial(recall.check_capture, library="torch"), TORCH),
    Check(7, "workspace-torch", partial(workspaces.check, library="torch"), TORCH),
    Check(7, "workspace-cupy", partial(workspaces.check, library="cupy"), CUPY),
    Check(4, "death-forked", partial(death.check, forks=True)),
    Check(6, "cap-rmm", partial(caps.check, library="rmm"), ("rmm",)),
    _cap_torch("expandable", "expandable_segments"),
    _cap_torch("async", "cudaMallocAsync"),
    Check(6, "cap-jax", partial(caps.check, library="jax"), ("jax",)),
    Check(9, "costs", costs.check),
    Check(10, "rounding", rounding.check, CUPY),
    Check(5, "unseen-numba", partial(unseen.check, library="numba"), ("numba", "numba_cuda")),
    # Nothing rests on this one.
    Check(14, "checkpoint-torch", checkpoint.check, TORCH, 60),
]

BY_NAME = {check.name: check for check in CHECKS}


def select(words):
    """A word is a check's name, or else a question's number or the beginning of names."""
    if not words:
        return CHECKS
    starts = tuple(word for word in words if word not in BY_NAME)
    return [c for c in CHECKS if {c.name, str(c.question)} & {*words} or c.name.startswith(starts)]

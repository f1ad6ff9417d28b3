"""What a task's child processes do. A spawned child imports this module by name."""

import multiprocessing
import os

from auto.jobs import lease, use


def in_child(method, function, *arguments):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function, arguments)


def unedited(mb, seconds=0):
    use(mb, seconds)
    return lease()


def edited(mb):
    from gpu_arbiter import gpu_lease

    with gpu_lease(mb) as held:
        use(1 if mb == "all" else mb)
        return held.mb, dict(os.environ)

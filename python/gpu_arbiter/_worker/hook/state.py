"""Whether this process should take an automatic lease now, and what a fault in the hook does."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from gpu_arbiter._errors import ArbiterUnavailableError, GpuLeaseError, NoGpuError
from gpu_arbiter._foreign import ignoring, is_foreign
from gpu_arbiter._libraries import imported
from gpu_arbiter._worker import hook

# Holds the pid of a process whose children are to take leases of their own.
PARENT_VARIABLE = "GPU_ARBITER_PARENT"

# The pid of this process, while it runs a task whose ticket asks for automatic leases.
worker_pid: int | None = None
failed = False

# What goes before the name of that task's lease.
name_prefix = ""


def installed() -> bool:
    return hook.folder is not None


def in_task() -> bool:
    if failed or not installed():
        return False
    pid = os.getpid()
    return pid == worker_pid or os.environ.get(PARENT_VARIABLE, str(pid)) != str(pid)


def leasing() -> Any:
    """The ``Hook`` of lease.py. It is loaded with the first GPU library, or ``gpu_lease``."""
    module = imported(f"{__package__}.lease")
    return module and module.hook


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A fault turns the hook off. Where there can be no lease, the job goes on without one.

    A lease that is refused is no fault. Nor is the job's own exception, such as its alarm's.
    """
    try:
        yield
    except NoGpuError:  # The job has hidden the executor's GPU from itself.
        pass
    except ArbiterUnavailableError as error:
        _give_up(str(error))
    except Exception as error:
        if isinstance(error, GpuLeaseError) or is_foreign(error):
            raise
        fail(repr(error))


def fail(why: str) -> None:
    global failed
    failed = True
    _give_up(why)


def _give_up(why: str) -> None:
    with ignoring(Exception):
        leasing().discard()
    hook.tell_executor("failed", why)

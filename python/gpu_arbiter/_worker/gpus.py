"""Finds the GPU on which a lease is taken."""

from __future__ import annotations

import copy
import os
import warnings
from typing import Any

from gpu_arbiter import _boundary, _cuda
from gpu_arbiter._allocators import cap_for
from gpu_arbiter._errors import GpuLeaseError, NoGpuError
from gpu_arbiter._worker import task
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.connection import MAX_BYTES
from gpu_arbiter._worker.link import Link
from gpu_arbiter._worker.steering import ordinal_of


class Gpu:
    """A GPU outside a Spark task, or none at all. A lease caps the process and waits for no one."""

    link: Link | None = None

    def __init__(self, ordinal: int | None, uuid: str | None, total_bytes: int = 0) -> None:
        self.cap = cap_for(ordinal)
        self.ordinal = ordinal
        self.uuid = uuid
        self.total_bytes = total_bytes

    def described(self) -> Gpu:
        """What a lease says that it is on."""
        return self

    def uncapped(self) -> Gpu:
        """The same GPU, for a lease that is admitted and leaves the libraries as they are."""
        gpu = copy.copy(self)
        gpu.cap = cap_for(None)
        return gpu


class IgnoredGpu(Gpu):
    """Under ``mode=off``. It looks for the current GPU only if the lease is asked about it."""

    def described(self) -> Gpu:
        return _current() or self


class LeasedGpu(Gpu):
    """A task's GPU. Under ``mode=observe`` its cap only measures."""

    link: Link

    def __init__(self, ticket: task.Ticket, asked: bool) -> None:
        super().__init__(ordinal_of(ticket, asked), ticket.uuid)
        if ticket.mode == "observe":
            self.cap.observing = True
        self.link = Link(ticket.port, ticket.token, self.cap)
        self._last_name: str | None = None
        self._last_stage_id: int | None = None

    def prepare_for(self, name: str) -> None:
        if name != self._last_name:
            self._last_name = name
            self._empty_caches()

    def _empty_caches(self) -> None:
        """A lease counts the caches, but other code may need that room, and its peak is its own."""
        if not self.cap.leased_bytes and self.cap.held_bytes():
            self.cap.trim()

    def ask(self, size: Size, name: str, timeout: float | None, **facts: Any) -> int:
        """Waits for one more lease, and returns its bytes. The caller sets the cap."""
        if (stage_id := task.stage_id()) != self._last_stage_id:
            self._last_stage_id = stage_id
            self._empty_caches()
        has_context = self.ordinal is not None and _cuda.has_context(self.ordinal)
        used_unleased = has_context and not self.link.account.has_had_grant
        pinned = 0
        # Looking at a library may start CUDA, which must wait for the grant unless it has started.
        if used_unleased or isinstance(size, int) and self.cap.held_bytes():
            # No process holds as much as MAX_BYTES, so only a lease with a size collects.
            size_bytes = size if isinstance(size, int) else MAX_BYTES
            _, pinned = self.cap.make_way(size_bytes, collect=True)
        facts = {"pinned": pinned, "hasContext": has_context, **facts}
        while True:
            token = self.link.token
            try:
                return self.link.ask(size, name, timeout, token=token, **facts)
            except GpuLeaseError as error:
                if type(error) is not GpuLeaseError:
                    raise
            # Its task has ended. A child then belongs to its worker's next task, or else to none.
            ticket = task.ask_executor_for_ticket()
            if ticket is None or ticket.token in (token, None):
                return self.link.ask(size, name, timeout, token=token, outlives=True, **facts)
            self.link.token = ticket.token


# By the port on which the executor serves each.
_leased: dict[int, LeasedGpu] = {}
_warned = False


def find(asked: bool = True, ticket: task.Ticket | None = None) -> Gpu:
    """The running task's GPU, or outside a task the current one. Raises ``NoGpuError``."""
    ticket = ticket or task.current_ticket()
    if ticket is None:
        return _outside_task()
    if ticket.mode == "off":
        return IgnoredGpu(None, None)
    if ticket.no_gpu is not None:
        raise NoGpuError(ticket.no_gpu)
    gpu = _leased.get(ticket.port) or _leased.setdefault(ticket.port, LeasedGpu(ticket, asked))
    gpu.link.token = ticket.token
    return gpu


def library_mode() -> str:
    """``enforce``, ``observe`` or ``off``: what an integration is to do in the running task.

    On a host with no GPU there is nothing to protect, so the library does as it would without us.
    """
    ticket = task.current_ticket()
    if ticket is None or ticket.no_gpu is not None and _current() is None:
        return "off"
    return ticket.mode or "enforce"


@_boundary.entry(plain=_boundary.nothing)
def hand_back_grants() -> None:
    """Does now what a recall would, for code that knows that the task needs no more leases."""
    for gpu in list(_leased.values()):
        gpu.link.hand_back()


def _outside_task() -> Gpu:
    global _warned
    if not _warned and task.spark_is_running():
        _warned = True
        warnings.warn(
            "gpu_lease was entered outside a Spark task. It caps this process, but reserves "
            "nothing on an executor.",
            RuntimeWarning,
            stacklevel=5,
        )
    if (gpu := _current()) is None:
        raise NoGpuError(f"CUDA finds no GPU on host {os.uname().nodename}")
    return gpu


def _current() -> Gpu | None:
    device = _cuda.current_device()
    return None if device is None else Gpu(device.ordinal, device.uuid, device.total_bytes)


os.register_at_fork(after_in_child=_leased.clear)

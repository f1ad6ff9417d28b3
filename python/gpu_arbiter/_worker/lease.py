"""An open lease of a fixed size, and what users see of any lease."""

from __future__ import annotations

import os
import threading
from typing import Any, cast

from gpu_arbiter import _boundary
from gpu_arbiter._allocators import Cap
from gpu_arbiter._allocators.base import MIB
from gpu_arbiter._allocators.blocks import Block, stack
from gpu_arbiter._cuda import DeviceKeeping
from gpu_arbiter._errors import LeaseTooLargeError
from gpu_arbiter._worker import task, threads
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.gpus import Gpu, IgnoredGpu, LeasedGpu
from gpu_arbiter._worker.link import links

_MAX_SITE = 60

# The leases of `gpu_lease`, from the start of their opening to the end of their closing.
asked: list[OpenLease] = []


class Lease:
    """A slice of GPU memory, as ``with gpu_lease(...) as lease`` yields it.

    Attributes:
        name: Its name in errors and in ``status``.
    """

    def __init__(self, opened: OpenLease) -> None:
        self.name = opened.name
        self._opened = opened
        self._gpu = opened.gpu

    @property
    def mb(self) -> int:
        """The size granted, in MiB. That of an automatic lease changes as the block runs."""
        whole = isinstance(self._gpu, IgnoredGpu) and not self._opened.size_bytes
        return (self._gpu.described().total_bytes if whole else self._opened.size_bytes) // MIB

    @property
    def device(self) -> int | None:
        """The GPU's CUDA ordinal in this process, or ``None`` without a GPU."""
        return self._gpu.described().ordinal

    @property
    def uuid(self) -> str | None:
        """The GPU's UUID, or ``None`` without a GPU."""
        return self._gpu.described().uuid

    @property
    @_boundary.entry()
    def enforced(self) -> tuple[str, ...]:
        """The libraries capped right now. Nothing stops any other from passing the lease."""
        with DeviceKeeping(self._gpu.cap.observing):
            return self._gpu.cap.enforced() if self._opened in stack else ()

    @property
    @_boundary.entry()
    def peak_mb(self) -> int:
        """The most that this process's allocators were seen to hold during the block."""
        with DeviceKeeping(self._gpu.cap.observing):
            return -(-self._gpu.cap.peak_bytes(self._opened) // MIB)

    def __repr__(self) -> str:
        return f"Lease(name={self.name!r}, mb={self.mb}, device={self.device})"


def current_lease() -> Lease | None:
    """The innermost lease that this thread has open, or else the task's automatic one, if any."""
    mine = [x for x in _open_leases() if x.thread in (threading.get_ident(), None) and x.started]
    return mine[-1].lease if mine else None


class OpenLease(Block):
    """A lease as this package sees it. Users get only ``lease``."""

    # Whether it has ever had a size, and why it could not grow for the latest allocation.
    started = True
    refusal: str | None = None

    cap: Cap

    # A weak reference to what is to close it, which closes it if that is freed first.
    owner: object = None

    def __init__(self, name: str, gpu: Gpu, timeout: float | None) -> None:
        super().__init__(gpu.cap)
        self.name = name
        self.gpu = gpu
        self.lease = Lease(self)
        self._timeout = timeout

    def open(self, size: Size) -> None:
        """Takes it out of the worker's grant, or asks for it. Outside a task it only caps."""
        if isinstance(gpu := self.gpu, LeasedGpu):
            gpu.prepare_for(self.name)
            size_bytes = gpu.link.take_if_granted(size)
            if not (size_bytes and self._enter(size_bytes, may_ask=True)):
                for outer in _open_leases():
                    if outer.thread == self.thread:
                        outer.shrink()
                self._enter(self._ask(size))
        else:
            left_bytes = max(0, gpu.total_bytes - self.cap.leased_bytes) // MIB * MIB
            self._enter(size if isinstance(size, int) else left_bytes)

    def close(self, error: BaseException | None) -> None:
        if self in stack and isinstance(error, Exception) and self.name:
            from gpu_arbiter._worker.diagnosis import explain

            explain(error, self)
        if self in stack:
            self._leave(failed=error is not None)

    def shrink(self) -> None:
        """Gives up what it was granted on a guess, since a lease is to open inside it."""

    def nested_bytes(self) -> int:
        """Its size, with those of the other leases that the calling thread has open."""
        mine = [x for x in _open_leases() if x is self or x.thread == threading.get_ident()]
        return sum(x.size_bytes for x in mine if x.gpu.link is self.gpu.link)

    def _ask(self, size: Size, **facts: Any) -> int:
        codes = [frame.f_code for frame in threads.users_frames()]
        site = f"{codes[0].co_firstlineno}:{codes[0].co_filename[-_MAX_SITE:]}" if codes else ""
        facts |= {"nested": self.nested_bytes(), "site": site}
        return cast(LeasedGpu, self.gpu).ask(size, self.name, self._timeout, owner=self, **facts)

    def _enter(self, size_bytes: int, may_ask: bool = False) -> bool:
        """Caps the libraries to a lease that is granted.

        Returns false if it ``may_ask``, and should: for room beside cache that cannot be freed.
        """
        self.size_bytes = size_bytes
        if self.cap.reenter(self):
            return True
        if self._make_way() or not may_ask:
            self.cap.enter(self)
            return True
        self.size_bytes = 0
        cast(LeasedGpu, self.gpu).link.give_back(size_bytes)
        return False

    def _make_way(self) -> bool:
        """Frees what it must. Returns false if pinned cache is still in its way."""
        cap = self.cap
        live_bytes, pinned_bytes = cap.make_way(self.size_bytes, collect=True)
        spare_bytes = cap.leased_bytes + self.size_bytes + cap.beside_bytes - live_bytes
        if spare_bytes < 0:
            held_mb = -((cap.beside_bytes - live_bytes) // MIB)
            least_mb = held_mb - cap.leased_bytes // MIB
            remedy = f"Ask for more than {least_mb} MiB, or free what earlier code kept."
            raise LeaseTooLargeError(
                f"{self.name} asked for {self.size_bytes // MIB} MiB, but this process still holds "
                f"{held_mb} MiB on the GPU, and a lease counts that too.\n  {remedy}"
            )
        return pinned_bytes <= spare_bytes

    def _leave(self, failed: bool) -> None:
        self.cap.leave(self)
        if link := self.gpu.link:
            link.note_peak(self.name, self.size_bytes, self, failed)
            link.give_back(self.size_bytes)


@_boundary.entry()
def discard(*leases: OpenLease) -> None:
    """Ends leases that are in any state: half open, open or half closed."""
    stack[:] = [block for block in stack if block not in leases]
    asked[:] = [lease for lease in asked if lease not in leases]
    for lease in leases:
        lease.owner = None
    _boundary.repair()


def _open_leases() -> list[OpenLease]:
    return cast("list[OpenLease]", stack[:])


def _repair() -> None:
    for link in links:
        leases = {lease for lease in [*asked, *_open_leases()] if lease.gpu.link is link}
        link.repair(open_bytes=sum(lease.size_bytes for lease in leases))


def _end_task() -> None:
    """The worker's next task finds no lease and no cap, whatever this one left open."""
    _boundary.force_out()
    discard(*asked, *_open_leases())


_boundary.repairs.append(_repair)
task.when_it_ends(_end_task)
os.register_at_fork(after_in_child=asked.clear)

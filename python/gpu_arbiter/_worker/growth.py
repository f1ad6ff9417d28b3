"""The size of an automatic lease: how it starts, grows, and gives way to a recall."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Literal

from gpu_arbiter._errors import GpuLeaseError, LeaseTooLargeError
from gpu_arbiter._worker import account, threads
from gpu_arbiter._worker.gpus import LeasedGpu
from gpu_arbiter.allocators.base import EVERYTHING_BYTES, MIB, TOO_LATE, Allocator, Appetite

# For a library that is unknown or cannot be capped, for one that can ask, and for PyTorch.
Start = Literal["auto", "grow", "estimate"]

# CuPy and RMM round an allocation up to a multiple of this, at most.
_ALIGNMENT_BYTES = 512

_open: list[Growth] = []
os.register_at_fork(after_in_child=_open.clear)


class Growth:
    """An automatic lease's block in the cap. It opens with no size, and so with no call.

    CuPy and RMM ask for more whenever they meet the cap, so the block can be *released*, back to
    no size, at any moment. PyTorch cannot ask, and is given an estimate.

    Args:
        name: Gives the lease's name. It is called as the first size is asked for.
        outer_bytes: Sums the other leases that the calling thread has open.
        on_release: If given, the caller sees to it that PyTorch's next use calls ``start`` again.
    """

    def __init__(
        self,
        gpu: LeasedGpu,
        name: Callable[[], str],
        timeout: float | None = None,
        outer_bytes: Callable[[], int] = lambda: 0,
        on_release: Callable[[], None] | None = None,
    ) -> None:
        self.gpu = gpu
        self.name = ""
        self.most_bytes = 0
        # Why it could not grow, and the size that it would have needed.
        self.refusal: str | None = None
        self._refused_bytes = EVERYTHING_BYTES
        self._find_name = name
        self._timeout = timeout
        self._outer_bytes = outer_bytes
        self._on_release = on_release
        self._estimated = False
        # Held while it waits, so that one thread asks at a time and no recall shrinks it meanwhile.
        self._asking = threading.RLock()
        with gpu.cap.lock:
            self.block = gpu.cap.enter(0, grows=True)
            _open.append(self)

    def start(self, size: Start) -> None:
        """Waits until the lease has a size, or for ``estimate`` one that suits PyTorch."""
        with self._asking:
            if self._estimated or size != "estimate" and self.block.size_bytes:
                return
            self.name = self.name or self._find_name()
            self.gpu.prepare_for(self.name)
            size_bytes = self._take_back(size) or self._ask(size, more=0)
            try:
                self.gpu.cap.make_way(size_bytes)
            finally:
                self._estimated = size == "estimate"
                self._add(size_bytes)

    def cover(self, allocator: Allocator, size_bytes: int) -> None:
        """Waits until the cap has room for an allocation, unless it can never have."""
        if size_bytes == TOO_LATE:
            # The executor kills the task and runs it again, or else answers with nothing.
            with self._asking, contextlib.suppress(LeaseTooLargeError):
                self._add(self._ask("ranOut"))
        elif allocator.appetite is Appetite.CANNOT_ASK:
            self.start("estimate")
        elif size_bytes == EVERYTHING_BYTES:  # JAX or TensorFlow, whose limit is then fixed.
            with self._asking:
                self._add(self._ask("share"))
        elif size_bytes and not self.gpu.cap.observing:
            with self._asking:
                self._grow(-(-size_bytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES)

    def rest(self) -> None:
        """At the end of a batch, lets the tasks that wait have their turn."""
        if self.gpu.account.recalled and self.gpu.account.release != "never":
            self._shrink(release=True)

    def close(self, failed: bool) -> None:
        cap = self.gpu.cap
        with cap.lock:
            _open.remove(self)
            size_bytes = self.block.size_bytes
            try:
                cap.leave(self.block)
                self._tell_use()
            finally:
                if self.most_bytes:
                    asked_bytes = max(self.most_bytes, self.block.peak_bytes)
                    self.gpu.account.note_peak(self.name, asked_bytes, self.block, failed)
                self._give_back(size_bytes)

    def _grow(self, size_bytes: int) -> None:
        cap = self.gpu.cap
        if not self.block.size_bytes:
            self._add(self._take_back("auto"))
        while self in _open and cap.lacks(size_bytes):
            held_bytes, live_bytes = cap.usage()
            if live_bytes + size_bytes >= self._refused_bytes:
                return
            self.refusal = None
            try:
                more_bytes = self._ask("grow", more=size_bytes, pinned=held_bytes - live_bytes)
            except GpuLeaseError as error:
                self.refusal = str(error)
                if not isinstance(error, LeaseTooLargeError):
                    raise
                self._refused_bytes = live_bytes + size_bytes
                return
            self._add(more_bytes)
            if not more_bytes:
                return

    def _ask(self, size: account.Size, **facts: int) -> int:
        self.name = self.name or self._find_name()
        nested = self._outer_bytes() + self.block.size_bytes
        return self.gpu.ask(size, self.name, self._timeout, nested, **facts)

    def _take_back(self, size: Start) -> int:
        """The size that an automatic lease of this task last had, if that is still granted."""
        kind: Start = "estimate" if size == "estimate" else "auto"
        size_bytes = self.gpu.account.take_if_granted(self.gpu.token, kind) or 0
        if size_bytes:
            self.name = self.name or self._find_name()
        return size_bytes

    def _add(self, size_bytes: int) -> None:
        with self.gpu.cap.lock:
            if self in _open:
                self.gpu.cap.resize(self.block, self.block.size_bytes + size_bytes)
                self.most_bytes = max(self.most_bytes, self.block.size_bytes)
            else:  # Another thread closed it while this one waited.
                self.gpu.account.give_back(size_bytes)

    def _give_back(self, size_bytes: int) -> None:
        if size_bytes:
            self.gpu.account.give_back(size_bytes, "estimate" if self._estimated else "auto")
        self._estimated = False

    def _tell_use(self) -> None:
        cap = self.gpu.cap
        if self.most_bytes:
            peak = cap.peak_live_bytes if self._estimated else cap.peak_bytes
            self.gpu.account.note_use(peak(self.block))

    def _shrink(self, release: bool) -> None:
        """Releases the lease if it can ask again, and otherwise gives up its spare part."""
        cap, ours = self.gpu.cap, self.gpu.account
        if not self._asking.acquire(blocking=False):
            return
        try:
            with cap.lock:
                size_bytes = self.block.size_bytes if self in _open else 0
                if size_bytes and release and (self._on_release or not self._estimated):
                    self._tell_use()
                    cap.resize(self.block, 0)
                    self._give_back(size_bytes)
                    self._refused_bytes = EVERYTHING_BYTES
                    if self._on_release:
                        self._on_release()
                elif size_bytes and (spare_bytes := min(ours.spare_bytes, size_bytes - MIB)) > 0:
                    cap.lacks(spare_bytes)  # Empties the caches that are in the spare part.
                    unused_bytes = max(0, cap.limit_bytes - cap.held_bytes()) // MIB * MIB
                    cap.resize(self.block, size_bytes - min(spare_bytes, unused_bytes))
                    ours.give_up_spare(size_bytes - self.block.size_bytes)
        finally:
            self._asking.release()


def _on_recall(recalled: account.Account) -> None:
    for growth in [one for one in _open[:] if one.gpu.account is recalled]:
        release = recalled.release == "now" or recalled.release == "atRest" and threads.parked()
        growth._shrink(release)


account.on_recall.append(_on_recall)

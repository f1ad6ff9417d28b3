"""An automatic lease: how it starts, grows, and gives way to a recall."""

from __future__ import annotations

import contextlib
from typing import Any

from gpu_arbiter import _boundary
from gpu_arbiter._allocators.base import MIB
from gpu_arbiter._allocators.blocks import Need, Start, stack
from gpu_arbiter._errors import GpuLeaseError, LeaseDeadlockError, LeaseTooLargeError, TaskKilled
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.adapting import Errors
from gpu_arbiter._worker.connection import MAX_BYTES
from gpu_arbiter._worker.gpus import LeasedGpu
from gpu_arbiter._worker.lease import OpenLease
from gpu_arbiter._worker.link import CardFullError, parked

# A request can be granted nothing because another thread had just freed memory, and then took more.
_MAX_EMPTY_GRANTS = 16


class GrowingLease(OpenLease):
    """It enters the cap with no size, and so with no call.

    CuPy, RMM and PyTorch ask for more whenever they meet the cap, so it can be *released*, back to
    no size, at any moment.
    """

    grows = True
    started = False
    gpu: LeasedGpu

    # The refusals of an allocation that its library is to report, with its own error.
    _left_to_library: tuple[type[GpuLeaseError], ...] = (LeaseDeadlockError, LeaseTooLargeError)

    def __init__(self, name: str, gpu: LeasedGpu, timeout: float | None) -> None:
        super().__init__(name, gpu, timeout)
        self._link = gpu.link
        self._most_bytes = 0
        self._errors = Errors()
        # What it has been given for memory that a library only tries for.
        self._optional_bytes = 0
        # Once there has been any, its peak counts only up to the largest size that it had without.
        self._is_typical = True
        self._firm_bytes = 0

    def open(self, size: Size) -> None:
        self.cap.enter(self)
        self.start("auto")

    def start(self, size: Start) -> None:
        """Waits until the lease has a size."""
        with self._turn():
            self.refusal = None
            if not self.size_bytes:
                self.gpu.prepare_for(self._named())
                size_bytes = self._link.take_if_granted("auto") or self._ask(size, more=0)
                self.cap.make_way(size_bytes)
                self._add(size_bytes)

    def allocates(self) -> None:
        with self._turn():
            self._judge(None)
            with contextlib.suppress(*self._left_to_library):  # The allocation will ask for itself.
                self.start("grow")

    def grow(self, size_bytes: int, need: Need = "firm", refused: bool = False) -> bool:
        with self._turn():
            self.refusal = None
            if not self.cap.observing:
                self._named()
                self._judge(size_bytes)
                return self._grow(min(size_bytes, MAX_BYTES), need, refused)
        return False

    def settle(self) -> None:
        """Before results leave the task. Code that has not tried again by now has lost a row."""
        if self._errors.thread is not None:
            self._errors.thread = None
            self._run_again()

    def close(self, error: BaseException | None) -> None:
        if error is None and self in stack:
            self.settle()
        super().close(error)

    def free_bytes(self, card_bytes: int) -> int:
        with self._guard():
            with contextlib.suppress(*self._left_to_library):
                self.start("grow")
            if room := self._link.inquire("room"):
                unused_bytes = max(room["bytes"], self.cap.limit_bytes) - self.cap.held_bytes()
                with_loan_bytes = min(unused_bytes, card_bytes + room["unlent"])
                return int(max(0, with_loan_bytes, card_bytes - room["promised"]))
        return card_bytes

    def give_way(self, between_batches: bool = False) -> None:
        """Releases the lease if the recall says so. Otherwise it gives up what it has to spare."""
        release = self._link.account.release
        if not self.size_bytes or self not in stack or self._link.is_asking_for(self):
            return
        if release == "now" or release == "atRest" and (between_batches or parked()):
            self._release()
        elif not between_batches:
            self._give_up(self._link.account.spare_bytes + self._optional_bytes)

    def shrink(self) -> None:
        self._give_up(self.size_bytes)

    def _turn(self) -> contextlib.AbstractContextManager[Any]:
        """One thread asks at a time."""
        while self._link.is_asking_for(self):
            _boundary.wait()
        return self._guard()

    def _guard(self) -> contextlib.AbstractContextManager[Any]:
        """Surrounds each call that a library makes."""
        return contextlib.nullcontext()

    def _named(self) -> str:
        """Called before each request."""
        return self.name

    def _ask(self, size: Size, **facts: Any) -> int:
        try:
            return super()._ask(size, **facts)
        except GpuLeaseError as error:
            if type(error) is GpuLeaseError and self in stack:
                raise TaskKilled(*error.args) from None
            raise

    def _judge(self, size_bytes: int | None) -> None:
        verdict = self._errors.judge(size_bytes)
        if verdict == "retried":
            self._link.send({"type": "adapted"})
        elif verdict == "swallowed":
            self._run_again()

    def _run_again(self) -> None:
        """The executor kills the task, and this raises, unless the task cannot run again."""
        with self._turn(), contextlib.suppress(*self._left_to_library):
            self._add(self._ask("grow", more=0, swallowed=True))

    def _grow(self, size_bytes: int, need: Need, refused: bool) -> bool:
        if not self.size_bytes:
            self._add(self._link.take_if_granted("auto") or 0)
        empty_grants = 0
        while self in stack and empty_grants < _MAX_EMPTY_GRANTS:
            if not (refused or self.cap.lacks(size_bytes)):
                return True
            try:
                more_bytes = self._ask_to_grow(size_bytes, need, refused)
            except GpuLeaseError as error:
                self.refusal = str(error)
                if not isinstance(error, self._left_to_library):
                    raise
                if isinstance(error, CardFullError) and need != "optional":
                    self._errors.give(size_bytes, to_library=need == "flexible")
                    self._release()  # So that its next allocation is heard of.
                break
            if need == "optional":
                self._optional_bytes += more_bytes
                self._is_typical = False
            self._add(more_bytes)
            refused = False
            empty_grants += not more_bytes
        return False

    def _ask_to_grow(self, size_bytes: int, need: Need, refused: bool) -> int:
        """It keeps only what it holds while it waits, so that others can finish with the rest."""
        self._give_up(self.size_bytes)
        held_bytes, live_bytes = self.cap.usage()
        adapts = self._errors.are_expected(by_library=need == "flexible")
        facts = {"optional": need == "optional", "refused": refused, "adapts": adapts}
        return self._ask("grow", more=size_bytes, pinned=held_bytes - live_bytes, **facts)

    def _add(self, size_bytes: int) -> None:
        if self in stack:
            self.cap.resize(self, self.size_bytes + size_bytes)
            self._most_bytes = max(self._most_bytes, self.size_bytes)
            loose_bytes = self._optional_bytes + self._link.account.spare_bytes
            self._firm_bytes = max(self._firm_bytes, self.size_bytes - loose_bytes)
            self.started |= self.size_bytes > 0
        else:  # Another thread closed it while this one waited.
            self._link.give_back(size_bytes)

    def _give_up(self, most_bytes: int) -> None:
        """Shrinks by up to so much, as far as that is unused or cache."""
        cap, spare_bytes = self.cap, min(most_bytes, self.size_bytes - MIB)
        if spare_bytes > 0 and self in stack:
            cap.lacks(spare_bytes)  # Empties the caches that are in the spare part.
            unused_bytes = max(0, cap.limit_bytes - cap.held_bytes()) // MIB * MIB
            given_bytes = min(spare_bytes, unused_bytes)
            cap.resize(self, self.size_bytes - given_bytes)
            self._link.account.give_up_spare(given_bytes)
            self._optional_bytes = max(0, self._optional_bytes - given_bytes)

    def _release(self) -> None:
        size_bytes = self.size_bytes
        self._tell_use()
        self.cap.resize(self, 0)
        self._link.give_back(size_bytes, automatic=True)
        self._optional_bytes = 0

    def _leave(self, failed: bool) -> None:
        self.cap.leave(self)
        self._tell_use()
        if self._most_bytes:
            asked_bytes = max(self._most_bytes, self.peak_bytes)
            self._link.note_peak(self.name, asked_bytes, self, failed)
        if self.size_bytes:
            self._link.give_back(self.size_bytes, automatic=True)

    def _tell_use(self) -> None:
        """Says what it has used, for later tasks of the same code."""
        if self._most_bytes:
            peak_bytes = self.cap.peak_bytes(self)
            if not self._is_typical:
                peak_bytes = min(peak_bytes, self._firm_bytes)
            if self._link.account.is_new_use(peak_bytes):
                self._link.send({"type": "used", "bytes": peak_bytes})

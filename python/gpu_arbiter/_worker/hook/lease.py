"""The lease of a task that asks for none. It is closed while any ``gpu_lease`` is open."""

from __future__ import annotations

import atexit
import contextlib
import os
from collections.abc import Callable
from typing import Any

from gpu_arbiter import _boundary, _cuda
from gpu_arbiter._allocators.blocks import Start, stack
from gpu_arbiter._allocators.library import MakeError
from gpu_arbiter._errors import LeaseDeadlockError, LeaseTimeoutError, LeaseTooLargeError
from gpu_arbiter._libraries import library
from gpu_arbiter._worker import following, gpus, task, threads
from gpu_arbiter._worker.growth import GrowingLease
from gpu_arbiter._worker.hook import state, work
from gpu_arbiter._worker.lease import asked, discard

_REFUSALS = (LeaseDeadlockError, LeaseTimeoutError, LeaseTooLargeError)


class UnaskedLease(GrowingLease):
    """The code that it covers knows nothing of us, so it is never shown one of our refusals."""

    _left_to_library = _REFUSALS

    def __init__(self, gpu: gpus.LeasedGpu, passive: bool) -> None:
        super().__init__("", gpu, None)
        self.thread = None
        self.passive = passive

    def _guard(self) -> contextlib.AbstractContextManager[Any]:
        return state.guarded()

    def _named(self) -> str:
        """After the user's function, as it first asks."""
        if not self.name:
            names = [frame.f_code.co_name for frame in threads.users_frames()]
            names = [name for name in names if name[0] != "<"]
            stage_id = task.stage_id()
            names.append("child process" if stage_id is None else f"stage {stage_id}")
            self.name = self.lease.name = state.name_prefix + names[0]
        return self.name

    def _release(self) -> None:
        super()._release()
        hook.arm()


class Hook:
    """Opens and closes the lease at the bottom of the stack.

    The cap selects the lease's device as it works. ``DeviceKeeping`` undoes that, so after its
    first use a task stays on whichever device it has chosen.
    """

    in_task = staticmethod(state.in_task)

    def __init__(self) -> None:
        self._arms: list[Callable[[], None]] = []
        self._capped_at_once: list[Any] = []
        self._parent: str | None = None
        self._suspended = self._has_used_gpu = self._cuda_had_started = False

    @_boundary.entry()
    def watch(self, module: Any) -> None:
        kind = library(module.__name__)
        if kind.capped_at_once:
            self._capped_at_once.append(module)
            self._use(None, module)
        self._arms.append(arm := kind.watch_uses(module, self))
        arm()

    @_boundary.entry(plain=_boundary.nothing)
    def awaits_allocation(self) -> bool:
        """Whether the lease is to follow the job to one of several cards."""
        with state.guarded():
            return (
                state.in_task()
                and following.follows(task.current_ticket())
                and len(following.uuids()) > 1
            )
        return False

    def arm(self) -> None:
        for arm in self._arms[:]:
            arm()

    @_boundary.entry(plain=_boundary.nothing)
    def use(self, start: Start | None, module: Any = None, error: MakeError = MemoryError) -> bool:
        """A thread that is inside already uses a library only to measure or limit it."""
        try:
            return self._use(start, module)
        except _REFUSALS as refusal:
            raise error(f"CUDA out of memory. {refusal}") from None

    @_boundary.entry()
    def expect_use(self) -> None:
        """The next allocation is to ask, if a library could make one unseen. This makes no call."""
        if state.in_task() and not asked:
            self.arm()
            if self._has_used_gpu:
                self._use(None)
            for module in self._capped_at_once:
                self._use(None, module)

    @_boundary.entry(in_library=False)
    def end_batch(self) -> None:
        if lease := _bottom():
            lease.settle()
            if lease.gpu.link.account.recalled:
                with _cuda.DeviceKeeping():
                    lease.give_way(between_batches=True)

    @_boundary.entry(in_library=False)
    def close(self, error: BaseException | None) -> None:
        if lease := _bottom():
            with _cuda.DeviceKeeping():
                lease.close(error)

    def discard(self) -> None:
        if lease := _bottom():
            discard(lease)

    def suspend(self) -> None:
        """A lease that was asked for also covers the children that start inside it."""
        self._suspended = self._has_used_gpu = True
        self.close(None)
        if state.installed() and state.PARENT_VARIABLE in os.environ:
            self._parent = os.environ[state.PARENT_VARIABLE]
            del os.environ[state.PARENT_VARIABLE]

    def resume(self) -> None:
        if self._suspended and not asked:
            if self._parent is not None:
                os.environ[state.PARENT_VARIABLE], self._parent = self._parent, None
            if state.in_task():
                with state.guarded():
                    self.expect_use()
            self._suspended = False

    def _use(self, start: Start | None, module: Any = None) -> bool:
        if not state.in_task():
            return False
        with state.guarded():
            allocating = start == "grow" and self.awaits_allocation()
            lease = _bottom()
            unused = lease if allocating and lease and not lease.started else None
            if unused and unused.gpu.uuid != following.card_in_use(allocating):
                self.close(None)
            if lease := _bottom() or self._open(allocating):
                if start:
                    with _cuda.DeviceKeeping(lease.started or lease.cap.observing):
                        lease.start(start)
                elif module:
                    lease.cap.on_import(module)
        return True

    def _open(self, allocating: bool) -> UnaskedLease | None:
        ticket = None if asked or stack else task.current_ticket()
        if ticket and following.follows(ticket):
            ticket = work.announced(ticket, following.card_in_use(allocating))
        if ticket and isinstance(gpu := gpus.find(False, ticket), gpus.LeasedGpu):
            self._has_used_gpu = True
            gpu.cap.before_unleased_use = lambda: self._has_used_gpu or self._use(None)
            with _cuda.DeviceKeeping():
                # A task is moved only to a GPU that Spark has assigned to it.
                gpu.cap.enter(UnaskedLease(gpu, passive=not ticket.ordinal))
        return _bottom()

    def _before_fork(self) -> None:
        self._cuda_had_started = state.installed() and _cuda.has_started()

    def _after_fork(self) -> None:
        """A child that was forked after CUDA started, as a DataLoader's are, can never use it."""
        state.failed |= self._cuda_had_started
        self._parent, self._suspended, self._has_used_gpu = None, False, False
        self.arm()


def _bottom() -> UnaskedLease | None:
    return next((lease for lease in stack[:1] if isinstance(lease, UnaskedLease)), None)


hook = Hook()
_boundary.repairs.append(hook.resume)
atexit.register(hook.close, None)  # For a child process, which has no task to end.
os.register_at_fork(before=hook._before_fork, after_in_child=hook._after_fork)

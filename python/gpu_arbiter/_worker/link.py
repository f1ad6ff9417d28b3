"""Runs an account against the socket, the clock and this process's threads."""

from __future__ import annotations

import _thread
import contextlib
import os
from time import monotonic, thread_time
from typing import Any

from gpu_arbiter import _boundary, _cuda, _errors
from gpu_arbiter._allocators import Block, Cap
from gpu_arbiter._foreign import ignoring
from gpu_arbiter._worker import model_cache, task, threads
from gpu_arbiter._worker.account import Account, Request, Size
from gpu_arbiter._worker.connection import Connection, Message, goodbye


class CardFullError(_errors.LeaseTooLargeError):
    """There is no room just now for memory that the code can do without. Users never see it."""


_ERRORS = {
    "full": CardFullError,
    "tooLarge": _errors.LeaseTooLargeError,
    "timeout": _errors.LeaseTimeoutError,
    "deadlock": _errors.LeaseDeadlockError,
}

# The executor enforces `timeout`. If it has not answered this much later, it must be frozen.
_TIMEOUT_SLACK_S = 10.0
_INQUIRY_TIMEOUT_S = 3.0

# How soon the threads in line notice that a spell has begun or ended.
_POLL_S = 0.1

_MAX_NAMES = 100

# One for each GPU on which this process has had a task.
links: list[Link] = []


class Link:
    """While it is connected, one thread handles what arrives, and one ends leases that linger.

    Its methods are called inside the boundary.
    """

    def __init__(self, port: int, token: str, cap: Cap) -> None:
        # A process keeps its pid across an exec, and the executor ignores an id that it has seen.
        self.account = Account(last_id=int(monotonic() * 1000))
        self.port = port
        self.token = token
        self._cap = cap
        self._connection: Connection | None = None
        # By thread, until that has seen the answer.
        self._requests: dict[int, Request] = {}
        self._replies: dict[str, Message] = {}
        self._peaks: dict[str, dict[str, int]] = {}
        self._reused = "SPARK_REUSE_WORKER" in os.environ and task.stage_id() is not None
        links.append(self)

    def take_if_granted(self, size: Size) -> int | None:
        return self.account.take_if_granted(self.token, size)

    def ask(
        self, size: Size, name: str, timeout: float | None, owner: object = None, **facts: Any
    ) -> int:
        """Waits for a lease and returns its bytes. ``facts`` are in docs/internals/protocol.md."""
        fields = {"token": self.token, "pid": os.getpid(), "name": name, "size": size, **facts}
        request = self._requests[_thread.get_ident()] = Request(fields, owner, monotonic(), timeout)
        self.account.line.append(request)
        answer = self._await(request)
        del self._requests[_thread.get_ident()]
        _boundary.notify_all()
        if answer["type"] == "grant":
            return int(answer["bytes"])
        if answer["type"] == "refusal":
            raise _ERRORS.get(answer["error"], _errors.GpuLeaseError)(answer["message"])
        raise _errors.ArbiterUnavailableError(
            f"{name} got no lease from its executor: {answer['message']}. See the executor's log."
        )

    def is_asking_for(self, owner: object) -> bool:
        return any([request.owner is owner for request in self._requests.values()])

    def repair(self, open_bytes: int) -> None:
        """Withdraws what this thread has asked for, and gives up a grant that it has not seen."""
        account, request = self.account, self._requests.get(_thread.get_ident())
        others = [other for other in self._requests.values() if other is not request]
        before_bytes = account.inside_bytes
        account.recount(others, open_bytes)
        if request or account.asked not in [None, *others]:
            # Whichever was asked may not have been sent. If it is still wanted, it is asked again.
            self.send({"type": "withdraw"})
            account.withdraw()
            self._requests.pop(_thread.get_ident(), None)
        if account.recalled and account.inside_bytes != before_bytes:
            self._report()

    def inquire(self, kind: str, **facts: int) -> Message | None:
        """The executor's answer of the same ``kind``, if that comes soon."""
        self._replies.pop(kind, None)
        self.send({"type": kind, **facts})
        deadline = monotonic() + _INQUIRY_TIMEOUT_S
        while kind not in self._replies and self._connection and monotonic() < deadline:
            _boundary.wait(max(0.0, deadline - monotonic()))
        return self._replies.get(kind)

    def send(self, message: Message) -> None:
        if self._connection is not None:
            self._connection.send(message)

    def note_peak(self, name: str, size_bytes: int, block: Block, failed: bool) -> None:
        """Saves a block's figures for the next survey, or sends them if the worker may exit."""
        sums = self._peaks.setdefault(name, {"blocks": 0, "asked": 0, "peak": 0, "needed": 0})
        sums["blocks"] += 1
        sums["asked"] = max(sums["asked"], size_bytes)
        sums["peak"] = max(sums["peak"], block.peak_bytes)
        if not block.ran_out:
            sums["needed"] = max(sums["needed"], block.peak_bytes)
        if failed or not self._reused or len(self._peaks) > _MAX_NAMES:
            self._send_peaks()

    def give_back(self, size_bytes: int, automatic: bool = False) -> None:
        self.account.give_back(size_bytes, monotonic(), automatic)
        if self.account.recalled and self.account.linger_s:
            _boundary.notify_all()
        elif self.account.recalled:
            self._report()

    def hand_back(self) -> None:
        self.account.left_bytes = 0
        if self.account.grant_bytes > self.account.inside_bytes:
            self._report()

    def _await(self, request: Request) -> Message:
        while request.answer is None:
            if ask := self.account.next_ask(monotonic()):
                self._send_ask(ask)
                continue
            leads = self.account.asked is request
            left_s = request.deadline + leads * _TIMEOUT_SLACK_S - monotonic()
            if left_s <= 0:
                why = (
                    "got no answer from its executor. See its log."
                    if leads
                    else f"waited {round(request.deadline - request.since, 3)} s behind another "
                    "thread of this process, which is waiting for a lease too. Run fewer threads, "
                    "or pass a longer timeout."
                )
                _boundary.repair()
                raise _errors.LeaseTimeoutError(f"{request.fields['name']} {why}")
            _boundary.wait(left_s if leads else min(left_s, _POLL_S))
        return request.answer

    def _send_ask(self, ask: Message) -> None:
        with ignoring(OSError) as fault:
            if self._connection is None:
                self._connect()
            self._send_with_usage(ask)
        if fault.text:
            self.account.disconnect(goodbye(fault.text))
        _boundary.notify_all()

    def _connect(self) -> None:
        connection = Connection(self.port)
        _boundary.start_thread(self._serve, connection)
        _boundary.start_thread(self._end_lingering, connection)
        self._connection = connection

    def _serve(self, connection: Connection) -> None:
        message = goodbye("the connection was closed")
        try:
            while connection is self._connection:
                _boundary.aside(connection.await_message)
                if (received := connection.receive())["type"] == "goodbye":
                    message = received
                    break
                self._handle(received)
        finally:
            connection.hang_up()
            if connection is self._connection:
                self._connection = None
                self.account.disconnect(message)
            _boundary.notify_all()

    def _handle(self, message: Message) -> None:
        if message["type"] == "survey":
            self._send_peaks()
            answering_ms = int(thread_time() * 1000)
            self.send({"type": "surveyed", "answeringMs": answering_ms, **self._cap.survey()})
        elif message["type"] == "recall":
            self.account.recall(message)
            if model_cache.has_those_of_other_stages():
                _thread.start_new_thread(self._drop_models, ())
            else:
                self._answer_recall()
        else:
            if "id" not in message:
                self._replies[message["type"]] = message
            elif self.account.answer(message):
                self._cap.beside_bytes = message["beside"]
            _boundary.notify_all()

    def _end_lingering(self, connection: Connection) -> None:
        while connection is self._connection:
            if (left_s := self.account.linger_left_s(monotonic())) == 0:
                self._give_way()
            else:
                _boundary.wait(left_s)

    def _answer_recall(self) -> None:
        self._give_way()
        if self.account.left_bytes:
            _boundary.notify_all()

    def _give_way(self) -> None:
        _cuda.free_during_captures()
        for block in self._cap.blocks:
            block.give_way()
        self._report()

    def _drop_models(self) -> None:
        """Outside the boundary, and on a thread of its own: their finalizers may wait for us."""
        _cuda.free_during_captures()
        model_cache.drop_those_of_other_stages()
        _boundary.entry()(self._answer_recall)()

    def _report(self) -> None:
        account = self.account
        account.report(monotonic())
        # A library may refuse, as PyTorch does during a graph capture. The recall will be repeated.
        with ignoring(Exception):
            self._cap.trim(account.left_bytes)
        ticket = None
        with contextlib.suppress(_errors.ArbiterUnavailableError):
            ticket = task.current_ticket()
        # A holder that waits may be waiting for a thread that is held back.
        stuck = parked() and not (account.inside_bytes and account.end_spell(monotonic()))
        facts = {"token": ticket and ticket.token, "waiting": bool(account.asked), "parked": stuck}
        self._send_with_usage({"type": "report", **facts})

    def _send_with_usage(self, message: Message) -> None:
        if self._connection is not None:
            held, live = self._cap.usage()
            self.send({**message, "inside": self.account.grant_bytes, "held": held, "live": live})

    def _send_peaks(self) -> None:
        peaks, self._peaks = self._peaks, {}
        for name, figures in peaks.items():
            self.send({"type": "peak", "name": name, **figures})


def parked() -> bool:
    return threads.parked(
        [t for link in links for t, request in link._requests.items() if not request.answer]
    )


def _forget_parent() -> None:
    """A forked child's sockets and grants are its parent's."""
    while links:
        if connection := links.pop()._connection:
            connection.close()


os.register_at_fork(after_in_child=_forget_parent)

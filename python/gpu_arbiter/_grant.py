"""What the executor lets this process use: asked for, kept between blocks, and recalled."""

from __future__ import annotations

import os
import threading
import time
from typing import Literal, Union

from gpu_arbiter import _models, _task
from gpu_arbiter._errors import (
    ArbiterUnavailableError,
    GpuLeaseError,
    LeaseDeadlockError,
    LeaseTimeoutError,
    LeaseTooLargeError,
)
from gpu_arbiter._wire import Connection, Message
from gpu_arbiter.allocators import Cap

Size = Union[int, Literal["all", "share"]]

_ERRORS = {
    "tooLarge": LeaseTooLargeError,
    "timeout": LeaseTimeoutError,
    "deadlock": LeaseDeadlockError,
}

# The executor enforces `timeout`. This much later it is taken to be frozen.
_TIMEOUT_SLACK_S = 10.0

# A busy server drops connections that have yet to speak.
_CONNECT_ATTEMPTS = 3

_MAX_NAMES = 100


class _Request:
    def __init__(self, number: int) -> None:
        self.number = number
        self.answer: Message | None = None
        self.abandoned = False
        self.answered = threading.Lock()
        self.answered.acquire()


class Grant:
    """This process's account with the arbiter of one GPU.

    Leaving a block makes no call: the grant stays, and serves the task's later leases, until the
    executor recalls it. Every message to the executor gives up all of it but the open leases.
    """

    def __init__(self, port: int, cap: Cap) -> None:
        self._port = port
        self._cap = cap
        self._connection: Connection | None = None
        self._token: str | None = None
        self._grant_bytes = 0
        self._inside_bytes = 0
        self._recalled = False
        self._request: _Request | None = None
        self._requests = 0
        # What "all" and "share" came to in this task, by the leases that were open around them.
        self._resolved: dict[tuple[Size, int], int] = {}
        self._peaks: dict[str, tuple[int, int, int]] = {}
        self._reused = "SPARK_REUSE_WORKER" in os.environ
        self._lock = cap.lock
        # Held for a whole wait: a process has one request at a time.
        self._turn = threading.Lock()

    def take_if_granted(self, token: str, size: Size) -> int | None:
        """Opens a lease within the grant and returns its bytes, or ``None`` if it must ask."""
        with self._lock:
            if token != self._token or self._request is not None:
                return None
            inside = self._inside_bytes
            size_bytes = size if isinstance(size, int) else self._resolved.get((size, inside))
            if size_bytes is None or inside + size_bytes > self._grant_bytes:
                return None
            self._inside_bytes += size_bytes
            return size_bytes

    def ask(self, token: str, size: Size, name: str, nested: int, timeout: float | None) -> int:
        """Waits for a lease and returns its bytes. The calling thread has ``nested`` bytes open."""
        started = time.monotonic()
        if not self._turn.acquire(timeout=-1 if timeout is None else timeout):
            raise LeaseTimeoutError(
                f"{name} waited {timeout} s behind another thread of this process, which is "
                "waiting for a lease too. Run fewer threads, or pass a longer timeout."
            )
        try:
            for _ in range(_CONNECT_ATTEMPTS):
                left = None if timeout is None else max(0.0, started + timeout - time.monotonic())
                answer = self._exchange(token, size, name, nested, left)
                if answer["type"] != "goodbye":
                    break
        finally:
            self._turn.release()
        if answer["type"] == "grant":
            return int(answer["bytes"])
        if answer["type"] == "refusal":
            raise _ERRORS.get(answer["error"], GpuLeaseError)(answer["message"])
        raise ArbiterUnavailableError(
            f"{name} got no lease from its executor: {answer['message']}. See the executor's log."
        )

    def note_peak(self, name: str, size_bytes: int, peak_bytes: int, failed: bool) -> None:
        """Keeps a block's figures for the executor's next survey, unless that may be too late."""
        with self._lock:
            blocks, asked, peak = self._peaks.get(name, (0, 0, 0))
            self._peaks[name] = blocks + 1, max(asked, size_bytes), max(peak, peak_bytes)
            if failed or not self._reused or len(self._peaks) > _MAX_NAMES:
                self._send_peaks()

    def give_back(self, size_bytes: int) -> None:
        with self._lock:
            self._inside_bytes -= size_bytes
            if self._recalled:
                self._report()

    def hand_back(self) -> None:
        with self._lock:
            if self._grant_bytes > self._inside_bytes:
                self._report()

    def forget(self) -> None:
        """For a forked child: the socket and the grant are its parent's."""
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def _exchange(
        self, token: str, size: Size, name: str, nested: int, timeout: float | None
    ) -> Message:
        with self._lock:
            try:
                self._connection = self._connection or Connection(self._port, self._receive)
            except OSError as error:
                return {"type": "goodbye", "message": str(error)}
            if token != self._token:
                self._resolved.clear()
            self._token = token
            self._requests += 1
            request = self._request = _Request(self._requests)
            inside = self._inside_bytes
            self._send(
                type="ask",
                token=token,
                pid=os.getpid(),
                id=request.number,
                name=name,
                size=size,
                nested=nested,
                timeoutMs=None if timeout is None else int(timeout * 1000),
            )
        try:
            request.answered.acquire(timeout=-1 if timeout is None else timeout + _TIMEOUT_SLACK_S)
            if request.answer is None:
                raise LeaseTimeoutError(f"{name} got no answer from its executor. See its log.")
        except BaseException:
            with self._lock:
                request.abandoned = True
                if request.answer is not None and request.answer["type"] == "grant":
                    self.give_back(request.answer["bytes"])
            raise
        if request.answer["type"] == "grant" and not isinstance(size, int):
            self._resolved[size, inside] = request.answer["bytes"]
        return request.answer

    def _receive(self, connection: Connection, message: Message) -> None:
        with self._lock:
            if connection is not self._connection:
                return
            if message["type"] == "recall":
                _models.drop_those_of_other_stages()
                self._report()
                return
            if message["type"] == "survey":
                self._send_peaks()
                connection.send({"type": "surveyed"})
                return
            if message["type"] == "goodbye":
                self._connection = self._token = None
            request = self._request
            if request is None or message.get("id", request.number) != request.number:
                return
            # The lease opens here, or a recall right behind the grant would give it away.
            if message["type"] == "grant" and not request.abandoned:
                self._grant_bytes += message["bytes"]
                self._inside_bytes += message["bytes"]
            self._request = None
            request.answer = message
            request.answered.release()

    def _report(self) -> None:
        self._recalled = self._inside_bytes > 0
        self._cap.trim()
        try:
            ticket = _task.current_ticket()
        except ArbiterUnavailableError:
            ticket = None
        self._send(
            type="report",
            token=ticket and ticket.token,
            waiting=self._request is not None,
            parked=_task.parked(),
        )

    def _send_peaks(self) -> None:
        peaks, self._peaks = self._peaks, {}
        for name, (blocks, asked, peak) in peaks.items():
            if self._connection is not None:
                figures = {"blocks": blocks, "asked": asked, "peak": peak}
                self._connection.send({"type": "peak", "name": name, **figures})

    def _send(self, **message: object) -> None:
        self._grant_bytes = self._inside_bytes
        if self._connection is not None:
            held, live = self._cap.usage()
            self._connection.send(dict(message, inside=self._inside_bytes, held=held, live=live))

"""What the executor lets this process use. A state machine, with no I/O, threads or clock."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Literal, Union

from gpu_arbiter._worker.connection import ATTEMPTS, Message

# "fit" is the "all" of a task that has read its input, and so needs nothing more of RAPIDS.
# An automatic lease is "grow" for a library that asks as it allocates, and otherwise "auto".
Size = Union[int, Literal["all", "fit", "share", "auto", "grow"]]
_AUTOMATIC = ("auto", "grow")


class Request:
    """One thread's wish for a lease. ``fields`` are an ``ask``'s: docs/internals/protocol.md."""

    def __init__(self, fields: Message, owner: object, now: float, timeout: float | None) -> None:
        self.fields = fields
        self.owner = owner
        self.since = now
        self.deadline = math.inf if timeout is None else now + timeout
        self.answer: Message | None = None
        self.goodbyes = 0

    def rank(self) -> tuple[float, float]:
        size = self.fields["size"]
        return size if isinstance(size, int) else self.fields.get("more", math.inf), self.since


class Account:
    """This process's account with the arbiter of one GPU.

    Leaving a block makes no call: the grant stays, and serves the task's later leases, until the
    executor recalls it. Every request gives up all of it but the open leases. So does a report,
    except that a lease that has just ended *lingers*, with its caches, in case another follows.

    A process has one request at a time with the executor: mostly the smallest. A larger one could
    not be granted any sooner, and may be waiting for the smaller one's block. So that it does not
    starve, the oldest leads in spells: from 1 s to 2 s of its wait, 4 to 8, 16 to 32 and so on.
    Some spell outlasts any block. Threads that have a lease open are not held back.
    """

    def __init__(self, last_id: int) -> None:
        # The requests that wait, oldest first, and the one that the executor has yet to answer.
        self.line: list[Request] = []
        self.asked: Request | None = None
        self.has_had_grant = False
        # The part of an automatic lease that a recall takes back at once.
        self.spare_bytes = 0
        # It has been recalled since it was last outside every lease, and what the recall said.
        self.recalled = False
        self.release = "never"
        self.linger_s = 0.0
        self.grant_bytes = self.inside_bytes = 0
        # The lease that ended last, and when. It is forgotten as another opens or it is given up.
        self.left_bytes = 0
        self._left_at = 0.0
        self._token: str | None = None
        self._id = last_id
        self._asked_inside_bytes = 0
        self._ended_spell: tuple[Request, int] | None = None
        # What each kind of size came to in this task, by the leases that were open around them.
        self._resolved: dict[tuple[Size, int], int] = {}
        self._used_bytes = 0

    def take_if_granted(self, token: str, size: Size) -> int | None:
        """Opens a lease within the grant and returns its bytes, or ``None`` if it must ask."""
        if token != self._token or self.asked:
            return None
        inside = self.inside_bytes
        size_bytes = size if isinstance(size, int) else self._resolved.get((size, inside))
        if size_bytes is None or inside + size_bytes > self.grant_bytes:
            return None
        self.inside_bytes += size_bytes
        self.left_bytes = 0
        return size_bytes

    def give_back(self, size_bytes: int, now: float, automatic: bool = False) -> None:
        """Ends a lease. If it was ``automatic``, the task's next such lease has its size."""
        self.inside_bytes -= size_bytes
        if automatic:
            self._resolved["auto", self.inside_bytes] = size_bytes
        self.left_bytes, self._left_at = size_bytes, now

    def give_up_spare(self, size_bytes: int) -> None:
        """Takes that much off an open lease. The next report or request tells the executor."""
        self.inside_bytes -= size_bytes
        self.spare_bytes = 0

    def is_new_use(self, peak_bytes: int) -> bool:
        """Whether no automatic lease of this task has used as much."""
        before_bytes, self._used_bytes = self._used_bytes, max(self._used_bytes, peak_bytes)
        return peak_bytes > before_bytes

    def next_ask(self, now: float) -> Message | None:
        """What to send, if another request should lead now. It replaces the one that was asked."""
        if not self.line or (leader := self._leader(now)) is self.asked:
            return None
        if leader.fields["token"] != self._token:
            self._token, self._used_bytes = leader.fields["token"], 0
            self._resolved.clear()
        self.asked = leader
        self._id += 1
        self.left_bytes = 0
        self.grant_bytes = self._asked_inside_bytes = self.inside_bytes
        left_s = max(0.0, leader.deadline - now)
        timeout_ms = None if left_s == math.inf else int(left_s * 1000)
        return {"type": "ask", "id": self._id, "timeoutMs": timeout_ms, **leader.fields}

    def answer(self, answer: Message) -> bool:
        """Takes a grant or a refusal. Returns whether that opened a lease."""
        if self.asked is None or answer["id"] != self._id:
            return False
        request, self.asked = self.asked, None
        if not self._settle(request, answer) or answer["type"] != "grant":
            return False
        self.grant_bytes += answer["bytes"]
        self.inside_bytes += answer["bytes"]
        self.left_bytes = 0
        self.has_had_grant = True
        self.spare_bytes, self.release = answer["spare"], "never"
        # The terms of the last automatic lease no longer stand.
        self._resolved = {k: v for k, v in self._resolved.items() if k[0] not in _AUTOMATIC}
        if not isinstance(size := request.fields["size"], int) and size not in _AUTOMATIC:
            self._resolved[size, self._asked_inside_bytes] = answer["bytes"]
        return True

    def recount(self, waiting: Collection[Request], open_bytes: int) -> None:
        """After an interruption. Forgets all but these requests, and leases of so many bytes."""
        self.line = [request for request in self.line if request in waiting]
        unseen_bytes = sum(request.answer.get("bytes", 0) for request in waiting if request.answer)
        self.inside_bytes = open_bytes + unseen_bytes

    def withdraw(self) -> None:
        """Nothing is asked now. Like the request itself, this gives up all but the open leases."""
        self.asked, self.grant_bytes = None, self.inside_bytes

    def disconnect(self, goodbye: Message) -> None:
        """The request that was asked is made again, but not for ever."""
        request, self.asked, self._token = self.asked, None, None
        if request is not None:
            request.goodbyes += 1
            if request.goodbyes == ATTEMPTS:
                self._settle(request, goodbye)

    def recall(self, recall: Message) -> None:
        self.linger_s, self.release = recall["lingerMs"] / 1000, recall["release"]

    def linger_left_s(self, now: float) -> float | None:
        """How long until a recalled lease that has ended must be given up, if there is one."""
        lingers = self.recalled and self.left_bytes
        return max(0.0, self._left_at + self.linger_s - now) if lingers else None

    def report(self, now: float) -> None:
        """Gives up all of the grant but the open leases, and one that still lingers."""
        if now >= self._left_at + self.linger_s:
            self.left_bytes = 0
        self.grant_bytes = self.inside_bytes + self.left_bytes
        self.recalled = self.grant_bytes > 0

    def end_spell(self, now: float) -> bool:
        """Lets the smallest request lead again. Returns false if it was leading already."""
        if self.asked not in self.line or self.asked is min(self.line, key=Request.rank):
            return False
        self._ended_spell = self._spell(now)
        return True

    def _leader(self, now: float) -> Request:
        oldest, number = spell = self._spell(now)
        in_spell = number % 2 == 1 and spell != self._ended_spell
        free = [r for r in self.line if not in_spell or r is oldest or r.fields.get("nested")]
        return min(free, key=Request.rank)

    def _spell(self, now: float) -> tuple[Request, int]:
        """The oldest request, and a number that is odd during its spells."""
        return self.line[0], int(now - self.line[0].since).bit_length()

    def _settle(self, request: Request, answer: Message) -> bool:
        if waits := request in self.line:
            self.line.remove(request)
            request.answer = answer
        return waits

"""What a worker's threads ask their executor, and the order in which they ask for leases."""

from __future__ import annotations

import math
import threading
import time
from typing import NamedTuple

from gpu_arbiter._worker.connection import Connection, Message

DISPLACED: Message = {"type": "displaced"}

# How soon the threads in line notice that a spell has begun or ended.
_POLL_S = 0.1


class Question:
    """What one thread waits for the executor to answer. Answering it takes no lock."""

    def __init__(self, connection: Connection | None = None) -> None:
        self.connection = connection
        self.number = 0
        self.abandoned = False
        self._answers: list[Message] = []
        self._answered = threading.Lock()
        self._answered.acquire()

    @property
    def answer(self) -> Message | None:
        return self._answers[0] if self._answers else None

    def settle(self, answer: Message) -> None:
        """The first answer stands, whichever threads give them."""
        self._answers.append(answer := dict(answer))
        if self._answers[0] is answer:
            self._answered.release()

    def wait(self, timeout: float | None) -> Message | None:
        self._answered.acquire(timeout=-1 if timeout is None else timeout)
        return self.answer


class Place(NamedTuple):
    size_bytes: float
    since: float
    thread: int
    nested: bool


class Line:
    """The threads that want a lease. A process has one request at a time: mostly the smallest.

    A larger one could not be granted any sooner, and may be waiting for the smaller one's block. So
    that it does not starve, the oldest leads in spells: from 1 s to 2 s of its wait, 4 to 8, 16 to
    32 and so on. Some spell outlasts any block. Threads that have a lease open are not held back.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._places: list[Place] = []
        self._asking: tuple[Place, Question] | None = None
        self._ended_spell: tuple[Place, int] | None = None

    def join(self, size_bytes: float, nested: bool) -> Place:
        with self._changed:
            place = Place(size_bytes, time.monotonic(), threading.get_ident(), nested)
            self._places.append(place)
            return place

    def await_turn(self, place: Place, timeout: float | None) -> Question | None:
        """Ends this place's last turn, and waits for its next. ``None`` if the time runs out."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._changed:
            self._end_turn(place)
            while True:
                if place == self._leader():
                    if self._asking is None:
                        self._asking = place, Question()
                        return self._asking[1]
                    self._asking[1].settle(DISPLACED)
                if time.monotonic() >= deadline:
                    return None
                self._changed.wait(min(_POLL_S, deadline - time.monotonic()))

    def end_spell(self) -> bool:
        """Lets the smallest request lead again. Returns false if it was asking already."""
        with self._changed:
            if self._asking is None or self._asking[0] == min(self._places):
                return False
            self._ended_spell = self._spell()
            self._changed.notify_all()
            return True

    def leave(self, place: Place) -> None:
        with self._changed:
            self._places.remove(place)
            self._end_turn(place)

    def _leader(self) -> Place:
        oldest, number = spell = self._spell()
        if number % 2 == 0 or spell == self._ended_spell:
            return min(self._places)
        return min(place for place in self._places if place == oldest or place.nested)

    def _spell(self) -> tuple[Place, int]:
        """The oldest place, and a number that is odd during its spells."""
        oldest = self._places[0]
        return oldest, int(time.monotonic() - oldest.since).bit_length()

    def _end_turn(self, place: Place) -> None:
        if self._asking and self._asking[0] == place:
            self._asking = None
        self._changed.notify_all()

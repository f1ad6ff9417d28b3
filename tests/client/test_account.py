"""A worker's account with its executor, against a scripted executor on loopback."""

import json
import socket
import threading

import pytest

from gpu_arbiter import ArbiterUnavailableError, LeaseTimeoutError, LeaseTooLargeError, _boundary
from gpu_arbiter._allocators import Block, Cap
from gpu_arbiter._worker import link, task
from gpu_arbiter._worker.connection import PROTOCOL
from support.sessions import in_background


class Executor:
    def __init__(self):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.settimeout(20)
        self.port = self._listener.getsockname()[1]
        self._peer = None

    def receive(self, kind):
        if self._peer is None:
            self._peer, _ = self._listener.accept()
            self._peer.settimeout(20)
        length = int.from_bytes(self._peer.recv(4, socket.MSG_WAITALL), "big")
        message = json.loads(self._peer.recv(length, socket.MSG_WAITALL))
        assert message["type"] == kind, message
        return message

    def send(self, *messages):
        bodies = [json.dumps(message).encode() for message in messages]
        self._peer.sendall(b"".join(len(body).to_bytes(4, "big") + body for body in bodies))

    def hang_up(self):
        if self._peer is not None:
            self._peer.close()
        self._peer = None

    def close(self):
        self.hang_up()
        self._listener.close()


RECALL, SURVEY = {"type": "recall", "lingerMs": 0, "release": "never"}, {"type": "survey"}


def granting(ask, size=None, beside=0):
    size = size or ask["size"]
    terms = {"bytes": size, "beside": beside, "spare": 0}
    return {"type": "grant", "id": ask["id"], **terms}


@pytest.fixture
def executor():
    yield (executor := Executor())
    executor.close()


@pytest.fixture
def cap():
    return Cap(None)


@pytest.fixture
def grant(executor, cap, monkeypatch):
    """A link that is called as the worker calls it: inside the boundary."""
    grant = link.Link(executor.port, "task", cap)
    for name in ("ask", "give_back", "take_if_granted"):
        setattr(grant, name, _boundary.entry()(getattr(grant, name)))
    monkeypatch.setattr(_boundary, "repairs", [lambda: grant.repair(open_bytes=0)])
    return grant


@pytest.fixture
def ask(grant):
    return lambda size, timeout=None: in_background(grant.ask, size, "udf", timeout)


@pytest.fixture
def lease(executor, ask):
    def lease(size, **answer):
        asking = ask(size)
        executor.send(granting(executor.receive("ask"), **answer))
        return asking.result(20)

    return lease


def test_a_grant_serves_its_tasks_later_leases_that_fit(grant, lease):
    grant.give_back(lease(100))
    assert grant.account.take_if_granted("another task", 100) is None
    assert grant.take_if_granted(101) is None
    assert [grant.take_if_granted(60), grant.take_if_granted(60)] == [60, None]


def test_all_keeps_the_size_that_it_came_to(executor, grant, ask):
    asking = ask("all")
    executor.send(granting(executor.receive("ask"), size=700))
    grant.give_back(asking.result(20))
    assert [grant.take_if_granted(size) for size in ("share", "all")] == [None, 700]


def test_what_is_granted_beside_a_lease_raises_the_cap(cap, lease):
    cap.enter(block := Block(cap, lease(100, beside=50)))
    assert (cap.leased_bytes, cap.limit_bytes) == (100, 150)
    cap.leave(block)


def test_a_recall_is_answered_at_once_and_again_as_the_block_ends(executor, grant, lease):
    lease(100)
    executor.send(RECALL)
    assert executor.receive("report")["inside"] == 100
    grant.give_back(100)
    assert executor.receive("report")["inside"] == 0
    assert grant.take_if_granted(100) is None


def test_a_lease_that_has_just_ended_lingers_and_can_be_entered_again(executor, grant, lease):
    grant.give_back(lease(100))
    executor.send(RECALL | {"lingerMs": 60000})
    assert executor.receive("report")["inside"] == 100
    grant.give_back(grant.take_if_granted(60))
    executor.send(RECALL)
    assert executor.receive("report")["inside"] == 0


def test_a_lease_that_lingers_is_given_up_with_no_further_recall(executor, grant, lease):
    lease(100)
    executor.send(RECALL | {"lingerMs": 20})
    assert executor.receive("report")["inside"] == 100
    grant.give_back(100)
    assert executor.receive("report")["inside"] == 0


def test_a_smaller_request_goes_first_and_the_larger_is_made_again(executor, ask):
    larger = ask(500)
    displaced = executor.receive("ask")
    smaller = ask(100)
    request = executor.receive("ask")
    executor.send(granting(displaced), granting(request))
    again = executor.receive("ask")
    assert (smaller.result(20), again["size"], again["inside"]) == (100, 500, 100)
    executor.send(granting(again))
    assert larger.result(20) == 500


def test_a_recall_is_answered_even_if_a_cache_cannot_be_emptied(executor, cap, lease, monkeypatch):
    lease(100)
    monkeypatch.setattr(cap, "trim", None)
    executor.send(RECALL)
    assert executor.receive("report")["inside"] == 100


def test_a_survey_gives_nothing_up(executor, grant, lease):
    grant.give_back(lease(100))
    executor.send(SURVEY)
    assert executor.receive("surveyed")["held"] == 0
    assert grant.take_if_granted(100) == 100


def test_a_recall_right_behind_a_grant_does_not_give_it_away(executor, grant, ask):
    for _ in range(50):
        asking = ask(100)
        executor.send(granting(executor.receive("ask")), RECALL)
        report = executor.receive("report")
        assert (report["waiting"], report["inside"]) == (False, 100)
        grant.give_back(asking.result(20))
        assert executor.receive("report")["inside"] == 0


def test_a_refusal_raises_its_error(executor, ask):
    asking = ask(100)
    number = executor.receive("ask")["id"]
    executor.send({"type": "refusal", "id": number, "error": "tooLarge", "message": "Why not."})
    with pytest.raises(LeaseTooLargeError, match="Why not."):
        asking.result(20)


def test_a_grant_that_comes_too_late_is_given_up(executor, grant, ask, monkeypatch):
    monkeypatch.setattr(link, "_TIMEOUT_SLACK_S", 0)
    asking = ask(100, timeout=0)
    request = executor.receive("ask")
    with pytest.raises(LeaseTimeoutError, match="no answer"):
        asking.result(20)
    executor.receive("withdraw")
    executor.send(granting(request), RECALL)
    report = executor.receive("report")
    assert (report["inside"], report["waiting"]) == (0, False)
    assert grant.take_if_granted(100) is None


def test_a_request_is_made_again_on_a_new_connection_but_not_for_ever(executor, ask):
    asking = ask(100)
    executor.receive("ask")
    executor.hang_up()
    executor.send(granting(executor.receive("ask")))
    assert asking.result(20) == 100

    asking = ask(100)
    for _ in range(3):
        executor.receive("ask")
        executor.hang_up()
    with pytest.raises(ArbiterUnavailableError):
        asking.result(20)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_fault_in_a_survey_leaves_no_request_hanging(executor, cap, ask, monkeypatch):
    failed = threading.Event()
    monkeypatch.setattr(cap, "survey", lambda: failed.set() or 1 / 0)
    asking = ask(100)
    executor.receive("ask")
    executor.send(SURVEY)
    assert failed.wait(20)
    old, executor._peer = executor._peer, None
    with old:
        executor.send(granting(executor.receive("ask")))
    assert asking.result(20) == 100


def test_a_request_is_made_again_if_the_one_that_displaced_it_is_interrupted(
    executor, grant, cap, ask
):
    def fail_once():
        del cap.usage
        raise ZeroDivisionError

    larger = ask(500)
    executor.receive("ask")
    cap.usage = fail_once
    assert isinstance(ask(100).exception(20), ZeroDivisionError)
    executor.receive("withdraw")
    executor.send(granting(executor.receive("ask")))
    assert larger.result(20) == 500


def test_a_child_asks_again_for_its_ticket_and_never_passes_for_being_outside_a_task(
    executor, tmp_path, monkeypatch
):
    (tmp_path / "executor.json").write_text(json.dumps({"port": executor.port, "secret": "s"}))
    monkeypatch.setenv("GPU_ARBITER_FOLDER", str(tmp_path))
    monkeypatch.setattr(task, "_childs_ticket", None)
    asking = in_background(task.ask_executor_for_ticket)
    for _ in range(3):
        executor.receive("whose")
        executor.hang_up()
    with pytest.raises(ArbiterUnavailableError, match="which task it belongs to"):
        asking.result(20)

    asking = in_background(task.ask_executor_for_ticket)
    executor.receive("whose")
    executor.hang_up()
    executor.receive("whose")
    executor.send({"type": "ticket", "text": json.dumps({"protocol": PROTOCOL, "token": "task"})})
    assert asking.result(20).token == "task"

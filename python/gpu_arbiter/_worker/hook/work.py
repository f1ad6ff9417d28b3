"""Tells the executor which code a task runs, so that what it learns outlasts the stage, and how
the task failed.
"""

from __future__ import annotations

import gc
import itertools
import os
import resource
import zlib
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from gpu_arbiter._libraries import load
from gpu_arbiter._worker.connection import call
from gpu_arbiter._worker.hook import state
from gpu_arbiter._worker.task import Ticket

_MAX_OBJECTS = 500
_MAX_PARTS = 50
_CONTAINERS = (dict, list, tuple)

# What this process's children had used as its task began. It changes whenever one of them ends.
_children_usage: object = None

# What the running task has said of its code, and the ports to which it has said that.
_runs: dict[str, object] = {}
_told: set[int] = set()


def announce(ticket: Ticket, function: object) -> bool:
    """Returns whether that code has used the GPU unseen, and so is to take its lease at once."""
    global _children_usage
    _children_usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    functions = _functions(function)
    sites = sorted({f"{f.__code__.co_filename}:{f.__code__.co_firstlineno}" for f in functions})
    code = f"{zlib.crc32(repr(sites).encode(errors='replace')):08x}"
    state.name_prefix = _prefix(functions)
    _runs.update(type="runs", token=ticket.token, pid=os.getpid(), code=code)
    _told.clear()
    if not ticket.follows:
        return _tell(ticket.port)
    leasing = [uuid for uuid, port in (ticket.cards or {}).items() if _tell(port)]
    if leasing:
        load("_worker.following").latest_uuid = leasing[0]
    return bool(leasing)


def _tell(port: int) -> bool:
    _told.add(port)
    # With no answer it goes on: it may not need the GPU, or else its request says what is wrong.
    return bool(call(port, _runs).get("lease"))


def announced(ticket: Ticket, uuid: str) -> Ticket:
    """The task's ticket for that card, whose ledger may be new and is then told of its code."""
    found: Ticket = load("_worker.following").ticket_for(ticket, uuid)
    if _runs.get("pid") == os.getpid() and found.port not in _told:
        _tell(found.port)
    return found


def announce_cards(ticket: Ticket) -> list[Ticket]:
    """As a task ends. A library that takes no lease may have used a card that has no ledger yet."""
    if not ticket.follows:
        return [ticket]
    return [announced(ticket, uuid) for uuid in load("_worker.following").cards_with_contexts()]


def announce_failure(ticket: Ticket, error: BaseException) -> None:
    """Only if the GPU may be the cause. A worker that was refused a context never shows in NVML."""
    if load("_cuda").has_started() or _has_run_child():
        ran_out = load("_worker.diagnosis").reads_as_out_of_memory(error)
        tickets = announce_cards(ticket)
        for each in tickets or [announced(ticket, load("_worker.following").card_in_use(True))]:
            call(each.port, {"type": "raised", "token": ticket.token, "ranOut": ran_out})


def _has_run_child() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:  # It has none now.
        return resource.getrusage(resource.RUSAGE_CHILDREN) != _children_usage
    return True


def _functions(root: object) -> list[FunctionType]:
    """Every function that it carries, the nearest first. Data makes no difference."""
    found, pending = {id(root): root}, [root]
    while pending and len(found) < _MAX_OBJECTS:
        for part in _parts(pending.pop(0)):
            if id(part) not in found and (callable(part) or type(part) in _CONTAINERS):
                found[id(part)] = part
                pending.append(part)
    return [value for value in found.values() if type(value) is FunctionType]


def _prefix(functions: list[FunctionType]) -> str:
    """A private base class has one closure for all its kinds. What it carries names the kind."""
    names = [f.__qualname__ for f in functions if not str(f.__module__).startswith("pyspark.")]
    makers = [name.partition(".")[0] for name in names if name.count(".") > 2]
    kinds = [maker for maker in makers if maker != makers[0] and makers[0].startswith("_")]
    return f"{kinds[0].lstrip('_')}." if kinds else ""


def _parts(value: Any) -> Iterable[object]:
    """Runs none of the user's code, so it reads no attribute of an object of theirs."""
    kind = type(value)
    if kind is FunctionType:
        closure = gc.get_referents(*value.__closure__ or ())
        return [*closure, value.__defaults__, value.__kwdefaults__]
    if kind in _CONTAINERS:
        return list(itertools.islice(value.values() if kind is dict else value, _MAX_PARTS))
    if kind is MethodType:
        return [value.__func__, *gc.get_referents(value.__self__)]
    if issubclass(kind, (type, BuiltinFunctionType)):
        return []
    return [vars(kind).get("__call__"), *gc.get_referents(value)]  # Such as a `partial`.

"""Who is on a GPU, by NVML's and the executors' word. The keys are those of --json."""

from __future__ import annotations

import os
import pwd
from pathlib import Path
from typing import Any

from gpu_arbiter.cli.cards import Card
from gpu_arbiter.cli.reservations import Reservation, plain

_MAX_DEPTH = 32


def occupancy(card: Card, reservations: list[Reservation]) -> dict[str, Any]:
    """Sizes are MiB, and ``None`` where they cannot be told."""
    reserved_bytes = sum(r.budget_bytes for r in reservations)
    strangers = _strangers(card, reservations)
    stranger_bytes = room_bytes = None
    if card.usable_bytes is not None and card.used_bytes is not None:
        # An executor that has yet to run a task does not keep its estimate up to date.
        named_bytes = sum(card.bytes_by_pid[pid] for pid in strangers)
        estimate_bytes = max([named_bytes, *(r.stranger_bytes for r in reservations)])
        most_bytes = card.used_bytes - sum(r.used_bytes for r in reservations)
        stranger_bytes = max(
            0, min(max(estimate_bytes, card.used_bytes - reserved_bytes), most_bytes)
        )
        room_bytes = max(0, card.usable_bytes - reserved_bytes - stranger_bytes)
    return {
        "uuid": card.uuid,
        "name": card.name,
        "exclusive": card.exclusive,
        "usable_mb": _mb(card.usable_bytes),
        "used_mb": _mb(card.used_bytes),
        "reserved_mb": _mb(reserved_bytes),
        "stranger_mb": _mb(stranger_bytes),
        "room_mb": _mb(room_bytes),
        "reservations": [
            {
                "application": r.application,
                "application_name": r.application_name,
                "executor": r.executor,
                "user": r.user,
                "pid": r.pid,
                "budget_mb": _mb(r.budget_bytes),
                "used_mb": _mb(r.used_bytes),
                "idle_mb": _mb(r.idle_bytes),
                "waiting_mb": _mb(r.waiting_bytes),
                "in_line": r.in_line,
            }
            for r in sorted(reservations, key=lambda r: (r.application, r.executor, r.pid))
        ],
        "strangers": [
            {
                "pid": pid,
                "command": plain(_proc(pid, "comm").strip()),
                "user": _user(pid),
                "used_mb": _mb(card.bytes_by_pid[pid]),
            }
            for pid in sorted(strangers, key=lambda pid: -card.bytes_by_pid[pid])
        ],
    }


def _strangers(card: Card, reservations: list[Reservation]) -> list[int]:
    """None, if some process cannot be traced and so may be an executor's."""
    lineages = {pid: _lineage(pid) for pid in card.bytes_by_pid}
    # In a container NVML may list the host's pids.
    traced = all(lineages.values())
    if any(not traced or r.pid_namespace != _pid_namespace() for r in reservations):
        return []
    jvms = {r.pid for r in reservations}
    return [pid for pid, lineage in lineages.items() if jvms.isdisjoint(lineage)]


def _mb(size_bytes: int | None) -> int | None:
    return None if size_bytes is None else size_bytes >> 20


def _lineage(pid: int) -> set[int]:
    """A process and its ancestors. Empty if /proc does not show it."""
    pids = set()
    for _ in range(_MAX_DEPTH):
        if not (fields := _proc(pid, "stat").rpartition(")")[2].split()):
            break
        pids.add(pid)
        pid = int(fields[1])
    return pids


def _user(pid: int) -> str:
    try:
        uid = os.stat(f"/proc/{pid}").st_uid
    except OSError:
        return ""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _pid_namespace() -> str:
    try:
        return os.readlink("/proc/self/ns/pid")
    except OSError:
        return ""


def _proc(pid: int, name: str) -> str:
    try:
        return Path(f"/proc/{pid}/{name}").read_text(errors="replace")
    except OSError:
        return ""

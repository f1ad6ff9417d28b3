"""Who is on a GPU, by the rules that a starting executor applies. The keys are those of --json."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from gpu_arbiter.cli.cards import Card
from gpu_arbiter.cli.reservations import Reservation, plain

_MAX_DEPTH = 32


def occupancy(card: Card, reservations: list[Reservation]) -> dict[str, Any]:
    """Sizes are MiB, and ``None`` where they cannot be told."""
    lineages = {pid: _lineage(pid) for pid in card.bytes_by_pid}
    # In a container NVML lists no pids, or the host's.
    traceable = bool(lineages) and all(lineages.values())
    strangers = dict(card.bytes_by_pid)
    least_bytes = most_bytes = 0
    rows = []
    for reservation in sorted(reservations, key=lambda r: (r.application, r.executor, r.pid)):
        used_bytes = 0 if card.used_bytes == 0 else None
        if traceable and reservation.pid_namespace == _pid_namespace():
            family = [pid for pid in strangers if reservation.pid in lineages[pid]]
            used_bytes = sum(map(strangers.pop, family))
        budget_bytes = reservation.budget_bytes
        known_bytes = None if used_bytes is None else min(used_bytes, budget_bytes)
        least_bytes += reservation.least_bytes if known_bytes is None else known_bytes
        most_bytes += budget_bytes if known_bytes is None else known_bytes
        rows.append(
            {
                "application": reservation.application,
                "application_name": reservation.application_name,
                "executor": reservation.executor,
                "pid": reservation.pid,
                "budget_mb": _mb(budget_bytes),
                "used_mb": _mb(used_bytes),
            }
        )

    reserved_bytes = sum(reservation.budget_bytes for reservation in reservations)
    stranger_bytes = room_bytes = None
    if card.usable_bytes is not None and card.used_bytes is not None:
        last_bytes = max((reservation.stranger_bytes for reservation in reservations), default=0)
        stranger_bytes = max(
            0, card.used_bytes - most_bytes, min(last_bytes, card.used_bytes - least_bytes)
        )
        room_bytes = max(0, card.usable_bytes - reserved_bytes - stranger_bytes)
    # A process that cannot be traced may be an executor's.
    if any(row["used_mb"] is None for row in rows):
        strangers = {}
    return {
        "uuid": card.uuid,
        "name": card.name,
        "exclusive": card.exclusive,
        "usable_mb": _mb(card.usable_bytes),
        "used_mb": _mb(card.used_bytes),
        "reserved_mb": _mb(reserved_bytes),
        "stranger_mb": _mb(stranger_bytes),
        "room_mb": _mb(room_bytes),
        "reservations": rows,
        "strangers": [
            {"pid": pid, "command": plain(_proc(pid, "comm").strip()), "used_mb": _mb(size)}
            for pid, size in sorted(strangers.items(), key=lambda item: -item[1])
        ],
    }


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

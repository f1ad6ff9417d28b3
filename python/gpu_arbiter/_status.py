"""What ``status(spark)`` returns."""

from __future__ import annotations

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Holder:
    """A Python worker that is charged for memory. It has no task while it is idle."""

    pid: int
    name: str
    task_id: int | None
    stage_id: int | None
    grant_mb: int
    held_mb: int
    charge_mb: int


@dataclass(frozen=True)
class Waiter:
    pid: int
    name: str
    task_id: int
    stage_id: int
    asked_mb: int
    wait_s: float


@dataclass(frozen=True)
class GpuStatus:
    """One executor's part of one GPU."""

    executor_id: str
    host: str
    name: str
    uuid: str | None
    budget_mb: int
    headroom_mb: int
    jvm_context_mb: int
    jvm_pool_mb: int
    jvm_uncapped: bool
    python_mb: int
    largest_lease_mb: int
    stranger_mb: int
    holders: tuple[Holder, ...]
    waiters: tuple[Waiter, ...]


@dataclass(frozen=True)
class Status:
    gpus: tuple[GpuStatus, ...]

    @classmethod
    def from_json(cls, text: str) -> Status:
        gpus = json.loads(text)
        for gpu in gpus:
            gpu["holders"] = tuple(Holder(**holder) for holder in gpu["holders"])
            gpu["waiters"] = tuple(Waiter(**waiter) for waiter in gpu["waiters"])
        return cls(tuple(GpuStatus(**gpu) for gpu in gpus))

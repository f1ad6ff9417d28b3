"""What ``status(spark)`` returns."""

from __future__ import annotations

import html
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, TypeVar

Record = TypeVar("Record")

_MAX_STAGES = 20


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
    why: str | None = None


class Use(NamedTuple):
    """Where a budget is now. With ``neighbour_mb`` the parts add up to it, or to more."""

    jvm_pool_mb: int
    contexts_mb: int
    leases_mb: int
    kept_mb: int
    strangers_mb: int
    free_mb: int
    headroom_mb: int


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
    use: Use
    jvm_extra_mb: int = 0
    lendable_mb: int = 0
    lent_mb: int = 0
    neighbour_mb: int = 0


@dataclass(frozen=True)
class LeaseStats:
    """What has happened under one name. ``error`` is the latest thing to have gone wrong."""

    name: str
    blocks: int
    asked_mb: int
    peak_mb: int
    wait_s: float
    suggested_mb: int | None
    refusals: int = 0
    ran_out: int = 0
    overruns: int = 0
    preemptions: int = 0
    reruns: int = 0
    error: str | None = None
    error_stage_id: int | None = None
    note: str | None = None


@dataclass(frozen=True)
class StageStats:
    """What has held up a stage that asked for leases.

    ``why`` is its waits' usual cause. ``retirements`` counts its workers closed for room.
    """

    stage_id: int
    wait_s: float
    preemptions: int
    reruns: int
    why: str | None = None
    retirements: int = 0


@dataclass(frozen=True)
class WaitingExecutor:
    """One that has not started, for want of room on its GPU. ``why`` says who holds that."""

    executor_id: str
    host: str
    why: str
    wait_s: float


@dataclass(frozen=True)
class Totals:
    """What all executors have done since the application started."""

    grants: int
    refusals: int
    recalls: int
    retirements: int
    preemptions: int
    wait_s: float
    loans: int = 0
    spilled_mb: int = 0
    rapids_wait_s: float = 0
    overdrafts: int = 0


@dataclass(frozen=True, repr=False)
class Status:
    """The application's GPUs and leases. It prints as tables, and a notebook renders them."""

    gpus: tuple[GpuStatus, ...]
    leases: tuple[LeaseStats, ...]
    totals: Totals
    observing: bool
    waiting_executors: tuple[WaitingExecutor, ...] = ()
    advice: str | None = None
    stages: tuple[StageStats, ...] = ()
    version: str | None = None

    @classmethod
    def from_json(cls, text: str) -> Status:
        report = json.loads(text)
        for gpu in report["gpus"]:
            gpu["holders"] = _records(Holder, gpu["holders"])
            gpu["waiters"] = _records(Waiter, gpu["waiters"])
            gpu["use"] = Use(*gpu["use"])
        (report["totals"],) = _records(Totals, [report["totals"]])
        lists = {"gpus": GpuStatus, "leases": LeaseStats, "stages": StageStats}
        for name, kind in {**lists, "waiting_executors": WaitingExecutor}.items():
            report[name] = _records(kind, report.get(name, []))
        return _records(cls, [report])[0]

    def __repr__(self) -> str:
        return "\n\n".join(
            [self._heading(), *(table.text() for table in self._tables()), *self._remarks()]
        )

    def _repr_html_(self) -> str:
        tables = (table.html() for table in self._tables())
        remarks = (f"<p>{html.escape(remark)}</p>" for remark in self._remarks())
        return "".join([f"<p>{self._heading()}</p>", *tables, *remarks])

    def _remarks(self) -> list[str]:
        """What is too long for a table."""
        remarks = [
            f"Executor {w.executor_id} on {w.host} has waited {w.wait_s} s for room. {w.why}"
            for w in self.waiting_executors
        ]
        for s in self.leases:
            stage = "" if s.error_stage_id is None else f" in stage {s.error_stage_id}"
            remarks += [f"Latest error of {s.name}{stage}: {s.error}"] if s.error else []
            remarks += [f"Suggested mb for {s.name}: {s.note}"] if s.note else []
        return remarks + ([self.advice] if self.advice else [])

    def _heading(self) -> str:
        mode = "mode=observe: nothing waits, is capped or is resized. " if self.observing else ""
        return mode + ("Sizes are MiB." if self.gpus else "No executor has reported a GPU.")

    def _tables(self) -> list[_Table]:
        gpus = _Table(
            "executor|host|GPU|budget|JVM pool|contexts|leases|kept|strangers|free|headroom"
        )
        loans = _Table("lent by RAPIDS|loans|spilled for them|RAPIDS waited s")
        neighbours = _Table("executor|held by other executors")
        holders = _Table("holder|executor|pid|stage|task|grant|held|charge")
        waiters = _Table("waiter|executor|pid|stage|task|asked|waited s|why")
        leases = _Table("lease|blocks|asked|peak|waited s|suggested mb")
        mishaps = _Table("lease|refused|ran out|overran|preempted|run again")
        stages = _Table("stage|waited s|preempted|run again|workers closed|why it waited")
        for stage in self.stages[:_MAX_STAGES]:
            kills = stage.preemptions, stage.reruns
            stages.add(stage.stage_id, stage.wait_s, *kills, stage.retirements, stage.why)
        for gpu in self.gpus:
            executor, use = gpu.executor_id, gpu.use
            pool = f"{use.jvm_pool_mb} (uncapped)" if gpu.jvm_uncapped else use.jvm_pool_mb
            gpus.add(executor, gpu.host, gpu.name, gpu.budget_mb, pool, *use[1:])
            if gpu.neighbour_mb:
                neighbours.add(executor, gpu.neighbour_mb)
            for h in gpu.holders:
                sizes = h.grant_mb, h.held_mb, h.charge_mb
                holders.add(h.name, executor, h.pid, h.stage_id, h.task_id, *sizes)
            for w in gpu.waiters:
                wait = w.asked_mb, w.wait_s, w.why
                waiters.add(w.name, executor, w.pid, w.stage_id, w.task_id, *wait)
        for s in self.leases:
            leases.add(s.name, s.blocks, s.asked_mb, s.peak_mb, s.wait_s, s.suggested_mb)
            if s.error:
                mishaps.add(s.name, s.refusals, s.ran_out, s.overruns, s.preemptions, s.reruns)
        if lending := [gpu for gpu in self.gpus if gpu.lendable_mb]:
            lent_mb, totals = sum(gpu.lent_mb for gpu in lending), self.totals
            loans.add(lent_mb, totals.loans, totals.spilled_mb, totals.rapids_wait_s)
        tables = gpus, neighbours, loans, holders, waiters, stages, leases, mishaps
        return [table for table in tables if table.rows]


def _records(kind: type[Record], items: Sequence[dict[str, Any]]) -> tuple[Record, ...]:
    """The JSON has further fields, for the tab, and leaves out some that are 0."""
    names = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return tuple(kind(**{name: item[name] for name in item.keys() & names}) for item in items)


class _Table:
    def __init__(self, headings: str) -> None:
        self.headings = headings.split("|")
        self.rows: list[list[str]] = []

    def add(self, *cells: object) -> None:
        self.rows.append(["-" if cell is None else str(cell) for cell in cells])

    def text(self) -> str:
        lines = [self.headings, *self.rows]
        first, *rest = (max(map(len, column)) for column in zip(*lines))
        return "\n".join(
            "  ".join([line[0].ljust(first), *map(str.rjust, line[1:], rest)]) for line in lines
        )

    def html(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(row("td", cells) for cells in self.rows)
        return f"<table><thead>{row('th', self.headings)}</thead><tbody>{body}</tbody></table>"

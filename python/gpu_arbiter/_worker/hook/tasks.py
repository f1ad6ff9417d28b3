"""Follows PySpark's worker: where a task starts, where each batch ends, and how the task ends."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from gpu_arbiter._foreign import ignoring
from gpu_arbiter._libraries import load, rebind
from gpu_arbiter._worker import task
from gpu_arbiter._worker.hook import state, tell_executor, work

_wrapped = False

# The running task's ticket, if it is to take automatic leases, and the UDFs that it has read.
_ticket: task.Ticket | None = None
_udfs: list[object] = []


def watch(accumulators: Any) -> None:
    registry = accumulators._accumulatorRegistry
    rebind("pyspark", "_accumulatorRegistry", registry, _Registry(registry))


class _Registry(dict):  # type: ignore[type-arg]
    """A worker clears this after it has filled the ``TaskContext``, and before it reads the UDF."""

    def clear(self) -> None:
        super().clear()
        with ignoring(Exception) as fault:
            # The worker's module is `__main__` where there is no daemon, so no import shows it.
            _start_task(sys._getframe(1).f_globals)
        if fault.text:
            state.fail(f"this release of PySpark lacks what the start-up hook needs: {fault.text}")


def _start_task(worker: dict[str, Any]) -> None:
    global _ticket, _wrapped
    context = task.current_context()
    if not _wrapped:
        tell_executor("ran")
    _udfs.clear()
    if context is None or state.failed:  # Planning a data source, for one, is no task.
        return
    if not _wrapped:
        _follow(worker)
        _wrapped = True
    ticket = context.getLocalProperty(task.TICKET_PROPERTY) and task.current_ticket()
    if state.worker_pid == os.getpid() and ticket != _ticket:  # Spark 3 comes here twice a task.
        raise LookupError("it did not see the last task end")
    _ticket = ticket if ticket and ticket.auto else None
    if _ticket is None:
        os.environ.pop(state.PARENT_VARIABLE, None)
    else:
        state.worker_pid = os.getpid()
        os.environ[state.PARENT_VARIABLE] = str(state.worker_pid)
        _tell_lease("expect_use")


def _follow(worker: dict[str, Any]) -> None:
    """From 4.1 a context manager surrounds the task's work. Before, only a profiler can."""
    read = worker["read_command"]

    def read_and_note(*args: Any) -> Any:
        command = read(*args)
        _udfs.append(command[0] if isinstance(command, tuple) else command)
        return command

    worker["read_command"] = read_and_note
    if capture := worker.get("capture_outputs"):
        worker["capture_outputs"] = lambda: _Run(sys._getframe(1).f_locals, capture())
    else:
        for name in worker.keys() & {"read_command", "read_udfs", "read_udtf"}:
            worker[name] = functools.partial(_read_and_profile, worker[name])


def _read_and_profile(read: Callable[..., Any], *args: Any) -> Any:
    command = read(*args)
    if not isinstance(command, tuple) or len(command) != 4:  # It read one of the task's UDFs.
        return command
    function, profiler, deserializer, serializer = command
    return function, _Run({"serializer": serializer}, profiler), deserializer, serializer


class _Run:
    """Surrounds all of a task's work, in place of PySpark's context manager or profiler."""

    def __init__(self, variables: Mapping[str, Any], replaced: Any) -> None:
        self._replaced = replaced
        self._at_start = False
        with state.guarded():
            udfs, _udfs[:] = tuple(_udfs), []
            self._at_start = _ticket is not None and work.announce(_ticket, udfs)
            serializer = variables["serializer"]
            if any(kind.__name__ == "ArrowStreamSerializer" for kind in type(serializer).__mro__):
                dump = serializer.dump_stream
                serializer.dump_stream = lambda batches, stream: dump(_resting(batches), stream)

    def __enter__(self) -> None:
        self._start()
        self._replaced.__enter__()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._replaced.__exit__(kind, error, traceback)
        _end_task(error)

    def profile(self, process: Callable[[], None]) -> None:
        try:
            self._start()
            self._replaced.profile(process) if self._replaced else process()
        except BaseException as error:
            _end_task(error)
            raise
        _end_task(None)

    def _start(self) -> None:
        hook = None
        if self._at_start:
            with state.guarded():
                hook = load("_worker.hook.lease").hook
        if hook:
            hook.use("auto")


def _resting(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        _tell_lease("end_batch")
        yield batch


def _end_task(error: BaseException | None) -> None:
    state.worker_pid = None
    _tell_lease("close", error)
    if _ticket is not None:
        with state.guarded():
            work.announce_failure(_ticket, error) if error else work.announce_cards(_ticket)
    if error:
        _hide_our_frames(error)


def _tell_lease(event: str, *args: object) -> None:
    if hook := state.leasing():
        with state.guarded():
            getattr(hook, event)(*args)


def _hide_our_frames(error: BaseException) -> None:
    """Spark shows a traceback from its first frame that is not PySpark's."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        if entry.tb_frame.f_globals is not globals():
            entries.append(entry)
        entry = entry.tb_next
    for entry, following in zip(entries, [*entries[1:], None]):
        entry.tb_next = following
    error.__traceback__ = entries[0] if entries else None

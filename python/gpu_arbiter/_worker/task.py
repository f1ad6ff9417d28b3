"""What this process can tell about the Spark task that it is running."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from gpu_arbiter._errors import ArbiterUnavailableError
from gpu_arbiter._foreign import ignoring
from gpu_arbiter._libraries import when_imported
from gpu_arbiter._worker.connection import PROTOCOL, call

TICKET_PROPERTY = "gpuArbiter.ticket"
_FOLDER_VARIABLE = "GPU_ARBITER_FOLDER"
ANSWER_TIMEOUT_S = 30

# Spark has run a task in this very process, or in the one from which it was forked.
_has_had_context = False
_childs_ticket: Ticket | None = None


class Ticket(NamedTuple):
    """How a task reaches its GPU's arbiter, or why it has no GPU."""

    mode: str | None
    no_gpu: str | None
    port: int
    token: str
    uuid: str | None
    ordinal: int | None
    visible_devices: str | None
    ranks: int | None = None
    auto: bool | None = None
    follows: bool | None = None
    cards: dict[str, int] | None = None

    def __repr__(self) -> str:
        # Tracebacks can show local variables, and the token must stay out of logs.
        return f"Ticket(port={self.port}, uuid={self.uuid})"


def current_ticket() -> Ticket | None:
    """The ticket of the task that this process runs or is a child of, or ``None``."""
    global _has_had_context
    if _childs_ticket is not None:
        return _childs_ticket
    context = current_context()
    try:
        text = context and context.getLocalProperty(TICKET_PROPERTY)
    except AttributeError:  # A recall can find the next task's context half built.
        return None
    if context:
        _has_had_context = True
        return _parse(text)
    return None if _has_had_context else ask_executor_for_ticket()


def executor_address() -> Any:
    """``None`` unless an executor of this user, that still runs, started this process."""
    if _FOLDER_VARIABLE in os.environ:
        path = os.path.join(os.environ[_FOLDER_VARIABLE], "executor.json")
        with ignoring(OSError), open(path) as file:
            return json.load(file)
    return None


def ask_executor_for_ticket() -> Ticket | None:
    """For a worker's child process: the ticket of the task that its worker is running now."""
    global _childs_ticket
    if (address := executor_address()) is None:
        return None
    question = {"type": "whose", "secret": address["secret"], "pid": os.getpid()}
    answer = call(address["port"], question, ANSWER_TIMEOUT_S)
    if answer["type"] == "goodbye":
        raise ArbiterUnavailableError(
            "The executor that started this process does not say which task it belongs to: "
            f"{answer['message']}. See the executor's log."
        )
    if answer["text"] is None:
        return None
    _childs_ticket = _parse(answer["text"])
    return _childs_ticket


@functools.lru_cache(maxsize=1)
def _parse(text: str | None) -> Ticket:
    if text is None:
        raise ArbiterUnavailableError(
            "This task's executor is not serving leases. Put the jar that `gpu-arbiter jar` prints "
            "in --jars and gpuarbiter.GpuArbiterPlugin first in spark.plugins, or build the "
            "session with gpu_arbiter.configure(). If you have, the driver's log says what failed."
        )
    fields = json.loads(text)
    if fields["protocol"] != PROTOCOL:
        raise ArbiterUnavailableError(
            f"The Python client in {os.path.dirname(__file__)} speaks protocol {PROTOCOL}, but the "
            f"jar speaks {fields['protocol']}. Use the jar that `gpu-arbiter jar` prints, and "
            "remove other versions of spark-gpu-arbiter from the workers."
        )
    keys = ("mode", "noGpu", "port", "token", "uuid", "ordinal", "visibleDevices", "ranks", "auto")
    return Ticket(*map(fields.get, (*keys, "follows", "cards")))


def current_context() -> Any:
    """PySpark's ``TaskContext``, or ``None``."""
    module = sys.modules.get("pyspark.taskcontext")
    return module and module.TaskContext.get()


def when_it_ends(callback: Callable[[], None]) -> None:
    """PySpark clears the ``TaskContext`` after each task that succeeds. Otherwise it exits."""

    def watch(module: Any) -> None:
        set_context = module.TaskContext._setTaskContext.__func__

        def set_and_tell(kind: type, context: object) -> None:
            set_context(kind, context)
            if context is None and kind is module.TaskContext:
                callback()

        module.TaskContext._setTaskContext = classmethod(set_and_tell)

    when_imported("pyspark.taskcontext", watch)


def stage_id() -> int | None:
    context = current_context()
    return context.stageId() if context else None


def spark_is_running() -> bool:
    """Whether this process is a Spark driver or worker."""
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    driver = getattr(context, "_active_spark_context", None) is not None
    return driver or "PYTHON_WORKER_FACTORY_SECRET" in os.environ

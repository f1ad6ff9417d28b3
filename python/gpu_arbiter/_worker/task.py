"""What this process can tell about the Spark task that it is running."""

from __future__ import annotations

import functools
import json
import os
import sys
from typing import NamedTuple

from gpu_arbiter._errors import ArbiterUnavailableError
from gpu_arbiter._worker.connection import PROTOCOL

_TICKET_PROPERTY = "gpuArbiter.ticket"


class Ticket(NamedTuple):
    """How a task reaches its GPU's arbiter, or why it has no GPU."""

    mode: str | None
    no_gpu: str | None
    port: int
    token: str
    uuid: str | None
    ordinal: int | None
    visible_devices: str | None

    def __repr__(self) -> str:
        # Tracebacks can show local variables, and the token must stay out of logs.
        return f"Ticket(port={self.port}, uuid={self.uuid})"


def current_ticket() -> Ticket | None:
    """The running task's ticket, or ``None`` outside a task."""
    module = sys.modules.get("pyspark.taskcontext")
    context = module and module.TaskContext.get()
    try:
        text = context and context.getLocalProperty(_TICKET_PROPERTY)
    except AttributeError:  # A recall can find the next task's context half built.
        return None
    return _parse(text) if context else None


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
    keys = ("mode", "noGpu", "port", "token", "uuid", "ordinal", "visibleDevices")
    return Ticket(*map(fields.get, keys))


def stage_id() -> int | None:
    module = sys.modules.get("pyspark.taskcontext")
    context = module and module.TaskContext.get()
    return context.stageId() if context else None


def spark_is_running() -> bool:
    """Whether this process is a Spark driver or worker."""
    context = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    driver = getattr(context, "_active_spark_context", None) is not None
    return driver or "PYTHON_WORKER_FACTORY_SECRET" in os.environ

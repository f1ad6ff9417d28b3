"""Where Spark has assigned no GPU, an unasked lease follows the job to the card that it uses."""

from __future__ import annotations

import functools
import os

from gpu_arbiter import _cuda
from gpu_arbiter._errors import ArbiterUnavailableError, NoGpuError
from gpu_arbiter._worker import task
from gpu_arbiter._worker.connection import call
from gpu_arbiter._worker.task import Ticket

# The port on which the executor serves each card that this process has used, by UUID.
_ports: dict[str, int] = {}

# The card that it last allocated on, or that its task is to lease on at once.
latest_uuid: str | None = None


def follows(ticket: Ticket | None) -> bool:
    """RAPIDS's own daemon shows its workers only RAPIDS's card."""
    return bool(ticket and ticket.follows) and "RAPIDS_PYTHON_ENABLED" not in os.environ


def uuids() -> list[str]:
    """By ordinal. It starts no CUDA."""
    return _uuids(os.environ.get("CUDA_VISIBLE_DEVICES"))


@functools.cache
def _uuids(_visible_devices: str | None) -> list[str]:
    return _cuda.uuids()


def card_in_use(allocating: bool) -> str:
    """Only an allocation shows where the thread works. Until then it is where it last did."""
    global latest_uuid
    if not (visible := uuids()):
        raise NoGpuError("CUDA finds no GPU")
    if allocating or latest_uuid not in visible:
        latest_uuid = visible[_cuda.current_ordinal()]
    assert latest_uuid
    return latest_uuid


def cards_with_contexts() -> list[str]:
    if not _cuda.has_started():
        return []
    return [uuid for ordinal, uuid in enumerate(uuids()) if _cuda.has_context(ordinal)]


def ticket_for(ticket: Ticket, uuid: str) -> Ticket:
    """The executor starts a ledger for that card if it has none."""
    if uuid not in _ports:
        if (address := task.executor_address()) is None:
            raise ArbiterUnavailableError("The executor's folder has gone.")
        question = {"type": "open", "secret": address["secret"], "uuid": uuid}
        answer = call(address["port"], question, task.ANSWER_TIMEOUT_S)
        if answer["type"] == "goodbye":
            raise ArbiterUnavailableError(f"{uuid} cannot be served: {answer['message']}.")
        if answer["port"] is None:
            raise NoGpuError(answer["message"])
        _ports[uuid] = answer["port"]
    return ticket._replace(port=_ports[uuid], uuid=uuid, ordinal=None, no_gpu=None)

"""The models that ``predict_batch_udf`` has loaded in this worker, and when they are dropped."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any

from gpu_arbiter._worker import task

# As many as Spark's own cache holds.
_CAPACITY = 3


class Slot:
    """One UDF's place. It outlives the task; the model in it can be dropped and loaded again."""

    def __init__(self) -> None:
        self.model: Callable[..., Any] | None = None
        # Whether the cap saw the model's memory, and so will raise if it is in the way.
        self.counted = False
        self.stage_id: int | None = None
        self.task_id: int | None = None


# The most recently used is last.
_slots: dict[str, Slot] = {}

# How many times models have been dropped, by any thread.
drops = 0


def slot_for(key: str) -> Slot:
    """The UDF's slot, marked as in use by the running task."""
    slot = _slots.pop(key) if key in _slots else Slot()
    slot.stage_id, slot.task_id = _running()
    _slots[key] = slot
    for old_key, old in list(_slots.items())[:-_CAPACITY]:
        if old.task_id != slot.task_id:
            old.model = None
            del _slots[old_key]
    return slot


def drop_those_of_other_tasks(*, counted_too: bool = True) -> None:
    _, task_id = _running()
    _drop(lambda slot: slot.task_id != task_id and (counted_too or not slot.counted))


def drop_unless_predicting() -> None:
    """A lease for other work has no use for the models, and would be charged for them."""
    if _slots and all(slot.task_id != _running()[1] for slot in list(_slots.values())):
        drop_those_of_other_tasks()


def has_those_of_other_stages() -> bool:
    return bool(_slots and _loaded(_is_of_other_stage))


def drop_those_of_other_stages() -> None:
    _drop(_is_of_other_stage)


def _is_of_other_stage(slot: Slot) -> bool:
    """For a recall. Between tasks nothing is dropped: the executor retires an idle worker."""
    return _running()[0] not in (None, slot.stage_id)


def _loaded(wanted: Callable[[Slot], bool]) -> list[Slot]:
    return [slot for slot in list(_slots.values()) if slot.model is not None and wanted(slot)]


def _drop(unwanted: Callable[[Slot], bool]) -> None:
    """Never inside the boundary, since it collects garbage."""
    global drops
    slots = _loaded(unwanted)
    if slots:
        drops += 1
        for slot in slots:
            slot.model = None
        gc.collect()


def _running() -> tuple[int | None, int | None]:
    context = task.current_context()
    return (context.stageId(), context.taskAttemptId()) if context else (None, None)

"""Jobs that Spark gives no GPU are protected on the card that they really use."""

import time

import pytest

from simgpu import Card
from support.sessions import gpu_status, run_tasks
from support.work import MIB, Native, allocate, eventually


def on_card(library, ordinal, mb):
    if library == "torch":
        import torch

        return torch.empty(mb * MIB, dtype=torch.uint8, device=f"cuda:{ordinal}")
    import cupy

    cupy.cuda.Device(ordinal).use()
    return allocate(mb) if library == "cupy" else Native(mb, "out of memory")


@pytest.mark.parametrize(
    "library, ordinal", [("cupy", 0), ("cupy", 1), ("torch", 0), ("torch", 1), ("native", 1)]
)
def test_tasks_take_turns_on_the_card_that_they_use(rescued, sessions, library, ordinal):
    def task(n):
        array = on_card(library, ordinal, 9000)
        time.sleep(1.5)
        return n + bool(array is None)

    # The stranger makes the executor choose the second card for itself.
    imports = "torch" if library == "torch" else "cupy"
    options = {"cards": [Card(), Card()], "stranger_mb": 1000 * (1 - ordinal), "imports": imports}
    assert rescued(slots=2, **options)(lambda spark: run_tasks(spark, 4, task)) == [0, 1, 2, 3]
    assert sessions.host.peak_mb(1 - ordinal) == 0


def test_under_an_amount_of_0_they_take_turns_too(sessions):
    def task(n):
        array = allocate(9000)
        time.sleep(1)
        return n + bool(array is None)

    conf = {"spark.executor.resource.gpu.amount": "0"}
    spark = sessions.start("local-cluster[1,2,1024]", conf=conf, autoLease="true")
    assert run_tasks(spark, 2, lambda n: n) == [0, 1]
    assert "GPU memory on executor" not in sessions.log()
    assert run_tasks(spark, 4, task) == [0, 1, 2, 3]
    assert eventually(lambda: gpu_status(spark).holders)
    assert sessions.host.failed_allocations() == 0

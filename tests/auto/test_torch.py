"""Automatic leases with PyTorch's real CUDA build."""

import multiprocessing
import time

import pytest

from auto.jobs import attempt, batches, lease, lease_row
from integrations.tensors import allocate, needs_torch
from support.sessions import run_tasks
from support.work import most_at_once

pytestmark = needs_torch

WITH_TORCH = {"spark.python.daemon.module": "auto.torch_daemon"}


@pytest.mark.parametrize("edited", [False, True])
def test_a_task_that_passes_its_estimate_runs_again_uncounted(start, sessions, edited):
    spark = start(1, conf=WITH_TORCH, autoLease=str(not edited))

    def score(_):
        allocate(3000, "torch")
        return attempt(), lease()

    if edited:
        from gpu_arbiter import gpu_lease

        score = gpu_lease("auto")(score)

    first, *_, last = run_tasks(spark, 4, score)
    assert first == (1, ("score", 4096))
    assert last == (0, ("score", 3750))  # From what the first one used.
    assert sessions.host.failed_allocations() == 0


def test_other_errors_count_as_usual_and_re_runs_end_at_the_largest_lease(start, sessions):
    spark = start(1, conf=WITH_TORCH)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        run_tasks(spark, 1, lambda _: allocate(10, "torch").numel() / attempt())
    assert "run again" not in sessions.log()
    with pytest.raises(Exception, match="(?s)CUDA out of memory.*automatic GPU lease .* 7400 MiB"):
        run_tasks(spark, 1, lambda _: allocate(9000, "torch").numel())
    assert sessions.log().count("can be larger. It will run again.") == 2


def test_an_error_that_is_caught_or_is_a_childs_brings_a_re_run_too(start):
    def forgiving(_):
        try:
            return allocate(3000, "torch").numel() >> 20
        except RuntimeError:
            return None

    def parent(_):
        child = multiprocessing.get_context("fork").Process(target=allocate, args=(3000, "torch"))
        child.start()
        child.join()
        return child.exitcode, attempt()

    assert run_tasks(start(1, conf=WITH_TORCH), 1, forgiving) == [3000]
    assert run_tasks(start(1, conf=WITH_TORCH), 1, parent) == [(0, 1)]


def test_batch_inference_waits_for_room_and_work_on_the_cpu_takes_none(start, sessions):
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import DoubleType

    def on_cpu(_):
        import torch

        return torch.ones(2).sum().item(), lease()

    def load():
        import numpy

        model = allocate(1000, "torch")

        def predict(ids):
            batch, began = allocate(800, "torch"), time.time()
            time.sleep(0.3)
            return numpy.full(len(ids), began + 0 * (model.numel() + batch.numel()))

        return predict

    spark = start(4, conf=WITH_TORCH)
    assert run_tasks(spark, 1, on_cpu) == [(2, None)]
    predict = predict_batch_udf(load, return_type=DoubleType(), batch_size=1)
    rows = batches(spark, 6, 3).select(predict("id")).collect()
    assert len(rows) == 18 and most_at_once([(row[0], row[0] + 0.3) for row in rows]) <= 3
    assert sessions.host.failed_allocations() == 0


@pytest.mark.parametrize("edited", [False, True])
def test_torch_distributors_child_leases_as_part_of_its_task(sessions, tmp_path, edited):
    from pyspark.ml.torch.distributor import TorchDistributor

    script = tmp_path / "gpus.sh"
    script.write_text("""#!/bin/sh\necho '{"name": "gpu", "addresses": ["0"]}'\n""")
    script.chmod(0o755)

    def train():
        import contextlib
        import sys

        import torch

        if edited:
            from gpu_arbiter import gpu_lease
        with gpu_lease(3000) if edited else contextlib.nullcontext():
            torch.empty(3000 << 20, dtype=torch.uint8, device="cuda")
            held = sys.modules["gpu_arbiter"].current_lease()
            return held.name, held.mb

    conf = {
        "spark.worker.resource.gpu.amount": "1",
        "spark.worker.resource.gpu.discoveryScript": str(script),
        "spark.executor.resource.gpu.amount": "1",
        "spark.task.resource.gpu.amount": "1",
        "spark.executorEnv.GLOO_SOCKET_IFNAME": "lo",
    }
    spark = sessions.start("local-cluster[1,1,1024]", conf=conf, autoLease=str(not edited))
    result = TorchDistributor(num_processes=1, local_mode=False, use_gpu=True).run(train)
    assert result == ("train", 3000 if edited else 15360 - 388 - 512 - 600)
    assert lease_row(spark, "train").blocks == 1

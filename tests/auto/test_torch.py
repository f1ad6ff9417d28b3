"""Automatic leases with PyTorch's real CUDA build."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest

from auto.jobs import attempt, batches, lease, lease_row
from gpu_arbiter import LeaseTimeoutError, gpu_lease
from integrations.tensors import allocate, needs_torch, refused
from support import cudnn
from support.sessions import in_background, run_tasks
from support.work import eventually, most_at_once
from unedited.parts import scripted_tensor

pytestmark = needs_torch

WITH_TORCH = {"spark.python.daemon.module": "auto.torch_daemon"}


def largest_workspace_bytes():
    """Calls the allocator's virtual `cacheInfo`, which only cuDNN's callers do."""
    import torch

    from gpu_arbiter._allocators import native
    from gpu_arbiter._allocators import torch_patch as patch

    library = ctypes.CDLL(torch._C.__file__)
    method = native.address(library[f"_Z{patch._EXPORTED}9cacheInfoEaPm"])
    slot = list(patch._exported_table(library)).index(method) - 2
    allocator = ctypes.c_void_p.in_dll(library, patch._CURRENT_ALLOCATOR)
    table = ctypes.cast(allocator, ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p)))[0]
    largest = ctypes.c_size_t()
    ctypes.CFUNCTYPE(None)(table[slot])(allocator, ctypes.c_int8(0), ctypes.byref(largest))
    return largest.value


@pytest.mark.parametrize("edited", [False, True])
def test_an_allocation_waits_while_its_lease_grows(start, sessions, edited):
    spark = start(2, conf=WITH_TORCH, autoLease=str(not edited))

    def score(_):
        tensor, began = allocate(4500, "torch"), time.time()
        time.sleep(0.5)
        return began, time.time(), attempt(), lease()[0], tensor.numel() >> 20

    results = run_tasks(spark, 4, gpu_lease("auto")(score) if edited else score)
    assert {result[2:] for result in results} == {(0, "score", 4500)}
    assert most_at_once([result[:2] for result in results]) == 1
    assert sessions.host.failed_allocations() == 0


@pytest.mark.parametrize(
    "settings",
    ["", "expandable_segments:True", "roundup_power2_divisions:1", "backend:cudaMallocAsync"],
)
def test_it_grows_under_each_allocator_and_in_threads(start, sessions, settings):
    def task(_):
        kept = [allocate(mb, "torch") for mb in (1, 3, 70, 1100, 2100)]
        with ThreadPoolExecutor(4) as pool:
            sizes = list(
                pool.map(lambda n: allocate(1 + n * 37 % 200, "torch").numel(), range(200))
            )
        return len(kept), len(sizes)

    conf = WITH_TORCH | {"spark.executorEnv.PYTORCH_CUDA_ALLOC_CONF": settings}
    assert run_tasks(start(1, conf=conf), 2, task) == [(5, 200)] * 2
    assert sessions.host.failed_allocations() == 0


def test_torchscript_that_starts_cuda_by_itself_takes_a_lease(start):
    def score(_):
        return scripted_tensor(3000).numel() and lease()[1]

    assert run_tasks(start(1, conf=WITH_TORCH), 1, score)[0] >= 3000


def test_it_grows_inside_a_graph_capture_and_inside_compiled_code(start):
    def task(_):
        import torch

        source, graph = torch.tensor([1, 2, 3]).cuda(), torch.cuda.CUDAGraph()
        # Older releases launch a kernel to start a capture.
        captures = torch.__version__ >= "2.14"
        with torch.cuda.graph(graph) if captures else contextlib.nullcontext():
            kept, result = allocate(2000, "torch"), torch.empty_like(source).copy_(source)
        if captures:
            graph.replay()

        @torch.compile(backend="eager")
        def compiled(tensor):
            return torch.empty(3000 << 20, dtype=torch.uint8, device=tensor.device)

        return result.tolist(), (compiled(source).numel() + kept.numel()) >> 20

    assert run_tasks(start(1, conf=WITH_TORCH), 1, task) == [([1, 2, 3], 5000)]


@pytest.mark.parametrize("patched", ["1", "0"])
def test_a_release_between_the_graphs_of_compiled_code_does_no_harm(start, sessions, patched):
    def task(_):
        import torch

        @torch._dynamo.disable
        def release():
            with gpu_lease(100):
                pass

        @torch.compile(backend="eager")
        def compiled(tensor):
            for _ in range(3):
                release()
                tensor = torch.empty_like(tensor)
            return tensor

        return compiled(allocate(10, "torch")).numel() >> 20, bool(lease())

    conf = WITH_TORCH | {"spark.executorEnv.GPU_ARBITER_PATCH_TORCH": patched}
    assert run_tasks(start(1, conf=conf), 1, task) == [(10, True)]
    assert "Automatic leases" not in sessions.log()


def test_a_wait_that_times_out_raises_the_leases_error(start, neighbour):
    def task(_):
        with gpu_lease("auto", timeout=1), pytest.raises(LeaseTimeoutError):
            allocate(3000, "torch")

    spark = start(2, conf=WITH_TORCH, autoLease="false")
    with neighbour(spark, 5000):
        run_tasks(spark, 1, task)


def test_the_jobs_own_alarm_ends_a_wait_and_leaves_the_hook_on(start, sessions, neighbour):
    def task(_):
        def ring(*_):
            raise TimeoutError

        allocate(10, "torch")
        signal.signal(signal.SIGALRM, ring)
        signal.alarm(1)
        with pytest.raises(TimeoutError):
            allocate(3000, "torch")
        return allocate(100, "torch").numel() and bool(lease())

    spark = start(2, conf=WITH_TORCH)
    with neighbour(spark, 5000):
        assert run_tasks(spark, 1, task) == [True]
    assert "Automatic leases" not in sessions.log()


def test_a_search_for_a_workspace_waits_for_nobody_and_gives_way(
    start, sessions, signals, tmp_path
):
    """As cuDNN's benchmark does, it takes the largest workspace that PyTorch offers."""

    def neighbour(_):
        with gpu_lease(3000):
            signals.set("held")
            signals.wait("searched")
            with gpu_lease(3000, timeout=30):
                signals.set("done")

    def searcher(_):
        allocate(10, "torch")
        mb = cudnn.convolve(library, (largest_workspace_bytes() >> 20) - 50)
        signals.set("searched")
        signals.wait("done")
        return mb

    spark, library = start(2, conf=WITH_TORCH), cudnn.build(tmp_path)
    job = in_background(run_tasks, spark, 1, neighbour)
    signals.wait("held")
    assert 3700 < run_tasks(spark, 1, searcher)[0] <= 8000 - 2 * 600 - 3000
    job.result(30)
    assert "preempted" not in sessions.log()


def test_answering_recalls_does_not_pass_for_work(start, signals):
    def sleeper(_):
        with gpu_lease(5000):
            kept = allocate(5000, "torch")
            signals.set("held")
            time.sleep(14)  # Longer than it takes PyTorch's answers to use 50 ms.
            return kept.numel()

    def waiter(_):
        with pytest.raises(LeaseTimeoutError, match="no holder worked"), gpu_lease(5000):
            pass

    spark = start(2, conf=WITH_TORCH, stallTimeout="11s")
    job = in_background(run_tasks, spark, 1, sleeper)
    signals.wait("held")
    run_tasks(spark, 1, waiter)
    job.result(30)


def test_an_error_names_its_one_cause_and_brings_no_re_run(start, sessions):
    def limited(_):
        import torch

        refused(20000, "torch"), refused(1 << 35, "torch")
        torch.cuda.set_per_process_memory_fraction(0.1)
        allocate(1000, "torch")

    spark = start(1, conf=WITH_TORCH)
    with pytest.raises(Exception, match="ZeroDivisionError"):
        run_tasks(spark, 1, lambda _: allocate(10, "torch").numel() / attempt())
    with pytest.raises(Exception, match="a limit that the job had set in the library"):
        run_tasks(spark, 1, limited)
    story = "(?s)CUDA out of memory.*asked for 12500 MiB on .* more than the GPU.*Hold less"
    with pytest.raises(Exception, match=story) as caught:
        run_tasks(spark, 1, lambda _: allocate(12500, "torch").numel())
    assert "of 1 MiB" not in str(caught.value) and "run again" not in sessions.log()
    assert "Automatic leases" not in sessions.log()


def test_a_child_grows_too(start):
    def parent(_):
        child = multiprocessing.get_context("fork").Process(target=allocate, args=(3000, "torch"))
        child.start()
        child.join()
        return child.exitcode, attempt()

    assert run_tasks(start(1, conf=WITH_TORCH), 1, parent) == [(0, 0)]


@pytest.mark.parametrize("obstacle", ["the setting", "a missing symbol", "the self-test"])
def test_where_it_cannot_be_patched_it_is_measured_with_one_warning(start, sessions, obstacle):
    def sabotage():
        from gpu_arbiter._allocators import torch_patch

        if obstacle == "the setting":
            os.environ["GPU_ARBITER_PATCH_TORCH"] = "0"
        elif obstacle == "a missing symbol":
            torch_patch._METHODS["allocate"] = "6renamed"
        else:
            torch_patch._SELF_TEST_BYTES = 0

    def task(_):
        sabotage()
        with warnings.catch_warnings(record=True) as caught, gpu_lease("auto") as held:
            tensor, began = allocate(4000, "torch"), time.time()
            time.sleep(1.2)
            span, enforced = (began, time.time()), held.enforced
            del tensor
        said = [str(one.message) for one in caught if "cannot cap torch" in str(one.message)]
        return span, enforced, os.getpid(), said

    results = run_tasks(start(2, conf=WITH_TORCH, autoLease="false"), 3, task)
    spans, enforced, pids, said = zip(*results)
    assert most_at_once(spans) == 1 and set(enforced) == {()}
    assert len(sum(said, [])) == len(set(pids)) and "only measure it" in sum(said, [])[0]
    assert sessions.host.failed_allocations() == 0


def test_unedited_tasks_take_turns_without_the_patch_and_a_size_is_still_hard(start, sessions):
    def score(_):
        tensor, began = allocate(4000, "torch"), time.time()
        time.sleep(1.2)
        return began, time.time(), tensor.numel() and lease()[0]

    def sized(_):
        with gpu_lease(1000) as held:
            refused(1100, "torch")
            return held.enforced

    spark = start(2, conf=WITH_TORCH | {"spark.executorEnv.GPU_ARBITER_PATCH_TORCH": "0"})
    results = run_tasks(spark, 4, score)
    assert most_at_once([result[:2] for result in results]) == 1
    assert {result[2] for result in results} == {"score"}
    assert run_tasks(spark, 1, sized) == [("torch",)]
    assert sessions.host.failed_allocations() == 0


def test_observe_measures_each_task_and_caps_nothing(start):
    def score(n):
        return allocate(2000 - 500 * n, "torch").numel()

    spark = start(1, conf=WITH_TORCH, mode="observe")
    run_tasks(spark, 3, score)
    eventually(lambda: lease_row(spark, "score").blocks == 3)
    assert lease_row(spark, "score").peak_mb >= 2000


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
    assert "failing on" not in sessions.log()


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
    assert result == ("train", 3000 if edited else 4500)  # It has half as much again to spare.
    assert lease_row(spark, "train").blocks == 1

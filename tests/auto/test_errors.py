"""Libraries that are only measured, when they run out of memory."""

import builtins
import time

import pytest

from auto.jobs import attempt
from gpu_arbiter import gpu_lease
from support.sessions import run_tasks
from support.work import Native

WORDINGS = {
    "CatBoost": "Out of memory. Requested 2048 MB; Free 96 MB",
    "CTranslate2": "CUDA failed with error out of memory",
    "cuDNN 9": "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuBLAS": "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "faiss": "alloc fail type FlatData dev 0 size 2147483648 bytes (cudaMalloc error out of memory",
    "LightGBM": "[CUDA] out of memory cuda_tree_learner.cpp 239",
    "ONNX Runtime": "Failed to allocate memory for requested buffer of size 2147483648",
    "PyTorch, async": "Allocation on device 0 would exceed allowed memory. (out of memory)",
    "Triton": "Triton Error [CUDA]: out of memory",
    "XGBoost": "Memory allocation error on worker 0",
}


def test_each_librarys_wording_is_explained(start):
    def task(text):
        with pytest.raises(OSError, match="inside GPU lease 'sized'"):  # noqa: SIM117
            with gpu_lease(1, name="sized"):
                raise OSError(text)

    run_tasks(start(1), 1, lambda _: list(map(task, WORDINGS.values())))


def test_a_task_that_fails_beside_another_runs_again_unless_its_own_size_was_the_cause(
    start, sessions
):
    def run_out(mb):
        with gpu_lease(mb):
            raise OSError(WORDINGS["XGBoost"])

    def catch_then(mb, then):
        if not attempt():
            with pytest.raises(OSError):
                run_out(mb)
            then()

    def beside_a_stranger(mb, then):
        with sessions.host.stranger(1000):
            run_tasks(spark, 1, lambda _: catch_then(mb, then))

    spark = start(1)
    beside_a_stranger(100, lambda: run_out("auto"))
    beside_a_stranger("auto", lambda: 1 / 0)
    with pytest.raises(Exception, match="inside GPU lease 'run_out' of 100 MiB"):
        beside_a_stranger("auto", lambda: run_out(100))


def test_a_native_task_that_fails_for_what_its_worker_held_gets_a_fresh_one(start):
    def keep(_):
        builtins.model = Native(5000)
        time.sleep(0.7)  # Until the card has been read.

    spark = start(1)
    run_tasks(spark, 1, keep)
    assert run_tasks(spark, 1, lambda _: Native(5000, "no reason given") and attempt()) == [1]


def test_a_need_beyond_pythons_part_gives_the_need_the_most_and_a_remedy(sessions):
    spark = sessions.start("local[1]", rapids=True, autoLease="true", lending="false")
    story = "(?s)It needed 9500 MiB, but at most 6330 MiB.*6930 RAPIDS pool.*jvmPool=3760m"
    with pytest.raises(Exception, match=story) as caught:
        run_tasks(spark, 1, lambda _: Native(9500) and None)
    assert "refused" not in str(caught.value)

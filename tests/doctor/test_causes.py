"""CUDA runs out of memory on an empty card. And the driver's other warnings."""

import resource

import pytest

from gpu_arbiter import gpu_lease, status
from gpu_arbiter._worker.diagnosis import add_likely_causes, likely_causes, old_driver
from support.sessions import run_tasks
from support.work import MIB, eventually, hold

OOM = RuntimeError("cudaErrorMemoryAllocation: out of memory")
LIMITED_WORKERS = {
    "spark.executor.cores": "8",
    "spark.task.cpus": "4",
    "spark.executor.pyspark.memory": "22g",
}


def test_an_address_space_limit_is_named_once_and_only_for_cuda_failures(on_gpu):
    def check():
        assert likely_causes(OOM) is None
        resource.setrlimit(resource.RLIMIT_AS, (2816 * MIB, resource.RLIM_INFINITY))
        text = likely_causes(OOM)
        assert "address space is limited to 2816 MiB" in text and "ulimit -v" in text
        assert "driver" not in text
        error = RuntimeError(str(OOM))
        for _ in range(2):
            add_likely_causes(error)
        assert str(error) == f"{OOM}{text}"
        assert likely_causes(ValueError("no such column")) is None

    on_gpu(check)


def test_libraries_for_a_later_cuda_than_the_drivers_are_named(on_gpu, host, tmp_path):
    host.reset(cuda_version=11040)
    for name in ("cupy_cuda11x-13.3.0", "cuml_cu12-24.10.0", "torch-2.4.0+cu121", "cute-12.0"):
        (tmp_path / f"{name}.dist-info").mkdir()
        metadata = "Name: {}\nVersion: {}\n".format(*name.split("-"))
        (tmp_path / f"{name}.dist-info" / "METADATA").write_text(metadata)
    (tmp_path / "conda-meta").mkdir()
    (tmp_path / "conda-meta" / "cuda-version-12.5-hd4f0392_3.json").touch()

    def check():
        import sys

        sys.path[:] = [str(tmp_path), *(p for p in sys.path if "site-packages" not in p)]
        sys.prefix = str(tmp_path)
        assert old_driver() == (
            "The GPU driver supports CUDA 11.4, so it is older than these libraries: "
            "cuda-version (CUDA 12), cuml-cu12 (CUDA 12), torch (CUDA 12). "
            "Upgrade the driver, or install builds for CUDA 11."
        )
        assert likely_causes(RuntimeError("cudaErrorInsufficientDriver")).endswith(old_driver())

    on_gpu(check)
    assert host.peak_mb() == 0


def test_an_error_that_cannot_be_printed_has_no_causes():
    class Unprintable(Exception):
        def __str__(self):
            raise ValueError

    assert likely_causes(Unprintable()) is None


def test_the_driver_warns_of_the_limit_that_workers_really_get(sessions):
    spark = sessions.start("local[8]", conf=LIMITED_WORKERS)
    (limit_bytes,) = run_tasks(spark, 1, lambda _: resource.getrlimit(resource.RLIMIT_AS)[0])
    assert limit_bytes // MIB == (2816 if spark.version < "4.2" else 11264)
    assert f"address space of each Python worker to {limit_bytes // MIB} MiB" in sessions.log()
    assert "driver may be older than their CUDA libraries" in sessions.log()


def test_the_leases_error_names_the_likely_causes(sessions):
    def task(_):
        import cupy

        with gpu_lease(14000):
            cupy.cuda.runtime.malloc(12000 * MIB)  # The simulated card maps it into this process.

    sessions.reset(cuda_version=11040)
    spark = sessions.start("local[8]", conf=LIMITED_WORKERS, headroom="0")
    with pytest.raises(Exception, match="cudaErrorMemoryAllocation") as caught:
        run_tasks(spark, 1, task)
    assert "Remove spark.executor.pyspark.memory" in str(caught.value)
    assert "The GPU driver supports CUDA 11.4" in str(caught.value)


def test_the_driver_warns_once_of_contexts_that_eat_pythons_part(sessions):
    spark = sessions.start("local[8]", rapids=True)
    warning = "8 task slots x 600 MiB = 4800 of 6930 MiB"
    run_tasks(spark, 1, lambda _: hold(100, 0))
    assert warning not in sessions.log()
    run_tasks(spark, 3, lambda _: hold(6000, 0.3))
    eventually(lambda: status(spark).totals.retirements >= 2)
    assert sessions.log().count(warning) == 1

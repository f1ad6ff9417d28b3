"""Hosts with no GPU, and cards that are not like the others."""

import re

import pytest

from gpu_arbiter import NoGpuError, gpu_lease
from hosts.cluster import assigning, fill, on_each_executor, surroundings, wait_for_gpus
from hosts.peers import budgets_mb, live, peer
from simgpu import Host, exact_card
from support.sessions import gpu_status, run_tasks
from support.work import eventually, hold, most_at_once


def test_executors_start_when_only_one_of_four_hosts_has_a_gpu(sessions, start, node_dir, tmp_path):
    environments = [
        {},
        {"LD_LIBRARY_PATH": ""},
        {"SIMGPU_ACCOUNT": Host(tmp_path / "broken", broken_nvml=True).path},
        {"CUDA_VISIBLE_DEVICES": ""},
    ]

    def task():
        with gpu_lease(1000, allow_cpu=True) as lease:
            device = lease.device
        try:
            with gpu_lease(1000):
                return device, "granted"
        except NoGpuError as error:
            return device, str(error)

    spark = start("local-cluster[4,1,1024]", conf=surroundings(tmp_path, environments))
    devices, outcomes = zip(*on_each_executor(spark, 4, task))
    assert (devices, outcomes[0]) == ((0, None, None, None), "granted")
    reasons = ["libcuda.so.1 cannot be loaded", "nvmlInit_v2 failed", "under CUDA_VISIBLE_DEVICES="]
    for number, reason in enumerate(reasons, start=1):
        where = rf"executor {number} on host \S+ has no usable GPU"
        assert re.search(f"{where}: .*{reason}", outcomes[number])
    assert [reservation.executor for reservation in live(node_dir)] == ["0"]


def test_exclusive_mode_is_named_at_start_and_by_the_lease(sessions, start, node_dir):
    sessions.reset(cards=[exact_card(exclusive=True)] * 2)
    spark = start(rapids=True)
    assert spark.range(3).count() == 3
    sessions.wait_for_log("WARN DriverSide: The local executor on host")
    assert sessions.log().count("has no usable GPU") == 1
    with pytest.raises(Exception, match="NoGpuError: .*exclusive-process mode.*DEFAULT.*MPS"):
        run_tasks(spark, 1, fill)
    # RAPIDS is left the pool that it would have without us.
    assert sessions.host.used_mb(0) == 14972 - 640
    assert not live(node_dir)


def test_a_gpu_that_spark_assigned_and_cannot_be_used_brings_a_warning_with_the_cause(
    sessions, start, tmp_path
):
    no_jna = "-Djna.nounpack=true -Djna.nosys=true"  # What a folder that is noexec comes to.
    environments = [
        {"JAVA_TOOL_OPTIONS": no_jna},
        {"SIMGPU_ACCOUNT": Host(tmp_path / "broken", broken_nvml=True).path},
        {"CUDA_VISIBLE_DEVICES": ""},
    ]
    conf = surroundings(tmp_path, environments) | assigning(tmp_path, ["0"], 1, 1)
    start("local-cluster[3,1,1024]", conf=conf)
    eventually(lambda: sessions.log().count("has no usable GPU") == 3, 120)
    causes = ["JNA cannot load.*XDG_CACHE_HOME.*jna.tmpdir", "nvmlInit_v2 failed", "under CUDA_VIS"]
    for number, cause in enumerate(causes):
        assert re.search(f"WARN DriverSide: Executor {number} on .*{cause}", sessions.log())


def test_without_rapids_one_worker_can_use_an_exclusive_card(sessions, start):
    sessions.reset(cards=[exact_card(exclusive=True)])
    assert run_tasks(start("local[1]"), 1, fill)[0].mb == 14972 - 512 - 600
    sessions.wait_for_log("exclusive-process mode, so a second Python worker cannot open it")


def test_a_unified_memory_card_is_shared_by_its_declared_size(sessions, start, node_dir):
    sessions.reset(cards=[exact_card("GB10", unified=True)])
    with pytest.raises(Exception, match="NoGpuError: .*unified memory.*deviceMemory"):
        run_tasks(start(), 1, fill)
    with peer(node_dir, sessions.host.uuid(), 3000):
        (seen,) = run_tasks(start(deviceMemory="8000"), 1, fill)
        assert budgets_mb(node_dir) == [3000, 5000 - 512]
    assert (seen.uuid, seen.device, seen.mb) == (sessions.host.uuid(), 0, 5000 - 512 - 600)


@pytest.mark.parametrize("pids", ["hidden", "host"])
def test_a_container_works_on_configured_context_sizes(sessions, start, pids):
    sessions.reset(cards=[exact_card(context_mb=300)], pids=pids)
    spark = start(rapids=True)
    assert most_at_once(run_tasks(spark, 2, lambda _: hold(4000, 0.2))) == 1
    with sessions.host.stranger(14972 - sessions.host.used_mb()):
        # It passes for the memory of the workers that have had a lease.
        eventually(lambda: gpu_status(spark).use.free_mb == 0)
    assert run_tasks(spark, 1, lambda _: fill(mb=6330))[0].mb == 6330
    assert sessions.host.failed_allocations() == 0


def test_an_mps_limit_brings_a_warning_unless_there_is_a_budget(sessions, start, tmp_path):
    sessions.reset(cards=[exact_card()] * 2)
    limits = [
        {"CUDA_MPS_PINNED_DEVICE_MEM_LIMIT": "0=5G"},
        {"CUDA_MPS_PIPE_DIRECTORY": "/mps/nvidia.com/gpu/pipe"},
    ]
    spark = start("local-cluster[2,1,1024]", conf=surroundings(tmp_path, limits))
    wait_for_gpus(sessions, spark, 2)
    assert sessions.log().count("WARN DriverSide: MPS limits the GPU memory of each process") == 2
    spark = start("local-cluster[1,1,1024]", conf=surroundings(tmp_path, limits), budget="5g")
    wait_for_gpus(sessions, spark, 1)
    assert "MPS" not in sessions.log()

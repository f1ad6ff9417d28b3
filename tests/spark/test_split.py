"""The split between the RAPIDS pool and Python."""

import os

import pytest

from gpu_arbiter import gpu_lease
from simgpu import exact_card
from support.sessions import PLUGIN, RAPIDS, gpu_status, run_tasks
from support.work import allocate, eventually

POOL = "spark.rapids.memory.gpu."


@pytest.fixture
def card():
    return exact_card()


def fill_the_largest_lease(spark):
    def task(_):
        with gpu_lease("all") as lease:
            allocate(lease.mb)
            return lease.mb

    return run_tasks(spark, 1, task)[0]


def jvm_pool_mb(sessions, stranger=None):
    """What the stand-in for RAPIDS really took, before any worker has started."""
    (used_mb,) = (mb for pid, mb in sessions.host.processes().items() if pid != stranger)
    return used_mb - 600


def test_an_idle_t4_is_halved(sessions):
    spark = sessions.start(rapids=True)
    gpu = gpu_status(spark)
    assert (gpu.budget_mb, gpu.jvm_pool_mb, gpu.largest_lease_mb) == (14972, 6930, 6330)
    assert (gpu.name, gpu.uuid, gpu.jvm_uncapped) == ("Tesla T4", sessions.host.uuid(), False)
    assert jvm_pool_mb(sessions) == 6930
    assert fill_the_largest_lease(spark) == 6330
    assert sessions.host.peak_mb() == 14972 - 512
    sessions.wait_for_log(
        "(Tesla T4): 14972 budget - 512 headroom - 600 JVM context - 6930 RAPIDS pool = "
        "6930 MiB for Python; largest lease 6330 MiB"
    )
    with pytest.raises(Exception) as caught:
        run_tasks(spark, 1, gpu_lease(9000, name="score")(lambda _: 0))
    assert "LeaseTooLargeError: score asked for 9000 MiB, but at most 6330 MiB" in str(caught.value)
    assert "Ask for less, or set spark.gpuArbiter.jvmPool=4260m." in str(caught.value)


def test_a_large_card_has_room_for_its_larger_contexts(sessions):
    sessions.reset(cards=[exact_card("H100", total_mb=81559, reserved_mb=480, context_mb=692)])
    spark = sessions.start(rapids=True)
    assert fill_the_largest_lease(spark) == 81079 - 512 - 768 - 39899 - 768
    assert sessions.host.peak_mb() <= 81079 - 512
    sessions.wait_for_log("(H100): 81079 budget - 512 headroom - 768 JVM context - 39899 RAPIDS")


def test_a_stranger_is_left_its_memory_until_it_goes(sessions):
    with sessions.host.stranger(1032) as stranger:
        spark = sessions.start(rapids=True)
        assert (gpu_status(spark).budget_mb, jvm_pool_mb(sessions, stranger)) == (13940, 6414)
        assert fill_the_largest_lease(spark) == 5814
    eventually(lambda: gpu_status(spark).budget_mb == 14972)
    assert fill_the_largest_lease(spark) == 5814 + 1032


def test_the_users_own_pool_setting_stands(sessions):
    spark = sessions.start(rapids=True, conf={POOL + "reserve": "10g"})
    assert jvm_pool_mb(sessions) == gpu_status(spark).jvm_pool_mb == 4132
    assert fill_the_largest_lease(spark) == 14972 - 512 - 600 - 4132 - 600


def test_the_real_pool_is_read_back(sessions):
    sessions.reset(cards=[exact_card(context_mb=250)])
    spark = sessions.start(rapids=True, conf={POOL + "reserve": "10g"})
    eventually(lambda: gpu_status(spark).jvm_pool_mb == 4132 + 350)
    assert fill_the_largest_lease(spark) == 14972 - 512 - 600 - (4132 + 350) - 600


def test_without_a_pool_nothing_is_set_aside(sessions):
    spark = sessions.start(rapids=True, conf={POOL + "pool": "NONE"})
    assert jvm_pool_mb(sessions) == 0
    assert gpu_status(spark).jvm_uncapped
    assert fill_the_largest_lease(spark) == 13260


def test_a_pool_under_rapids_own_minimum_starts(sessions):
    sessions.start(rapids=True, jvmPool="2g")
    assert jvm_pool_mb(sessions) == 2048


def test_two_sizes_for_the_pool_stop_the_driver(sessions):
    with pytest.raises(Exception, match=f"spark.gpuArbiter.jvmPool and {POOL}allocFraction both"):
        sessions.start(rapids=True, jvmPool="4g", conf={POOL + "allocFraction": "0.9"})
    assert sessions.host.peak_mb() == 0


def test_rapids_listed_first_stops_the_driver_with_the_right_line(sessions):
    sessions.start()  # It puts the jar on the driver's class path.
    with pytest.raises(Exception, match=f"Set spark.plugins={PLUGIN},{RAPIDS}"):
        sessions.start(plugin=False, conf={"spark.plugins": f"{RAPIDS},{PLUGIN}"})
    assert sessions.host.peak_mb() == 0


def test_configure_gets_ahead_of_rapids_in_the_default_list(sessions):
    sessions.start(conf={"spark.plugins.defaultList": RAPIDS})
    assert jvm_pool_mb(sessions) == 6930


def test_a_tiny_card_with_an_old_driver_starts_and_warns(sessions):
    card = exact_card("GeForce GTX 1050", total_mb=1998, reserved_mb=0)
    sessions.reset(cards=[card], old_driver=True, driver_version="418.67", cuda_version=10010)
    spark = sessions.start(rapids=True)
    assert spark.range(3).count() == 3
    sessions.wait_for_log("WARN DriverSide: No lease fits on the local executor (GeForce GTX 1050)")
    assert "less for spark.gpuArbiter.jvmPool or spark.gpuArbiter.headroom" in sessions.log()


def test_etl_and_then_training_need_one_setting(sessions):
    sessions.reset(cards=[exact_card("Tesla V100", total_mb=16384, reserved_mb=224)])
    spark = sessions.start(rapids=True, jvmPool="6g")
    assert spark.range(100).selectExpr("id % 7 AS key").distinct().count() == 7
    assert jvm_pool_mb(sessions) == 6144
    assert fill_the_largest_lease(spark) == 16160 - 512 - 600 - 6144 - 600


def test_rapids_python_pools_are_turned_off(sessions):
    spark = sessions.start(rapids=True)
    key = "spark.rapids.python.memory.gpu.pooling.enabled"
    assert spark.sparkContext.getConf().get(key) == "false"


def test_a_misspelt_setting_stops_the_driver(sessions):
    with pytest.raises(Exception, match="jvmpool is not a setting. Did you mean .*jvmPool"):
        sessions.start(jvmpool="4g")


def test_with_no_gpu_the_plugin_starts_and_a_card_can_be_declared(sessions):
    def device(_):
        with gpu_lease(1000, allow_cpu=True) as lease:
            return lease.mb, lease.device

    sessions.reset(cards=[])
    spark = sessions.start()
    assert run_tasks(spark, 1, device) == [(1000, None)]
    with pytest.raises(Exception, match="NoGpuError: .* on host .* has no usable GPU"):
        run_tasks(spark, 1, gpu_lease(1000)(lambda _: os.getpid()))

    spark = sessions.start(deviceMemory="8g")
    assert run_tasks(spark, 1, gpu_lease(1000)(lambda n: n)) == [0]
    assert gpu_status(spark).python_mb == 8192 - 512

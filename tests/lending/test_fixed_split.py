"""Where the pool cannot lend, the fixed split stands."""

import pytest

from rapids.etl import Etl
from rapids.releases import chosen
from simgpu import Card
from support.lending import POOL_MB
from support.sessions import gpu_status, run_tasks
from support.work import hold


def assert_fixed_with_one_warning(sessions, spark, why):
    run_tasks(spark, 1, lambda _: hold(6330, 0))
    gpu = gpu_status(spark)
    assert (gpu.jvm_pool_mb, gpu.largest_lease_mb, gpu.lendable_mb) == (6930, 6330, 0)
    (warning,) = (line for line in sessions.log().splitlines() if "lending" in line)
    assert "WARN" in warning and "the split is fixed" in warning and why in warning


def test_a_driver_that_will_not_trim(sessions, lending):
    sessions.reset(cards=[Card(pool_trims=False)])
    assert_fixed_with_one_warning(sessions, lending().spark, "would not trim the pool below 138")


def test_an_arena_pool(sessions, lending):
    spark = lending(conf={"spark.rapids.memory.gpu.pool": "ARENA"}).spark
    assert_fixed_with_one_warning(sessions, spark, "pool=ARENA is not the ASYNC pool")


@pytest.mark.skipif(chosen() is not None, reason="Only the stand-in starts without UCX's libraries")
def test_ucx_shuffle(sessions, lending):
    spark = lending(conf={"spark.rapids.shuffle.mode": "UCX"}).spark
    assert_fixed_with_one_warning(sessions, spark, "shuffle.mode=UCX")


@pytest.mark.skipif(chosen() is not None, reason="Only the stand-in can lack a class")
def test_a_release_that_lacks_what_lending_calls(sessions, lending):
    spark = lending(java_options="-Dstandin.noSpill=true").spark
    assert_fixed_with_one_warning(sessions, spark, "lacks com.nvidia.spark.rapids.sp")


def test_without_lending_a_lease_that_would_fit_with_it_says_so(sessions):
    spark = sessions.start(rapids=True)
    with pytest.raises(Exception, match=r"would also fit with spark\.gpuArbiter\.lending=true"):
        run_tasks(spark, 1, lambda _: hold(11000, 0))


def test_under_autolease_the_pool_lends_or_else_is_fixed_with_no_warning(sessions, signals):
    spark = sessions.start(rapids=True, autoLease="true")
    assert Etl(spark, signals).run("block 9000") == [1]
    assert gpu_status(spark).jvm_pool_mb == POOL_MB

    sessions.reset(cards=[Card(pool_trims=False)])
    assert gpu_status(sessions.start(rapids=True, autoLease="true")).jvm_pool_mb == 6930
    sessions.wait_for_log("INFO DriverSide: spark.gpuArbiter.lending has no effect")
    assert "WARN DriverSide" not in sessions.log()


def test_running_out_in_half_of_the_card_fails_one_task_and_names_the_setting(sessions, signals):
    conf = {"spark.task.maxFailures": "1"}
    etl = Etl(sessions.start("local-cluster[1,1,1024]", rapids=True, conf=conf), signals)
    for script in ("block 9000", "writer bare 9000", "outside 9000"):
        with pytest.raises(Exception, match="Gpu(SplitAnd)?RetryOOM"):
            etl.run(script)
    assert etl.run("block 6000") == [1] and "Lost executor" not in sessions.log()
    (warning,) = (line for line in sessions.log().splitlines() if "RAPIDS ran out" in line)
    assert "pool of 6930 MiB" in warning and "set spark.gpuArbiter.lending=true" in warning

"""`make test-rest`: applications that shared a card without the plugin do the same with it.

They run on a standalone cluster whose defaults are the recipe. Both of its workers advertise the
one GPU, as time-slicing does.
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import pytest
from pyspark import BarrierTaskContext, SparkContext, TaskContext
from pyspark.sql import SparkSession

from gpu_arbiter import status
from hosts.neighbour import Neighbour
from platforms.daemons import install, spark_environment, standalone
from rapids.etl import Etl
from rapids.standin import etl_jar, standin_jar
from simgpu import Host, exact_card
from support.sessions import QUIET, WITH_RAPIDS, run_tasks
from support.work import allocate, eventually

SMALL = QUIET | {
    "spark.cores.max": "1",
    "spark.executor.cores": "1",
    "spark.executor.memory": "512m",
    "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
}
ASSIGNED = {"spark.executor.resource.gpu.amount": "1", "spark.task.resource.gpu.amount": "1"}


def pool(fraction):
    sizes = {"allocFraction": fraction, "minAllocFraction": 0}
    return WITH_RAPIDS | {f"spark.rapids.memory.gpu.{key}": str(sizes[key]) for key in sizes}


def cpu(spark, _):
    return spark.sparkContext.range(100).sum()


def model(mb):
    """Says whether the task had to load it, and which attempt that was."""

    def task(_):
        if loads := not hasattr(sys, "model"):
            sys.model = allocate(mb)
        return loads, TaskContext.get().attemptNumber()

    return lambda spark, _: run_tasks(spark, 2, task)


def etl(mb):
    return lambda spark, signals: Etl(spark, signals).run(f"block {mb}")


def ranks(spark, _):
    def rank(_):
        array = allocate(2000)
        BarrierTaskContext.get().barrier()
        yield array.size, TaskContext.get().attemptNumber()

    return spark.sparkContext.parallelize(range(2), 2).barrier().mapPartitions(rank).collect()


# Each application's settings and job.
CASES = {
    "beside an idle session": [({}, cpu), ({}, cpu), ({}, model(14000))],
    "RAPIDS alone": [(WITH_RAPIDS, etl(9000))],
    "two sized pools": [(pool(0.3), etl(2000)), (pool(0.3), etl(2000))],
    "a barrier stage": [({"spark.cores.max": "2"}, ranks)],
    "time-slicing": [(ASSIGNED, model(1000)), (ASSIGNED, model(1000))],
    "assigned beside RAPIDS": [(pool(0.14), etl(1000)), (ASSIGNED, model(1000))],
    "a notebook and a batch job": [({}, model(1060)), ({}, model(8000))],
}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    host = Host(folder, [exact_card()])
    home = install(folder, standin_jar(), etl_jar())
    env = spark_environment(host, folder) | {"SPARK_HOME": home}
    with contextlib.ExitStack() as stack:
        url = stack.enter_context(standalone(env, folder, ["0"], ["0"]))
        drivers = [Neighbour(env, Path(tempfile.mkdtemp(dir=folder))) for _ in range(3)]
        for driver in drivers:
            stack.callback(driver.close)
            # A JVM that a session starts keeps its settings for all later ones.
            driver.submit(lambda _: SparkContext._ensure_initialized()).result(120)
        yield host, url, drivers


def run(cluster, signals, applications, defaults):
    """Starts the applications in turn, with a job each. Then each runs its job again."""
    host, url, drivers = cluster

    def start(conf):
        return lambda _: SparkSession.builder.master(url).config(map=conf).getOrCreate() and None

    def result(driver, job):
        return driver.submit(lambda spark: job(spark, signals)).result(120)

    results = []
    try:
        for driver, (conf, job) in zip(drivers, applications):
            driver.submit(start(SMALL | defaults | conf)).result(120)
            results.append(result(driver, job))
        results += [result(driver, job) for driver, (_, job) in zip(drivers, applications)]
        if not defaults:
            assert result(driver, lambda spark, _: len(status(spark).gpus))
    finally:
        for driver in drivers:
            driver.stop()
        eventually(lambda: not host.used_mb())
    return results


@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", CASES)
def test_the_plugin_changes_nothing(cluster, signals, name):
    host, _, drivers = cluster
    for driver in drivers:
        driver.log.write_text("")
    without = run(cluster, signals, CASES[name], {"spark.plugins.defaultList": ""})
    assert run(cluster, signals, CASES[name], {}) == without
    assert host.failed_allocations() == 0
    for driver in drivers:
        assert not re.findall(r"WARN DriverSide.*|Lost (?:task|executor).*", driver.log.read_text())

"""A real standalone master and worker, with only the manual's recipe in their defaults."""

import json
import re
import textwrap
import zipfile
from types import SimpleNamespace

import pytest

import gpu_arbiter
from platforms.daemons import install, run_python, spark_environment, standalone
from rapids.standin import standin_jar
from simgpu import Host, exact_card
from support.sessions import RAPIDS

PREAMBLE = """
import json
from pyspark.sql import SparkSession, functions as F

spark = SparkSession.builder.getOrCreate()
sc = spark.sparkContext

import gpu_arbiter  # From the jar: no wheel is installed.
from gpu_arbiter.cli.reservations import DEFAULT_NODE_DIR, read_reservations
from support.work import allocate, eventually

def card(_=None):
    array = allocate(3000)
    return getattr(gpu_arbiter.current_lease(), "uuid", "no lease")

def reserved():
    found, _ = read_reservations(DEFAULT_NODE_DIR)
    return sorted(r.executor for r in found if r.application == sc.applicationId and r.budget_bytes)

def on_both_executors(function):
    ranks = sc.parallelize(range(2), 2).barrier()
    return sorted(ranks.mapPartitions(lambda _: [function()]).collect())
"""
SMALL = {
    "spark.executor.cores": "1",
    "spark.executor.memory": "512m",
    "spark.ui.enabled": "false",
    "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
}
ONE_EXECUTOR = {"spark.cores.max": "1"}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    host = Host(folder, [exact_card()] * 2)
    env = spark_environment(host, folder) | {"SPARK_HOME": install(folder)}

    def submit(code, conf, *options):
        """What the code leaves in `result`. The job must bring no warning of ours."""
        job = f"{PREAMBLE}{textwrap.dedent(code)}\nprint('RESULT', json.dumps(result))"
        settings = [f"--conf={key}={value}" for key, value in (SMALL | conf).items()]
        log = run_python(job, env, folder, ["--master", url, *settings, *options])
        ours = re.findall(r"(\w+) DriverSide: (.*)", log)
        assert ours[0] == ("INFO", f"spark-gpu-arbiter {gpu_arbiter.__version__}, mode=enforce")
        assert [text for level, text in ours if level != "INFO"] == []
        assert host.failed_allocations() == 0
        return json.loads(re.search("RESULT (.*)", log)[1])

    with standalone(env, folder, ["0", "1"]) as url:
        yield SimpleNamespace(submit=submit, uuids=sorted(map(host.uuid, (0, 1))))


def test_a_job_that_uses_only_the_cpu_reserves_nothing(cluster):
    code = """
        ones = on_both_executors(lambda: 1)
        result = ones, reserved()
    """
    assert cluster.submit(code, {}) == [[1, 1], []]


def test_a_job_with_its_own_plugins_jars_and_class_path_is_still_protected(cluster, tmp_path):
    zipfile.ZipFile(tmp_path / "users.jar", "w").close()
    conf = {
        "spark.plugins": RAPIDS,
        "spark.driver.extraClassPath": tmp_path / "users.jar",
        "spark.executor.extraClassPath": tmp_path / "users.jar",
        "spark.executor.resource.gpu.amount": 1,
        "spark.task.resource.gpu.amount": 1,
    }
    code = """
        result = on_both_executors(card), [g.jvm_pool_mb for g in gpu_arbiter.status(spark).gpus]
    """
    assert cluster.submit(code, conf, "--jars", standin_jar()) == [cluster.uuids, [13860] * 2]


def test_a_stream_leases_in_every_batch_and_other_jobs_of_its_application_opt_out(cluster):
    code = """
        seen, column, key = [], F.udf(card)(F.rand()), "spark.gpuArbiter.autoLease"
        rows = spark.readStream.format("rate-micro-batch").option("rowsPerBatch", 1).load()
        writer = rows.select(column).writeStream
        stream = writer.foreachBatch(lambda batch, _: seen.extend(batch.collect()[0])).start()
        eventually(lambda: seen, 120)

        spark.conf.set(key, "false")
        sc.setLocalProperty(key, "false")
        unleased = [spark.range(1).select(column).first()[0], *sc.range(1).map(card).take(1)]
        batches = len(seen)
        eventually(lambda: len(seen) > batches + 1)
        stream.stop()
        result = list(set(seen)), unleased
    """
    (uuid,), unleased = cluster.submit(code, ONE_EXECUTOR)
    assert uuid in cluster.uuids and unleased == ["no lease"] * 2


def test_under_dynamic_allocation_a_budget_comes_and_goes_with_its_executor(cluster):
    conf = ONE_EXECUTOR | {
        "spark.dynamicAllocation.enabled": "true",
        "spark.dynamicAllocation.shuffleTracking.enabled": "true",
        "spark.dynamicAllocation.executorIdleTimeout": "2s",
    }
    code = """
        result = []
        for _ in range(2):
            eventually(lambda: not reserved())
            result.append((*sc.parallelize([0], 1).map(card).collect(), *reserved()))
    """
    (first, old), (second, new) = cluster.submit(code, conf)
    assert {first, second} <= set(cluster.uuids) and old != new

"""A real standalone master and worker, with the jar on the class path as on EMR and Kubernetes."""

import zipfile

import gpu_arbiter
from hosts.cluster import assigning
from platforms.daemons import free_port, run_python, serving, spark_environment
from simgpu import exact_card
from support.sessions import PLUGIN

JOB = """
import gpu_arbiter  # Before any session, with no wheel installed.
from pyspark.sql import SparkSession

spark = SparkSession.builder.getOrCreate()

def rank(_):
    import cupy
    array = cupy.empty(3000 << 20, "uint8")
    lease = gpu_arbiter.current_lease()
    return [(lease.name, lease.uuid)]

ranks = spark.sparkContext.parallelize(range(2), 2).barrier().mapPartitions(rank)
print("RESULT", *sorted(ranks.collect()))
"""


def test_each_executor_leases_on_its_own_gpu_though_the_job_brings_other_jars(host, tmp_path):
    host.reset(cards=[exact_card()] * 2)
    env, jar = spark_environment(host, tmp_path), gpu_arbiter.jar_path()
    zipfile.ZipFile(tmp_path / "users.jar", "w").close()
    resources = assigning(tmp_path, ["0", "1"], per_executor=1, per_task=1)
    defaults = resources | {
        "spark.driver.extraClassPath": jar,
        "spark.executor.extraClassPath": jar,
        "spark.plugins": PLUGIN,
        "spark.gpuArbiter.autoLease": "true",
        "spark.executor.cores": "1",
        "spark.executor.memory": "512m",
        "spark.ui.enabled": "false",
        "spark.master.rest.enabled": "false",
        "spark.scheduler.barrier.maxConcurrentTasksCheck.interval": "1s",
    }
    (tmp_path / "spark-defaults.conf").write_text(
        "".join(f"{k} {v}\n" for k, v in defaults.items())
    )
    env["SPARK_CONF_DIR"] = str(tmp_path)
    master_port, worker_port = free_port(), free_port()
    url, local = f"spark://127.0.0.1:{master_port}", ["--host", "127.0.0.1", "--webui-port", 0]
    master = ["org.apache.spark.deploy.master.Master", *local, "--port", master_port]
    worker = ["org.apache.spark.deploy.worker.Worker", *local, "--port", worker_port]
    worker += ["--cores", 2, "--memory", "2g", "--work-dir", tmp_path / "work", url]
    with (
        serving(master_port, "spark-class", master, env, tmp_path),
        serving(worker_port, "spark-class", worker, env, tmp_path),
    ):
        options = ["--master", url, "--jars", "users.jar", "--py-files", jar]
        output = run_python(JOB, env, tmp_path, options)
    expected = sorted(("rank", host.uuid(card)) for card in (0, 1))
    assert f"RESULT {expected[0]} {expected[1]}" in output

"""A Spark job that writes what it sees as JSON: `spark-submit job.py OUTPUT QUESTION...`."""

import json
import sys
import time
from pathlib import Path

from pyspark import SparkContext
from pyspark.sql import SparkSession


def rmm(context):
    """What the getters that the plugin reads back say. Local mode only."""
    owner = context._jvm.ai.rapids.cudf.Rmm
    return [owner.isInitialized(), owner.isPoolingEnabled(), owner.getPoolSize()]


def python_pools(context):
    """Whether real RAPIDS would give each Python worker a pool. Local mode only."""
    loader = context._jvm.com.nvidia.spark.rapids.ShimLoader.getShimClassLoader()
    owner = loader.loadClass("org.apache.spark.sql.rapids.execution.python.GpuPythonHelper$")
    (getter,) = (m for m in owner.getDeclaredMethods() if m.getName() == "isPythonPooledMemEnabled")
    getter.setAccessible(True)
    return getter.invoke(owner.getField("MODULE$").get(None), None)


def split(context):
    """The largest lease, and the JVM's pool as the plugin has it once that lease is granted."""
    from gpu_arbiter import gpu_lease, status

    def ask(_):
        with gpu_lease("all") as lease:
            return lease.mb

    (lease_mb,) = context.parallelize([0], 1).map(ask).collect()
    for _ in range(100):
        for gpu in status(SparkSession(context)).gpus:
            if gpu.holders:
                pool_mb = None if gpu.jvm_uncapped else gpu.jvm_pool_mb
                return {"pool_mb": pool_mb, "lease_mb": lease_mb}
        time.sleep(0.1)
    raise TimeoutError("the driver never heard of the worker")


if __name__ == "__main__":
    output, *names = sys.argv[1:]
    questions = {question.__name__: question for question in (rmm, python_pools, split)}
    with SparkContext() as spark_context:
        Path(output).write_text(
            json.dumps({name: questions[name](spark_context) for name in names})
        )

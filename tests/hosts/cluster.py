"""Real executor processes, each in surroundings of its own, and what their leases find."""

import json
import os
import shlex
from typing import NamedTuple

from pyspark import SparkContext

from gpu_arbiter import gpu_lease, status
from support.work import allocate, eventually


class Seen(NamedTuple):
    uuid: str
    device: int
    mb: int
    visible: str
    pid: int


def fill(_=None, mb="all"):
    """Takes a lease and fills it."""
    with gpu_lease(mb) as lease:
        allocate(lease.mb)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Seen(lease.uuid, lease.device, lease.mb, visible, os.getpid())


def all_at_once(spark, count, task):
    """The results of so many tasks in a barrier stage, which takes a slot for each."""
    numbers = spark.sparkContext.parallelize(range(count), count)
    return numbers.barrier().mapPartitions(lambda _: [task()]).collect()


def wait_for_gpus(sessions, spark, count):
    """The log is much cheaper to poll than the status."""
    eventually(lambda: sessions.log().count("GPU memory on executor") >= count, 120)
    return eventually(lambda: len(gpus := status(spark).gpus) == count and gpus)


def assigning(folder, addresses, per_executor, per_task):
    """The settings with which the workers of a local cluster hand out these GPU addresses."""
    script = folder / "discover"
    _write_script(script, f"echo {shlex.quote(json.dumps(dict(name='gpu', addresses=addresses)))}")
    conf = {
        "spark.worker.resource.gpu.discoveryScript": script,
        "spark.worker.resource.gpu.amount": len(addresses),
        "spark.executor.resource.gpu.amount": per_executor,
        "spark.task.resource.gpu.amount": per_task,
    }
    return {key: str(value) for key, value in conf.items() if value is not None}


def surroundings(folder, environments):
    """The settings that add `environments[n]` to executor n's, through a `java` of our own."""
    java = f"{SparkContext._jvm.System.getProperty('java.home')}/bin/java"
    cases = "\n".join(
        f"*' --executor-id {number} '*) export EXECUTOR={number} "
        f"{shlex.join(f'{key}={value}' for key, value in environment.items())};;"
        for number, environment in enumerate(environments)
    )
    _write_script(folder / "bin" / "java", f'case "$*" in\n{cases}\nesac\nexec {java} "$@"')
    return {"spark.executorEnv.JAVA_HOME": str(folder)}


def on_each_executor(spark, count, task):
    """By executor, of a cluster with `surroundings` and one slot to an executor."""
    eventually(lambda: spark._jsc.sc().getExecutorIds().size() == count, 120)
    results = all_at_once(spark, count, lambda: (int(os.environ["EXECUTOR"]), task()))
    return [result for _, result in sorted(results)]


def _write_script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)

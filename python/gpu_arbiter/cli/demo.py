"""``gpu-arbiter demo``: more tasks than fit on the GPU at once, in a local Spark."""

from __future__ import annotations

import argparse
import contextlib
import functools
import importlib.util
import os
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from gpu_arbiter import _cuda, configure, gpu_lease, status
from gpu_arbiter.cli.options import conf_pair, positive_int

_SLOTS = 4
_TASKS = 8
_HOLD_S = 1.0
_DECLARED_CARD = "16g"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mb", type=positive_int, help="what each task holds; by default two fit at a time"
    )
    parser.add_argument(
        "--without-plugin", action="store_true", help="run the same job unprotected; needs --mb"
    )
    parser.add_argument("--conf", type=conf_pair, action="append", default=[], metavar="KEY=VALUE")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("pyspark") is None:
        raise FileNotFoundError("The demo needs PySpark: pip install pyspark")
    from py4j.protocol import Py4JJavaError
    from pyspark.errors import PythonException
    from pyspark.sql import SparkSession

    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    conf = {"spark.ui.enabled": "false", "spark.ui.showConsoleProgress": "false"}
    has_gpu = _cuda.current_device() is not None
    allocate = has_gpu and importlib.util.find_spec("cupy") is not None
    if arguments.without_plugin and not (allocate and arguments.mb):
        parser.error("--without-plugin needs --mb, a GPU and CuPy")
    if not has_gpu:
        conf["spark.gpuArbiter.deviceMemory"] = _DECLARED_CARD
    conf.update(arguments.conf)
    if not has_gpu:
        print(f"No GPU found: declaring a card of {conf['spark.gpuArbiter.deviceMemory']}.")
    if not allocate:
        print("Without a GPU and CuPy, tasks wait for their leases but allocate nothing.")

    builder = SparkSession.builder.master(f"local[{_SLOTS}]").config(map=dict(conf))
    try:
        with (builder if arguments.without_plugin else configure(builder)).getOrCreate() as spark:
            spark.sparkContext.setLogLevel("OFF")
            mb = arguments.mb if arguments.without_plugin else _plan(spark, arguments.mb)
            task = _task(mb, allocate, leased=not arguments.without_plugin)
            _show(spark.sparkContext.parallelize(range(_TASKS), _TASKS).map(task).collect())
    except (Py4JJavaError, PythonException) as error:
        print(f"The job failed: {_reason(str(error))}")
        return 1
    return 0


def _plan(spark: Any, mb: int | None) -> int:
    gpu = status(spark).gpus[0]
    print(
        f"{gpu.name}: {gpu.budget_mb} budget - {gpu.headroom_mb} headroom - {gpu.jvm_context_mb} "
        f"JVM context - {gpu.jvm_pool_mb} RAPIDS pool = {gpu.python_mb} MiB for Python."
    )
    return mb or max(1, gpu.largest_lease_mb - gpu.python_mb * 3 // 5)


def _task(mb: int, allocate: bool, leased: bool) -> Callable[[int], tuple[Any, ...]]:
    def hold(number: int) -> tuple[Any, ...]:
        asked = time.time()
        with gpu_lease(mb, name="demo") if leased else contextlib.nullcontext() as lease:
            entered = time.time()
            array = importlib.import_module("cupy").empty(mb << 20, "uint8") if allocate else None
            time.sleep(_HOLD_S)
            del array
            sizes = (lease.mb, lease.peak_mb) if lease else ("-", "-")
            return number, os.getpid(), sizes, asked, entered, time.time()

    return hold


def _show(rows: list[tuple[Any, ...]]) -> None:
    start = min(row[3] for row in rows)
    print("task  worker  lease MiB  held MiB  waited s  held from s   to s")
    for number, pid, (mb, peak_mb), asked, entered, left in rows:
        print(
            f"{number:4} {pid:7} {mb:>10} {peak_mb:>9} {entered - asked:9.1f} "
            f"{entered - start:12.1f} {left - start:6.1f}"
        )
    most = max(sum(other[4] <= row[4] < other[5] for other in rows) for row in rows)
    print(f"All {len(rows)} tasks finished on {_SLOTS} slots, at most {most} on the GPU at a time.")


def _reason(trace: str) -> str:
    """The worker's error, or else the JVM's, without their tracebacks."""
    worker = re.search(r"^[\w.]+Error: .*(\n  .*)*", trace, re.MULTILINE)
    return worker.group() if worker else trace.partition("\n\tat ")[0].partition("\n: ")[2]

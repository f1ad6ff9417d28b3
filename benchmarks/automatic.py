"""What automatic leases cost, beside sizes that are given exactly."""

import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from gpu_arbiter import status
from rows import Row
from schedules import charging_card
from simgpu import Card, Host
from support.sessions import ROOT, Sessions, run_tasks
from support.work import Signals, allocate
from throughput import PYTHON_MB, SLOTS, run_at_once, workload
from unedited import parts

WORDS = {
    "skewed": "5% need 9000, the rest 1200",
    "mixed": "sizes from 1000 to 8000",
    "equal": "all need 2800",
}


def run(shape, way, repeats, start):
    """In a process and JVM of its own. Returns each run's seconds and preemptions."""

    def ramp(mb, seconds):
        """Five equal steps, in the first 60% of its time. A task that fails ends the benchmark."""
        if way == "torch":
            import torch
        else:
            import cupy
        arrays = []
        for share in (0.15, 0.15, 0.15, 0.15, 0.4):
            if way == "torch":
                arrays.append(torch.empty(mb // 5 << 20, dtype=torch.uint8, device="cuda"))
            else:
                arrays.append(cupy.empty(mb // 5 << 20, "uint8"))
            time.sleep(share * seconds)

    def task(work):
        if way != "exact":
            return ramp(*work)
        from gpu_arbiter import gpu_lease

        with gpu_lease(work[0]):
            return ramp(*work)

    def timed(spark, tasks):
        before, started = status(spark).totals.preemptions, time.perf_counter()
        run_tasks(spark, len(tasks), lambda n: task(tasks[n]))
        seconds = time.perf_counter() - started
        time.sleep(1)  # For the executor's next report.
        return seconds, status(spark).totals.preemptions - before

    with tempfile.TemporaryDirectory() as folder:
        conf = {}
        if way == "torch":
            os.environ["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'build/libs/torch'}"
            conf["spark.python.daemon.module"] = "auto.torch_daemon"
        host = Host(Path(folder), cards=[charging_card(PYTHON_MB)])
        sessions = Sessions(host, Path(folder), java_options="")
        unedited = str(way != "exact")
        spark = sessions.start(f"local[{SLOTS}]", conf=conf, headroom="0", autoLease=unedited)
        timed(spark, [(mb, 0.2) for mb, _ in workload(shape, 0)[: 3 * SLOTS]])
        start.wait(600)
        runs = [timed(spark, workload(shape, seed)) for seed in range(1, repeats + 1)]
        sessions.stop()
    return runs


def throughput():
    """The three ways of one job run at the same time, each on a card of its own."""
    reruns = []
    for shape, words in WORDS.items():
        ways = run_at_once({(shape, way): (way, 3) for way in ("exact", "cupy", "torch")}, run)
        for way, library, other, beside in (
            ("cupy", "CuPy", "exact", "exact sizes"),
            ("torch", "PyTorch", "cupy", "unedited CuPy"),
        ):
            seconds, preemptions = ways[shape, way]
            work = f"Unedited {library}: {words}"
            yield Row(work, "s", seconds, beside, ways[shape, other][0], at_least=0.9)
            reruns += preemptions
    yield Row("Tasks run again, in the worst of those runs", "", [max(reruns)], at_most=12)


def stream(sessions):
    """Spark's own cost for each batch is what a stream of tasks that do nothing takes."""
    from pyspark.sql.functions import udf

    def timed(seconds, streaming):
        def grow(n):
            arrays = []
            for share in (0.15, 0.15, 0.15, 0.15, 0.4) if seconds else ():
                arrays.append(allocate(800))
                time.sleep(share * seconds)
            return n

        def score(frame):
            return frame.select(udf(grow, "long")("id")).collect()

        started = time.perf_counter()
        with tempfile.TemporaryDirectory() as folder:
            if streaming:
                parts.stream(spark, folder, 25, score)
            else:
                score(spark.range(0, 100, 1, 100))
        return time.perf_counter() - started

    samples = {True: [], False: []}
    for streaming in (True, False, False, True):
        sessions.reset(cards=[Card(allocate_ms=2, free_ms=2, context_ms=300)])
        spark = sessions.start("local[4]", rapids=True, lending="true", autoLease="true")
        timed(0, streaming)
        samples[streaming].append(timed(1, streaming) - (timed(0, True) if streaming else 0))
    sessions.stop()
    work = "25 micro-batches of 4 tasks that grow to 4000, less Spark's cost for each batch"
    return Row(work, "s", samples[True], "one stage of 100", samples[False], at_most=1.25)


def minilm(sessions):
    """A real model with memory to spare. Each run is a new session, and so loads the model."""
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import ArrayType, FloatType

    def job(plugin, loads):
        def load():
            from sentence_transformers import SentenceTransformer

            Signals(loads).set(f"load-{time.time_ns()}")
            model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cuda")
            return lambda ids: model.encode([f"Row {n} is {'very ' * (n % 9)}long." for n in ids])

        env = {"PYTHONPATH": ROOT / "build/libs/torch", "SIMGPU_KERNELS": 1, "OMP_NUM_THREADS": 1}
        conf = {f"spark.executorEnv.{key}": str(value) for key, value in env.items()}
        sessions.reset()
        spark = sessions.start("local[2]", plugin=plugin, conf=conf, autoLease="true")
        embed = predict_batch_udf(load, return_type=ArrayType(FloatType()), batch_size=32)
        started = time.perf_counter()
        for _ in range(2):
            spark.range(0, 2048, 1, 8).select(embed("id")).write.mode("append").format(
                "noop"
            ).save()
        return time.perf_counter() - started, Signals(loads).count("load-")

    runs = {True: [], False: []}
    for plugin in (False, *(False, True, True, False) * 2):
        with tempfile.TemporaryDirectory() as loads:
            runs[plugin].append(job(plugin, loads))
    sessions.stop()
    (ours, our_loads), (theirs, their_loads) = zip(*runs[True]), zip(*runs[False][1:])
    yield Row("Unedited MiniLM, with memory to spare", "s", ours, "no plugin", theirs, at_most=1.05)
    yield Row("Its model loads", "", our_loads, "no plugin", their_loads, at_most=1)


def run_large_model(_, way, repeats, start):
    """Each run is a new session, in which nothing is known of the model's size."""
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import LongType

    import gpu_arbiter

    def job(spark, loads):
        def load():
            Signals(loads).set(f"load-{time.time_ns()}")
            weights = [(allocate(900), time.sleep(1)) for _ in range(10)]

            def predict(ids):
                activations = allocate(300)
                time.sleep(0.5)
                return ids + bool(weights and activations.size)

            return predict

        make = (
            partial(gpu_arbiter.predict_batch_udf, mb=9500) if way == "exact" else predict_batch_udf
        )
        score = make(load, return_type=LongType(), batch_size=4)
        started = time.perf_counter()
        spark.range(0, 4 * 48, 1, 48).select(score("id")).collect()
        return time.perf_counter() - started, Signals(loads).count("load-")

    with tempfile.TemporaryDirectory() as folder:
        sessions = Sessions(Host(Path(folder), cards=[Card()]), Path(folder), java_options="")
        start.wait(600)
        runs = []
        for _ in range(repeats):
            sessions.reset()
            spark = sessions.start("local[4]", autoLease=str(way != "exact"))
            with tempfile.TemporaryDirectory() as loads:
                runs.append(job(spark, loads))
        sessions.stop()
    return runs


def large_model():
    """The two ways run at the same time, each on a card of its own."""
    ways = run_at_once({("", way): (way, 3) for way in ("exact", "unedited")}, run_large_model)
    (ours, our_loads), (theirs, their_loads) = ways["", "unedited"], ways["", "exact"]
    work = "An unedited model of 9000 that takes 10 s to load"
    yield Row(work, "s", ours, "`mb=9500`", theirs, at_most=1.2)
    yield Row("The loads that it begins", "", our_loads, "`mb=9500`", their_loads)


def cpu_only(sessions):
    """Sessions with and without the setting take turns in one JVM."""

    def job(spark):
        started = time.perf_counter()
        frame = spark.range(0, 8_000_000, numPartitions=8)
        frame.mapInArrow(lambda batches: batches, "id long").count()
        run_tasks(spark, 8, lambda _: sum(n % 3 for n in range(2_000_000)))
        return time.perf_counter() - started

    samples = {"true": [], "false": []}
    for setting in ("false", "true", "true", "false") * 6:
        spark = sessions.start("local[2]", autoLease=setting)
        job(spark)
        samples[setting].append((job(spark) + job(spark)) / 2)
    sessions.stop()
    work = "A job that uses only the CPU"
    return Row(work, "s", samples["true"], "`autoLease` off", samples["false"], at_most=1.02)


def start_up():
    """As Python's own `-X importtime` has it, once the hook has been compiled."""
    with tempfile.TemporaryDirectory() as cache:
        env = {"PYTHONPATH": f"{ROOT}/python/startup:{ROOT}/python", "PYTHONPYCACHEPREFIX": cache}
        samples = []
        for _ in range(32):
            command = [sys.executable, "-X", "importtime", "-c", "pass"]
            lines = subprocess.run(command, env=env, capture_output=True, text=True).stderr
            line = next(line for line in lines.splitlines() if line.endswith(" sitecustomize"))
            samples.append(int(line.split("|")[1]) / 1000)
    return Row("The start-up hook, in each Python process", "ms", samples[1:], at_most=5)

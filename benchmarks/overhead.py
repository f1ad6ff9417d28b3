"""What leases cost when there is room."""

import os
import socket
import subprocess
import sys
import time
import timeit
from pathlib import Path
from unittest import mock

from gpu_arbiter import gpu_lease
from gpu_arbiter._driver.session import spark_home
from rows import Row
from support.sessions import ROOT, run_tasks
from support.work import allocate


def micros(function, number):
    return timeit.timeit(function, number=number) / number * 1e6


def reentry(spark, libraries):
    def task(_):
        from gpu_arbiter._worker.connection import Connection

        def block():
            with gpu_lease(1000):
                pass

        with gpu_lease(1000):
            for library in libraries:
                allocate(1, library)
        micros(block, 200)
        sample = micros(block, 2000)
        with mock.patch.object(
            Connection, "send", autospec=True, side_effect=Connection.send
        ) as send:
            micros(block, 2000)
        return sample, sum(call.args[1]["type"] in ("ask", "report") for call in send.mock_calls)

    call = spark._jvm.java.lang.System.nanoTime
    micros(call, 20000)
    ours, calls, theirs = [], [], []
    for _ in range(31):
        ((sample, sent),) = run_tasks(spark, 1, task)
        ours.append(sample)
        calls.append(sent)
        theirs.append(micros(call, 2000))
    work = f"Enter and leave a lease again, {'CuPy and RMM' if libraries else 'no library'} loaded"
    yield Row(work, "µs", ours, "one py4j call", theirs)
    if libraries:
        yield Row("Socket calls made by 2000 such blocks", "", calls, at_most=0)


def first_lease(spark):
    """Tasks take turns to lease or to echo, so that both meet the same cold caches and threads."""

    def task(number):
        from gpu_arbiter._worker.link import Link

        if not hasattr(sys, "echo"):
            sys.echo = socket.create_connection(("127.0.0.1", port))
            sys.echo.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def echo():
            sys.echo.sendall(b"x")
            sys.echo.recv(256)

        def timed_ask(*arguments, ask=Link.ask, **facts):
            asked = time.perf_counter()
            size_bytes = ask(*arguments, **facts)
            asking.append((time.perf_counter() - asked) * 1e6)
            return size_bytes

        asking = []
        with mock.patch.object(Link, "ask", timed_ask):
            started = time.perf_counter()
            if number % 2:
                echo()
                return (time.perf_counter() - started) * 1e6
            with gpu_lease(1000):
                return (time.perf_counter() - started) * 1e6, *asking

    command = ["java", Path(__file__).with_name("Echo.java")]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            samples = run_tasks(spark, 2000, task)[1500:]
        finally:
            server.kill()
    work = "A task's first lease, on a worker that has leased before"
    firsts, asks = zip(*samples[::2])
    yield Row(work, "µs", firsts, "a task's first round trip to a JVM", samples[1::2])
    yield Row("Of that, asking the executor", "µs", asks)


def allocation(spark):
    def task(_):
        import cupy

        def array():
            cupy.empty(1000)

        inside, outside = [], []
        for _ in range(30):
            with gpu_lease(1000):
                inside.append(micros(array, 10000))
            outside.append(micros(array, 10000))
        return inside, outside

    ((inside, outside),) = run_tasks(spark, 1, task)
    yield Row("A CuPy allocation inside a lease", "µs", inside, "outside one", outside, at_most=1.1)


def whole_jobs(sessions):
    """Sessions with and without the plugin take turns in one JVM."""

    def job(spark, lease):
        def udf(batches):
            import contextlib

            import cupy

            for batch in batches:
                with lease() if lease else contextlib.nullcontext():
                    cupy.asarray(batch["id"].to_numpy()).get()
                yield batch

        started = time.perf_counter()
        spark.range(0, 16_000_000, numPartitions=8).mapInArrow(udf, "id long").count()
        return time.perf_counter() - started

    none, idle, leasing = [], [], []
    for plugin in (False, True, True, False) * 4:
        spark = sessions.start("local[2]", plugin=plugin)
        kinds = [(idle, None), (leasing, lambda: gpu_lease(1000))] if plugin else [(none, None)]
        for samples, lease in kinds:
            job(spark, lease)
            samples.append((job(spark, lease) + job(spark, lease)) / 2)
    yield Row("A job that never leases", "s", idle, "no plugin", none)
    yield Row("A job that leases each batch", "s", leasing, "no plugin", none)


def ledger():
    import gpu_arbiter

    jar = gpu_arbiter.jar_path()
    tests = ROOT / "jvm/target" / Path(jar).stem.rpartition("_")[2] / "test-classes"
    path = os.pathsep.join([str(tests), jar, f"{spark_home()}/jars/*"])
    output = subprocess.check_output(
        ["java", "-cp", path, "gpuarbiter.bench.LedgerBench"], text=True
    )
    named = {name: list(map(float, rest)) for name, *rest in map(str.split, output.splitlines())}
    work = "One ledger decision, 256 workers waiting"
    yield Row(work, "µs", named["many"], "26 waiting", named["few"], at_most=15)
    yield Row("The lease server's heap after a million leases", "MiB", named["heap"], at_most=20)


def measure(sessions):
    spark = sessions.start("local[1]")
    rows = [
        *reentry(spark, []),
        *reentry(spark, ["cupy", "rmm"]),
        *first_lease(spark),
        *allocation(spark),
        *whole_jobs(sessions),
    ]
    sessions.stop()
    return [*rows, *ledger()]

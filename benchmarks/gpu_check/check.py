"""Compares with NVML what the simulated card only assumes. It needs an otherwise idle GPU."""

import contextlib
import importlib.util
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pynvml

HERE = Path(__file__).resolve().parent
DEFAULT_CONTEXT_MB = 600
TIMEOUT_S = 180
# The driver rounds allocations up, and loads kernels as they are first used.
SLACK_MB = 48


class Process:
    """A child that answers each line with one, and is killed if it takes too long."""

    def __init__(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.child = subprocess.Popen(command, text=True, bufsize=1, **pipes)
        self._timer = threading.Timer(TIMEOUT_S, self.child.kill)
        self._timer.daemon = True
        self._timer.start()

    def read(self):
        if not (line := self.child.stdout.readline()):
            raise RuntimeError(f"process {self.child.pid} ended; its error is above")
        return line.strip()

    def close(self):
        self._timer.cancel()
        self.child.kill()
        self.child.wait()


class Worker(Process):
    def __init__(self, ticket=""):
        super().__init__(sys.executable, HERE / "worker.py", ticket)

    def __call__(self, *call):
        print(json.dumps(call), file=self.child.stdin)
        return json.loads(self.read())


class Bench:
    """One lease server and its workers. At the end it waits for their memory to come back."""

    def __init__(self, java, context_mb):
        path = f"{HERE}/lib/*:{HERE}/classes"
        options = ["-Dslf4j.internal.verbosity=ERROR", "-cp", path]
        self._server = Process(java, *options, "gpuarbiter.bench.LeaseServer", str(context_mb))
        uuid, python_mb = self._server.read().split()
        self.python_mb = int(python_mb)
        self.card = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        self._idle_bytes = pynvml.nvmlDeviceGetMemoryInfo(self.card).used
        self._workers = []

    def used_mb(self):
        return pynvml.nvmlDeviceGetMemoryInfo(self.card).used - self._idle_bytes >> 20

    def worker(self, library="cupy", leased=True):
        print(file=self._server.child.stdin)
        ticket = self._server.read()
        self._workers.append(worker := Worker(ticket if leased else ""))
        worker("load", library)
        return worker

    def wait_for_use_below(self, mb):
        deadline = time.monotonic() + 30
        while self.used_mb() >= mb and time.monotonic() < deadline:
            time.sleep(0.002)

    def close(self):
        for process in [*self._workers, self._server]:
            process.close()
        self.wait_for_use_below(SLACK_MB)


def context_size(bench):
    worker = bench.worker()
    worker("enter", 64)
    worker("allocate", "cupy", 2)
    return bench.used_mb() - 2


def cap_holds(bench, library):
    worker = bench.worker(library)
    worker("enter", 1024)
    worker("allocate", library, 64)
    before_mb, blocks = bench.used_mb() - 64, 1
    while blocks < 32 and worker("allocate", library, 64):
        blocks += 1
    used_mb = bench.used_mb() - before_mb
    text = f"{library} got {blocks * 64} MiB of a 1024 MiB lease; NVML saw {used_mb}"
    return blocks >= 15 and used_mb <= 1024 + SLACK_MB, text


def recall_frees(bench):
    first, second, mb = bench.worker(), bench.worker(), bench.python_mb * 6 // 10
    first("enter", mb)
    first("allocate", "cupy", mb)
    first("leave")
    cached_mb = bench.used_mb()
    second("enter", mb)
    granted_mb = bench.used_mb()
    text = f"a recall took the card from {cached_mb} to {granted_mb} MiB before the next grant"
    return cached_mb >= mb > granted_mb and second("allocate", "cupy", mb), text


def death_frees(bench):
    holder, waiter, mb = bench.worker(), bench.worker(), bench.python_mb * 6 // 10
    holder("enter", mb)
    holder("allocate", "cupy", mb)

    def take_over():
        waiter("enter", mb)
        return time.monotonic(), bench.used_mb(), waiter("allocate", "cupy", mb)

    with ThreadPoolExecutor() as pool:
        taking_over = pool.submit(take_over)
        killed = time.monotonic()
        holder.child.kill()
        bench.wait_for_use_below(mb)
        freed_ms = (time.monotonic() - killed) * 1000
        granted, used_mb, allocated = taking_over.result()
    text = (
        f"a killed holder's {mb} MiB were back in {freed_ms:.0f} ms and granted in "
        f"{(granted - killed) * 1000:.0f} ms, with {used_mb} MiB then in use"
    )
    return used_mb < mb and allocated, text


def crowd(bench, leased):
    workers, mb = [bench.worker(leased=leased) for _ in range(4)], bench.python_mb * 35 // 100

    def task(worker):
        with contextlib.closing(worker):
            if leased:
                worker("enter", mb)
            allocated = worker("allocate", "cupy", mb)
            time.sleep(3)
        return allocated

    with ThreadPoolExecutor(4) as pool:
        failures = list(pool.map(task, workers)).count(False)
    text = f"{failures} of 4 workers of {mb} MiB ran out {'with' if leased else 'without'} leases"
    return (failures == 0) == leased, text


def main(java):
    if importlib.util.find_spec("cupy") is None:
        sys.exit(f"{sys.executable} has no CuPy. Set PYTHON to a Python that has.")
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        sys.exit(f"There is no NVIDIA GPU to check: {error}.")
    verdicts = []

    def report(passed, text):
        verdicts.append(passed)
        print("ok  " if passed else "FAIL", text, flush=True)

    with contextlib.closing(Bench(java, DEFAULT_CONTEXT_MB)) as bench:
        name = pynvml.nvmlDeviceGetName(bench.card)
        print(
            f"{name}, driver {pynvml.nvmlSystemGetDriverVersion()}, {bench.python_mb} MiB to lease"
        )
        context_mb = context_size(bench)
    text = f"a CuPy context takes {context_mb} MiB; spark.gpuArbiter.contextSize must cover it"
    report(0 < context_mb <= DEFAULT_CONTEXT_MB, f"{text} (default {DEFAULT_CONTEXT_MB}m)")

    libraries = [name for name in ("cupy", "rmm", "torch") if importlib.util.find_spec(name)]
    checks = [(cap_holds, name) for name in libraries]
    for check, *arguments in [
        *checks,
        (recall_frees,),
        (death_frees,),
        (crowd, False),
        (crowd, True),
    ]:
        with contextlib.closing(Bench(java, max(context_mb, DEFAULT_CONTEXT_MB))) as bench:
            try:
                report(*check(bench, *arguments))
            except RuntimeError as error:
                report(False, f"{check.__name__}{arguments}: {error}")
    print(f"{sum(verdicts)} of {len(verdicts)} checks hold. Libraries: {', '.join(libraries)}.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))

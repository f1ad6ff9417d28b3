"""The simulated GPU, seen through the real CuPy, RMM, cuDF and nvidia-ml-py."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import time
from collections.abc import Iterator
from pathlib import Path

import pytest

from simgpu import Card, Host

PRELUDE = """
import ctypes, os, sys, threading
MIB = 1 << 20

def held(card=0):
    import pynvml
    pynvml.nvmlInit()
    handle = pynvml.nvmlDeviceGetHandleByIndex(card)
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
    return sum(p.usedGpuMemory for p in processes if p.pid == os.getpid()) // MIB

def fails(text, function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except Exception as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"no error with {text!r}")

def malloc(mb):
    pointer, size = ctypes.c_void_p(), ctypes.c_size_t(mb * MIB)
    return ctypes.CDLL("libcudart.so.13").cudaMalloc(ctypes.byref(pointer), size)

def visible():
    import uuid
    cuda, buffer = ctypes.CDLL("libcuda.so.1"), ctypes.create_string_buffer(16)
    found = []
    while cuda.cuDeviceGetUuid_v2(buffer, len(found)) == 0:
        found.append(str(uuid.UUID(bytes=buffer.raw)))
    return found
"""
OUT_OF_MEMORY, NOT_INITIALIZED, DEVICE_BUSY, NO_DEVICE = "2", "3", "46", "100"


@pytest.fixture
def host(tmp_path: Path) -> Host:
    return Host(tmp_path)


def command(code: str) -> list[str]:
    return [sys.executable, "-u", "-c", PRELUDE + textwrap.dedent(code)]


def environment(host: Host) -> dict[str, str]:
    return {k: v for k, v in os.environ.items() if not k.startswith("CUDA_")} | host.env()


def run(host: Host, code: str, **env: str) -> str:
    result = subprocess.run(
        command(code),
        env=environment(host) | env,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


class Repl:
    """A process that evaluates one expression a line, and ends after a minute at the latest."""

    CODE = "import signal; signal.alarm(60)\nfor line in sys.stdin: print(eval(line))"

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def __call__(self, expression: str) -> str:
        assert self.process.stdin and self.process.stdout
        print(expression, file=self.process.stdin, flush=True)
        return str(self.process.stdout.readline().strip())


@contextlib.contextmanager
def repl(host: Host) -> Iterator[Repl]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command(Repl.CODE), env=environment(host), stdin=pipe, stdout=pipe, text=True
    ) as process:
        try:
            yield Repl(process)
        finally:
            process.kill()


def test_cupy_fills_the_card_without_filling_ram(host: Host) -> None:
    host.reset([Card(), Card(context_mb=250)])
    code = """
        assert not {"cupy", "rmm", "cuda.bindings"} & set(sys.modules)
        import cupy, resource
        assert held() == 0
        zeros = cupy.zeros(8000 * MIB, "u1")
        assert held() == 8600 and not zeros[-4:].get().any()
        assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2000 * 1024
        fails("Out of memory", cupy.empty, 6000 * MIB, "u1")
        del zeros
        pool = cupy.get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(100 * MIB)
        fails("limit set to", cupy.empty, 101 * MIB, "u1")
        cupy.cuda.Device(1).use()
        with cupy.cuda.Stream() as stream:
            assert cupy.asarray([1, 2, 3]).get().tolist() == [1, 2, 3]
            stream.synchronize()
        assert (held(0), held(1)) == (600, 250)
        thread = threading.Thread(target=lambda: print(cupy.cuda.Device().id))
        thread.start()
    """
    with host.stranger(1032):
        assert run(host, code) == "0"
        assert (host.used_mb(), host.free_mb(), host.peak_mb()) == (1032, 13940, 9632)
    assert host.failed_allocations() > 0
    assert host.processes() == {}


def test_rmm_allocates_from_the_current_card(host: Host) -> None:
    host.reset([Card(), Card(), Card()])
    code = """
        import rmm
        from rmm import mr
        os.environ["CUDA_VISIBLE_DEVICES"] = "0,2"
        assert held() == 0
        rmm._cuda.gpu.setDevice(1)
        buffer = rmm.DeviceBuffer(size=1000 * MIB)
        assert (held(0), held(1), held(2)) == (0, 0, 1600)
        fails("cudaErrorMemoryAllocation", rmm.DeviceBuffer, size=14000 * MIB)
        card = mr.get_current_device_resource()
        counted = mr.StatisticsResourceAdaptor(mr.BinningMemoryResource(card))
        mr.set_current_device_resource(mr.LimitingResourceAdaptor(counted, 100 * MIB))
        fails("Exceeded memory limit", rmm.DeviceBuffer, size=101 * MIB)

        import cupy
        from rmm.allocators.cupy import rmm_cupy_allocator
        cupy.cuda.set_allocator(rmm_cupy_allocator)
        array = cupy.zeros(50 * MIB, "u1")
        assert array.device.id == 1 and counted.allocation_counts.current_bytes == 50 * MIB

        pool = mr.PoolMemoryResource(card, initial_pool_size=200 * MIB)
        pooled = rmm.DeviceBuffer(size=150 * MIB, mr=pool)
        assert (held(0), held(1), held(2)) == (0, 0, 1850)
    """
    run(host, code)
    assert host.failed_allocations() == 1


def test_cudf_points_cupy_at_rmm(host: Host) -> None:
    code = """
        import cudf, cupy
        array = cupy.zeros(100 * MIB, "u1")
        print(held(), cupy.get_default_memory_pool().total_bytes())
    """
    assert run(host, code) == "700 0"


def test_memory_returns_from_a_zombie_whose_child_lives(host: Host) -> None:
    with repl(host) as holder:
        assert holder("malloc(1000)") == "0"
        # The child answers, then reads its input until this test closes it.
        holder("os.fork() and signal.pause()")
        assert holder("malloc(1)") == NOT_INITIALIZED
        assert host.processes() == {holder.process.pid: 1600}
        os.kill(holder.process.pid, signal.SIGKILL)
        os.waitid(os.P_PID, holder.process.pid, os.WEXITED | os.WNOWAIT)
        assert host.used_mb() == 0
        assert holder("'alive'") == "alive"


def test_kills_inside_the_account_leave_it_usable(host: Host) -> None:
    for _ in range(10):
        with repl(host) as holder:
            holder("print(malloc(1)) or [malloc(0) + held() for _ in iter(int, 1)]")
            time.sleep(0.06)
    assert host.used_mb() == 0
    assert run(host, "print(malloc(14372), malloc(1))") == f"0 {OUT_OF_MEMORY}"


def test_a_running_process_follows_resets(host: Host) -> None:
    with repl(host) as process:
        assert process("malloc(1000), held()") == "(0, 1600)"
        host.reset([Card(total_mb=1998, reserved_mb=0)])
        assert process("held(), malloc(1000), malloc(1000)") == f"(0, 0, {OUT_OF_MEMORY})"
        host.reset([Card(exclusive=True)])
        with host.stranger(1):
            assert process("malloc(1)") == DEVICE_BUSY
        assert process("malloc(1)") == "0"
        host.reset([])
        assert process("malloc(1)") == NO_DEVICE


def test_visible_devices(host: Host) -> None:
    def seen(value: str | None) -> list[str]:
        env = {} if value is None else {"CUDA_VISIBLE_DEVICES": value}
        return run(host, "print(*visible())", **env).split()

    host.reset([Card()] * 3, cuda_order=[2, 0, 1])
    a, b, c = (host.uuid(card)[4:] for card in range(3))
    assert seen(None) == [c, a, b]
    assert seen(f"1,GPU-{b[:8]},GPU-{c}") == [a, b, c]
    assert seen("2,7,0") == [b]
    assert seen("") == seen("-1") == seen("0,0") == []

    host.reset([Card("A100", 81920, mig_mb=(19968,) * 4)])
    assert seen(None) == [host.uuid(0, 0)[4:]]
    assert seen(f"{host.uuid(0, 2)},{host.uuid(0, 1)}") == [host.uuid(0, 2)[4:]]


def test_nvml(host: Host) -> None:
    def nvml(expression: str) -> str:
        code = f"""
            from pynvml import *
            try:
                nvmlInit()
                card = nvmlDeviceGetHandleByIndex(0)
                print({expression})
            except NVMLError as error:
                print(error)
        """
        return run(host, code, CUDA_VISIBLE_DEVICES="")

    used_v1 = "nvmlDeviceGetMemoryInfo(card).used >> 20"
    used_v2 = "nvmlDeviceGetMemoryInfo(card, nvmlMemory_v2).used >> 20"
    pids = "*(p.pid for p in nvmlDeviceGetComputeRunningProcesses(card))"
    with host.stranger(100) as pid:
        assert nvml(f"{used_v1}, {used_v2}, {pids}") == f"488 100 {pid}"
    host.reset(pids="host")
    with host.stranger(100) as pid:
        assert int(nvml(pids)) != pid
    host.reset(pids="hidden")
    with host.stranger(100):
        assert nvml(f"{used_v2}, {pids}") == "100"

    host.reset([Card("A100", 81920, mig_mb=(19968, 9728))])
    second = "nvmlDeviceGetMigDeviceHandleByIndex(card, 1)"
    facts = f"nvmlDeviceGetMigMode(card)[0], nvmlDeviceGetUUID({second})"
    with host.stranger(28, mig=1):
        free = f"nvmlDeviceGetMemoryInfo({second}).free >> 20"
        assert nvml(f"{facts}, {free}") == f"1 {host.uuid(0, 1)} 9700"

    host.reset(old_driver=True, driver_version="418.67")
    has_v2 = "hasattr(ctypes.CDLL('libnvidia-ml.so.1'), 'nvmlDeviceGetMemoryInfo_v2')"
    assert nvml(f"nvmlSystemGetDriverVersion(), {used_v1}, {has_v2}") == "418.67 388 False"
    host.reset([Card(unified=True)])
    assert nvml(used_v1) == "Not Supported"
    host.reset(broken_nvml=True)
    assert "version mismatch" in nvml(used_v1)

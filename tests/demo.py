"""`make demo`: one job beside a RAPIDS-sized pool, without the plugin and with it; then
lending; then a whole pipeline; then two applications."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from gpu_arbiter import _cuda  # noqa: E402
from rapids.standin import etl_jar, standin_jar  # noqa: E402
from simgpu import Card, Host  # noqa: E402
from support.sessions import JAVA_OPTIONS, RAPIDS, ROOT, environment  # noqa: E402


def real_gpu_environment():
    """The stand-in for RAPIDS takes its pool through the CUDA runtime that pip installed."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    libraries = [str(p.parent) for f in folders for p in Path(f).glob("*/lib/libcudart.so.13")]
    paths = [*libraries, os.environ.get("LD_LIBRARY_PATH", "")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def run(env, command, conf_flag):
    conf = {
        "spark.plugins": RAPIDS,
        "spark.jars": f"{standin_jar()},{etl_jar()}",
        "spark.log.level": "OFF",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.extraJavaOptions": JAVA_OPTIONS,
    }
    command = [sys.executable, *command, *(f"{conf_flag}{k}={v}" for k, v in conf.items())]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    print(done.stdout or done.stderr, flush=True)
    return done


def run_command(env, *options):
    return run(env, ["-m", "gpu_arbiter.cli", "demo", *options], "--conf=")


def main(folder):
    host = None
    if device := _cuda.current_device():
        print(f"On the real GPU {device.uuid}, with a stand-in for RAPIDS.\n")
        total_mb, env = device.total_bytes >> 20, os.environ | real_gpu_environment()
    else:
        print("On a simulated Tesla T4, since there is no GPU here, with a stand-in for RAPIDS.\n")
        host = Host(folder)
        total_mb, env = Card().total_mb, os.environ | environment(host)
    paths = [str(ROOT / "python"), str(ROOT / "tests"), env.get("PYTHONPATH", "")]
    env |= {"PYTHONPATH": os.pathsep.join(paths), "PYSPARK_PYTHON": sys.executable}
    size = f"--mb={total_mb * 15 // 100}"

    print("Without the plugin, RAPIDS takes nearly the whole card:", flush=True)
    without = run_command(env, size, "--without-plugin")
    print("With it:", flush=True)
    if host:
        host.reset()
    with_plugin = run_command(env, size)
    print("With spark.gpuArbiter.lending=true, each side has nearly the whole card in turn:")
    lending = run(env, [ROOT / "tests/demo_lending.py"], "")
    print("A pipeline without lending. Each job meets what the earlier ones left in the workers:")
    pipeline = run(env, [ROOT / "tests/demo_pipeline.py"], "")
    print("Two applications on the card, with only the plugin and spark.gpuArbiter.autoLease=true:")
    sharing = run(env, [ROOT / "tests/demo_sharing.py"], "")
    failed = [done for done in (with_plugin, lending, pipeline, sharing) if done.returncode]
    for done in failed:
        print(done.stderr[-3000:])
    refusals = host.failed_allocations() if host else 0
    if host:
        print(f"With the plugin, the card refused {refusals} allocations.")
    ran_out = "OutOfMemoryError" in without.stdout or "cudaErrorMemoryAllocation" in without.stdout
    return 0 if ran_out and not (failed or refusals) else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))

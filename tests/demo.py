"""`make demo`: one job beside a RAPIDS-sized pool, first without the plugin and then with it."""

import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))

from gpu_arbiter import _cuda  # noqa: E402
from rapids.standin import standin_jar  # noqa: E402
from simgpu import Card, Host  # noqa: E402
from support.sessions import JAVA_OPTIONS, RAPIDS, ROOT, environment  # noqa: E402


def real_gpu_environment():
    """The stand-in for RAPIDS takes its pool through the CUDA runtime that pip installed."""
    folders = importlib.util.find_spec("nvidia").submodule_search_locations
    libraries = [str(p.parent) for f in folders for p in Path(f).glob("*/lib/libcudart.so.13")]
    paths = [*libraries, os.environ.get("LD_LIBRARY_PATH", "")]
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths))}


def run(env, *options):
    conf = {
        "spark.plugins": RAPIDS,
        "spark.jars": standin_jar(),
        "spark.log.level": "OFF",
        "spark.driver.extraJavaOptions": JAVA_OPTIONS,
    }
    command = [sys.executable, "-m", "gpu_arbiter.cli", "demo", *options]
    command += [f"--conf={key}={value}" for key, value in conf.items()]
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=300)
    print(done.stdout or done.stderr, flush=True)
    return done


def main(folder):
    if device := _cuda.current_device():
        print(f"On the real GPU {device.uuid}, with a stand-in for RAPIDS.\n")
        total_mb, env = device.total_bytes >> 20, os.environ | real_gpu_environment()
    else:
        print("On a simulated Tesla T4, since there is no GPU here, with a stand-in for RAPIDS.\n")
        total_mb, env = Card().total_mb, os.environ | environment(Host(folder))
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT / "python"), env.get("PYTHONPATH", "")])
    size = f"--mb={total_mb * 15 // 100}"

    print("Without the plugin, RAPIDS takes nearly the whole card:", flush=True)
    without = run(env, size, "--without-plugin")
    print("With it:", flush=True)
    with_plugin = run(env, size)
    ran_out = "OutOfMemoryError" in without.stdout or "cudaErrorMemoryAllocation" in without.stdout
    return 0 if ran_out and with_plugin.returncode == 0 else 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))

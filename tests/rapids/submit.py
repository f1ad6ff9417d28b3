"""Runs job.py on a simulated host, under the Spark that a RAPIDS release accepts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rapids.releases import Release
from simgpu import Host

_JOB = Path(__file__).resolve().with_name("job.py")
_TIMEOUT_S = 400
_BASE = {"spark.master": "local[1]", "spark.ui.enabled": "false"}


def submit(release: Release, host: Host, conf: Mapping[str, object], ask: Sequence[str]) -> Any:
    """The job's answers, by question. Its log goes to this process's output."""
    home, folder = release.spark_home(), host.path.parent
    answers = folder / "answers.json"
    env = {
        **os.environ,
        **host.env(),
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",  # Quicker starts.
        "PYTHONPATH": "",  # Ours may hold another PySpark.
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": str(home),
        "SPARK_LOCAL_DIRS": str(folder),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    options = [f"--conf={key}={value}" for key, value in {**_BASE, **conf}.items()]
    command = [home / "bin" / "spark-submit", *options, _JOB, answers, *ask]
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as process:
        try:
            status = process.wait(_TIMEOUT_S)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    if status != 0:
        raise RuntimeError(f"spark-submit exited with {status}: see its log")
    return json.loads(answers.read_text())

"""``gpu-arbiter doctor``: the split that a set-up gives, and its problems.

The jar does the work, with the code that the driver runs. Only this Python's libraries are
checked here.
"""

from __future__ import annotations

import argparse
import base64
import functools
import json
import os
import shutil
import subprocess
from typing import Any

from gpu_arbiter._driver.session import jar_path, spark_home
from gpu_arbiter._worker.diagnosis import old_driver
from gpu_arbiter.cli.options import conf_pair

_MAX_FILE_BYTES = 1 << 20
_TIMEOUT_S = 120


class _CannotRun(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--properties-file",
        metavar="FILE",
        help="read this instead of spark-defaults.conf: properties, spark-submit's options, or "
        "EMR's or Databricks's JSON",
    )
    parser.add_argument(
        "--conf",
        type=conf_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting, which overrides the file's",
    )
    parser.add_argument(
        "--device-memory",
        metavar="SIZE",
        help="plan for a card that is elsewhere and has this much free, such as 16g or 14972m",
    )
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    try:
        path = _default_file() if arguments.properties_file is None else arguments.properties_file
        request = {
            "file": "" if path is None else base64.b64encode(_read(path)).decode(),
            "conf": arguments.conf,
            "device_memory": arguments.device_memory,
        }
        findings = _ask_jar(request)
    except (OSError, _CannotRun) as error:
        parser.error(str(error))
    problems, notes = findings["problems"], findings["notes"]
    if arguments.device_memory is not None:
        notes.append("The card's driver and compute mode are checked only on its own host.")
    elif mismatch := old_driver():
        problems.append(mismatch)

    form = f" ({findings['form']})" if findings["form"] else ""
    if form and arguments.properties_file is None:
        problems.append(f"Spark cannot read {path}{form}. Write one setting a line: KEY VALUE.")

    print(
        f"Settings: {path or 'no properties file'}{form}{', and --conf' if arguments.conf else ''}"
    )
    for label, lines in (("Split", findings["splits"]), ("Note", notes), ("Problem", problems)):
        for line in lines:
            print(f"{label}: {line}")
    count = len(problems)
    print(f"{count or 'No'} problem{'' if count == 1 else 's'} found.")
    return 1 if problems else 0


def _default_file() -> str | None:
    folder = os.environ.get("SPARK_CONF_DIR") or os.path.join(spark_home(), "conf")
    path = os.path.join(folder, "spark-defaults.conf")
    return path if os.path.isfile(path) else None


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise _CannotRun(f"cannot read {path!r}: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise _CannotRun(f"{path!r} is over 1 MiB, so it is hardly a file of settings")
    return content


def _ask_jar(request: dict[str, Any]) -> Any:
    java_home = os.environ.get("JAVA_HOME")
    java = shutil.which(os.path.join(java_home, "bin", "java") if java_home else "java")
    if java is None:
        raise _CannotRun("Java was not found. Install it, or set JAVA_HOME, as for Spark.")
    if not os.path.isdir(os.path.join(spark_home(), "jars")):
        raise _CannotRun(f"{spark_home()} has no jars. Set SPARK_HOME to your Spark.")
    # A Spark built without Hadoop finds its logging jars through this variable.
    jars = [jar_path(), os.path.join(spark_home(), "jars", "*"), os.getenv("SPARK_DIST_CLASSPATH")]
    command = [java, "-cp", os.pathsep.join(filter(None, jars)), "gpuarbiter.doctor.Doctor"]
    try:
        result = subprocess.run(
            command, input=json.dumps(request).encode(), capture_output=True, timeout=_TIMEOUT_S
        )
    except subprocess.TimeoutExpired:
        raise _CannotRun(
            f"no answer in {_TIMEOUT_S} s. See whether nvidia-smi hangs too."
        ) from None
    # The JVM may print lines of its own.
    answers = [line for line in result.stdout.splitlines() if line.startswith(b'{"')]
    if result.returncode or not answers:
        output = (result.stderr or result.stdout).decode(errors="replace")
        raise _CannotRun(f"{java} could not run the checks:\n{output}")
    answer = json.loads(answers[-1])
    if "wrong_call" in answer:
        raise _CannotRun(answer["wrong_call"])
    return answer

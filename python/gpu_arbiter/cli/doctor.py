"""``gpu-arbiter doctor``: the split that a set-up gives, and its problems.

The jar judges the settings, with the code that the driver runs. Here they are read and laid over
each other, and this Python's libraries are checked.
"""

from __future__ import annotations

import argparse
import functools
import json
import os
import shutil
import subprocess
from typing import Any

from gpu_arbiter._driver.session import jar_path, spark_home
from gpu_arbiter._worker.diagnosis import old_driver
from gpu_arbiter.cli import forms, layers
from gpu_arbiter.cli.forms import scripts
from gpu_arbiter.cli.forms.contents import PLACEHOLDER, UNKNOWN, Contents, Unreadable
from gpu_arbiter.cli.options import conf_pair

_TIMEOUT_S = 120


class _CannotRun(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--properties-file",
        action="append",
        metavar="FILE",
        help="read this instead of spark-defaults.conf: properties, a SparkApplication's YAML, or "
        "EMR's or Databricks's JSON. Or a script, which is read over that file. Repeat it to lay "
        "later files over earlier ones",
    )
    parser.add_argument(
        "--conf",
        type=conf_pair,
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="a setting, which overrides the files'",
    )
    parser.add_argument(
        "--device-memory",
        metavar="SIZE",
        help="plan for a card that is elsewhere and has this much free, such as 16g or 14972m",
    )
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    paths = arguments.properties_file or _default_files()
    try:
        files = [(path, _read(path, index > 0)) for index, path in enumerate(paths)]
        if files and files[0][1].form == scripts.FORM:
            files[:0] = [
                (path, _read(path, False)) for path in _default_files() if path not in paths
            ]
        setups = layers.setups(files, dict(arguments.conf))
        confs = [setup.conf | ({UNKNOWN: UNKNOWN} if setup.partial else {}) for setup in setups]
        answers = _ask_jar({"confs": confs, "device_memory": arguments.device_memory})
    except (OSError, Unreadable, _CannotRun) as error:
        parser.error(str(error))

    splits, notes, unchecked, problems = [], [], [], []
    for path, file in files:
        at = f"{path}: " if len(files) > 1 else ""
        notes += [at + note for note in file.notes]
        unchecked += [f"{at}Not checked: {part}." for part in dict.fromkeys(file.unchecked)]
        problems += [at + problem for problem in file.problems]
        if file.form and not arguments.properties_file:
            advice = "Write one setting a line: KEY VALUE."
            problems.append(f"Spark cannot read {path} ({file.form}). {advice}")
    for key in (key for key, _ in arguments.conf if not key.startswith("spark.")):
        problems.append(f"--conf {key} is ignored by Spark, since it does not start with 'spark.'.")
    for (at, conf, _, own_problems), answer in zip(setups, answers):
        splits += [at + split for split in answer["splits"]]
        notes += [at + note for note in answer["notes"]]
        problems += [at + problem for problem in own_problems + answer["problems"]]
        if keys := ", ".join(key for key, value in conf.items() if PLACEHOLDER.search(value)):
            unchecked.append(f"{at}Not checked: values that were not expanded, in {keys}.")
    if arguments.device_memory is not None:
        notes.append("The card's driver and compute mode are checked only on its own host.")
    elif mismatch := old_driver():
        problems.append(mismatch)

    names = ", then ".join(path + (file.form and f" ({file.form})") for path, file in files)
    print(f"Settings: {names or 'no properties file'}{', and --conf' if arguments.conf else ''}")
    for label, lines in (("Split", splits), ("Note", notes + unchecked), ("Problem", problems)):
        for line in lines:
            print(f"{label}: {line}")
    count = f"{len(problems) or 'No'} problem{'' if len(problems) == 1 else 's'} found."
    print(count if problems or not unchecked else "Not all was checked. The rest is sound.")
    return 1 if problems else 0


def _default_files() -> list[str]:
    folder = os.environ.get("SPARK_CONF_DIR") or os.path.join(spark_home(), "conf")
    path = os.path.join(folder, "spark-defaults.conf")
    return [path] if os.path.isfile(path) else []


def _read(path: str, over_others: bool) -> Contents:
    try:
        return forms.read(path, over_others)
    except OSError as error:
        raise _CannotRun(f"cannot read {path!r}: {error.strerror}") from None
    except Unreadable as why:
        raise _CannotRun(f"cannot read {path!r}: {why}. See --help for the forms.") from None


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
    return answer["findings"]

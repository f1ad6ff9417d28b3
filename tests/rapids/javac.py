"""Compiles a folder of Java sources."""

import os
import subprocess
from collections.abc import Iterable
from pathlib import Path

# Java 8 bytecode runs wherever Spark 3.5 does, but newer compilers warn about it ("options").
# The manifests of Spark's jars name files that it does not ship ("path").
_FLAGS = ["--release", "8", "-proc:none", "-Xlint:all,-options,-path", "-Werror"]
_TIMEOUT_S = 300


def class_path(entries: Iterable[Path]) -> str:
    return os.pathsep.join(map(str, entries))


def compile_java(sources: Path, libraries: Iterable[Path], output: Path) -> None:
    files = sorted(sources.rglob("*.java"))
    subprocess.run(
        ["javac", *_FLAGS, "-cp", class_path(libraries), "-d", output, *files],
        check=True,
        timeout=_TIMEOUT_S,
    )

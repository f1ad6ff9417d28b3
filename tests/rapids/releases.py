"""The real RAPIDS releases that are checked, each with a Spark patch release that it accepts."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from rapids.maven import BUILD, fetch_jar

_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Release:
    rapids: str
    scala: str
    spark: str

    def __str__(self) -> str:
        return self.rapids

    def jar(self) -> Path:
        return fetch_jar(f"com.nvidia:rapids-4-spark_{self.scala}:{self.rapids}")

    def plugin_jar(self) -> Path:
        """Our own jar for the same Scala version, as `make jars` leaves it."""
        jars = BUILD.parent / "python" / "gpu_arbiter" / "jars"
        return (jars / f"spark-gpu-arbiter_{self.scala}.jar").resolve(strict=True)

    def spark_home(self) -> Path:
        folder = BUILD / "rapids" / f"pyspark-{self.spark}"
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                target = Path(scratch, "site")
                pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile"]
                wanted = ["--target", str(target), f"pyspark=={self.spark}"]
                subprocess.run([*pip, *wanted], check=True, timeout=_TIMEOUT_S)
                target.replace(folder)
        return folder / "pyspark"


RELEASES = (Release("26.08.1", "2.13", "4.2.0"), Release("25.04.0", "2.12", "3.5.5"))

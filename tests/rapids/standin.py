"""Builds the stand-in for the RAPIDS Accelerator, which takes its pool and runs no SQL."""

import importlib.util
import shutil
import tempfile
import zipfile
from pathlib import Path

from rapids.javac import compile_java
from rapids.maven import BUILD, fetch_jar

_SOURCES = Path(__file__).resolve().with_name("standin-src")
_JAR = BUILD / "rapids-standin.jar"
# The plugin bundles JNA unrelocated, so the versions must match: either copy may be the one loaded.
_JNA = "net.java.dev.jna:jna:5.17.0"


def standin_jar() -> Path:
    """The jar of `com.nvidia.spark.SQLPlugin`, for any Scala version; built if missing or stale."""
    inputs = [Path(__file__), *_SOURCES.rglob("*")]
    if not _JAR.exists() or _JAR.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
        _build()
    return _JAR


def _build() -> None:
    jna = fetch_jar(_JNA)
    with tempfile.TemporaryDirectory(dir=BUILD) as scratch:
        classes = Path(scratch, "classes")
        classes.mkdir()
        compile_java(_SOURCES, [jna, _spark_jars() / "*"], classes)
        with zipfile.ZipFile(jna) as archive:
            wanted = [name for name in archive.namelist() if name != "META-INF/MANIFEST.MF"]
            archive.extractall(classes, wanted)
        Path(shutil.make_archive(f"{scratch}/standin", "zip", classes)).replace(_JAR)


def _spark_jars() -> Path:
    spec = importlib.util.find_spec("pyspark")
    if spec is None or spec.origin is None:
        raise RuntimeError(
            "the RAPIDS stand-in is compiled against PySpark, which is not installed"
        )
    return Path(spec.origin).with_name("jars")


if __name__ == "__main__":
    standin_jar()

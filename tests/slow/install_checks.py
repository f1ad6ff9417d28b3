"""`make test-rest`: uses what `make dist` has built, and installs from a clone."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pyspark
import pytest

from gpu_arbiter import __version__
from platforms.daemons import run_python, spark_environment
from support.sessions import PLUGIN, ROOT

pytestmark = pytest.mark.timeout(900)

DIST = ROOT / "dist"

JOB = """
from pyspark.sql import SparkSession
spark = SparkSession.builder.getOrCreate()
from gpu_arbiter import gpu_lease

def task(_):
    with gpu_lease("all") as lease:
        return lease.mb

print("RESULT", spark.sparkContext.parallelize([0], 1).map(task).first())
"""

# Ivy would otherwise ask the public repositories first.
IVY = """<ivysettings><settings defaultResolver="dist"/><resolvers>
<ibiblio name="dist" m2compatible="true" root="{root}"/></resolvers></ivysettings>"""


def run(*command, **options):
    options = {"text": True, "capture_output": True, "timeout": 850, "check": True} | options
    return subprocess.run(command, **options)


def assert_demo_runs(folder):
    command = folder / "venv/bin/gpu-arbiter"
    options = {"cwd": folder, "env": os.environ | {"CUDA_VISIBLE_DEVICES": ""}}
    assert run(command, "jar", **options).stdout.startswith(str(folder / "venv"))
    output = run(command, "demo", **options).stdout
    assert "No GPU found: declaring a card of 16g." in output
    assert "All 8 tasks finished on 4 slots, at most 2 on the GPU at a time." in output


@pytest.fixture
def pip(tmp_path):
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    return tmp_path / "venv/bin/pip"


def test_installing_from_a_clone_says_on_the_terminal_that_it_compiles(pip, tmp_path):
    code = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"
    shown = run(sys.executable, "-c", code, pip, "install", f"git+file://{ROOT}", input="").stdout
    assert "two jars with Maven. This takes a few minutes." in shown
    assert Path(run(pip.with_name("gpu-arbiter"), "jar").stdout.strip()).is_file()


def test_the_wheel_installs_where_there_is_no_maven_and_runs_the_demo(pip, tmp_path):
    (wheel,) = DIST.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    jars = sorted(name.rpartition("_")[2] for name in names if "/jars/" in name)
    assert jars == ["2.12.jar", "2.13.jar"]
    assert not [name for name in names if "simgpu" in name]
    for package in (wheel, *(ROOT / "python/gpu_arbiter/jars").glob("*.jar")):
        with zipfile.ZipFile(package) as archive:
            for machine, elf_code in (("x86_64", 62), ("aarch64", 183)):
                library = archive.read(f"gpu_arbiter/_allocators/native-{machine}.so")
                assert library[18] == elf_code
    assert not shutil.which("mvn", path=pip.parent)
    run(pip, "install", wheel, env=os.environ | {"PATH": str(pip.parent)})
    assert_demo_runs(tmp_path)


def test_the_pyspark_extra_has_a_pandas_that_pyspark_does_not_warn_about(pip, tmp_path):
    """PySpark itself is on the path already, which saves its 450 MB."""
    (wheel,) = DIST.glob("*.whl")
    run(pip, "install", f"{wheel}[pyspark]")
    check = "from pyspark.sql.pandas.utils import *; require_minimum_pandas_version()"
    assert run(pip.with_name("python"), "-W", "error::FutureWarning", "-c", check).stderr == ""


def test_a_job_starts_with_packages_from_the_maven_folder(host, tmp_path):
    for scala in ("2.12", "2.13"):
        name = f"spark-gpu-arbiter_{scala}"
        stem = DIST / "maven/gpuarbiter" / name / __version__ / f"{name}-{__version__}"
        assert f"<artifactId>{name}</artifactId>" in Path(f"{stem}.pom").read_text()
        with zipfile.ZipFile(f"{stem}-sources.jar") as sources:
            assert "gpuarbiter/ledger/Ledger.scala" in sources.namelist()
    (tmp_path / "ivy.xml").write_text(IVY.format(root=(DIST / "maven").as_uri()))
    scala = "2.12" if pyspark.__version__ < "4" else "2.13"
    options = [
        "--master=local[1]",
        f"--packages=gpuarbiter:spark-gpu-arbiter_{scala}:{__version__}",
    ]
    settings = {"plugins": PLUGIN, "jars.ivySettings": "ivy.xml", "jars.ivy": tmp_path / "ivy"}
    options += [f"--conf=spark.{key}={value}" for key, value in settings.items()]
    output = run_python(JOB, spark_environment(host, tmp_path), tmp_path, options)
    assert f"RESULT {14972 - 512 - 600}" in output


def test_the_sdist_builds_no_wheel_without_maven(tmp_path):
    (sdist,) = DIST.glob("spark_gpu_arbiter-*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path, filter="data")
    (source,) = tmp_path.iterdir()
    command = [sys.executable, "-m", "build", "--wheel", "--no-isolation", source]
    built = run(*command, env=os.environ | {"PATH": str(tmp_path)}, check=False)
    assert built.returncode != 0 and "needs Maven" in built.stdout + built.stderr

"""The ways in which users start a job, each in a process and JVM of its own."""

import os
import re
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path

import pytest

import gpu_arbiter
from gpu_arbiter import ArbiterUnavailableError, gpu_lease
from gpu_arbiter._driver.session import spark_home
from gpu_arbiter._worker.task import PROTOCOL
from rapids.standin import standin_jar
from support.sessions import JAVA_OPTIONS, PLUGIN, RAPIDS, ROOT, environment, run_tasks

JOB = """
from pyspark.sql import SparkSession
{build}
import gpu_arbiter

@gpu_arbiter.gpu_lease("all")
def task(_):
    import cupy
    lease = gpu_arbiter.current_lease()
    return cupy.empty(lease.mb << 20, "uint8").nbytes >> 20, lease.enforced

print("RESULT", *spark.sparkContext.parallelize([0], 1).map(task).collect()[0])
"""
CONFIGURED = """
from gpu_arbiter import configure
spark = configure(SparkSession.builder).config("spark.master", "local[1]").getOrCreate()
"""
PLAIN = "spark = SparkSession.builder.getOrCreate()"


@pytest.fixture
def launch(host, tmp_path):
    """Runs a job with RAPIDS and its jar set only in spark-defaults.conf."""

    def run(command, build, installed):
        (tmp_path / "job.py").write_text(JOB.format(build=textwrap.dedent(build)))
        (tmp_path / "spark-defaults.conf").write_text(
            f"spark.plugins {RAPIDS}\nspark.jars {standin_jar()}\nspark.ui.enabled false\n"
            f"spark.master local[1]\nspark.driver.extraJavaOptions {JAVA_OPTIONS}\n"
        )
        env = os.environ | environment(host) | {"SPARK_CONF_DIR": str(tmp_path)}
        if installed:
            env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'python'}"
        done = subprocess.run(
            [*command, "job.py"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=170
        )
        return done.stdout + done.stderr

    return run


def submit(*options):
    return [f"{spark_home()}/bin/spark-submit", *options]


def test_python_with_configure_keeps_the_defaults(launch):
    assert "RESULT 6330 ('cupy',)" in launch([sys.executable], CONFIGURED, installed=True)


def test_spark_submit_with_configure_keeps_the_defaults_and_conf(launch):
    command = submit("--conf", "spark.gpuArbiter.jvmPool=2g")
    assert "RESULT 11212 ('cupy',)" in launch(command, CONFIGURED, installed=True)


def test_the_jar_alone_is_enough_with_nothing_installed(launch):
    jars = f"{gpu_arbiter.jar_path()},{standin_jar()}"
    command = submit("--jars", jars, "--conf", f"spark.plugins={PLUGIN},{RAPIDS}")
    assert "RESULT 6330 ('cupy',)" in launch(command, PLAIN, installed=False)


def test_the_other_scala_versions_jar_is_named(launch):
    right = Path(gpu_arbiter.jar_path())
    (wrong,) = set(right.parent.glob("*.jar")) - {right}
    output = launch(submit("--jars", wrong, "--conf", f"spark.plugins={PLUGIN}"), PLAIN, False)
    assert f"Use {right.name}, which `gpu-arbiter jar` prints" in output


def test_the_jar_holds_the_whole_client():
    client = re.compile(r"(gpu_arbiter|startup)/.*\.(py|so)$")
    package = ROOT / "python"
    with zipfile.ZipFile(gpu_arbiter.jar_path()) as jar:
        shipped = {name: jar.read(name) for name in jar.namelist() if client.match(name)}
    files = {str(path.relative_to(package)): path for path in package.rglob("*")}
    assert shipped == {n: path.read_bytes() for n, path in files.items() if client.match(n)}


def test_a_client_of_another_protocol_version_is_refused(sessions):
    def task(_):
        from gpu_arbiter._worker import task as client

        client.PROTOCOL += 1
        with gpu_lease(100):
            pass

    refusal = f"Unavailable.* speaks protocol {PROTOCOL + 1}, but the jar speaks {PROTOCOL}"
    with pytest.raises(Exception, match=refusal):
        run_tasks(sessions.start(), 1, task)


def test_configure_and_status_refuse_a_session_that_runs_without_the_plugin(sessions):
    from pyspark.sql import SparkSession

    spark = sessions.start(plugin=False)
    with pytest.raises(ArbiterUnavailableError, match="already running without the plugin"):
        gpu_arbiter.configure(SparkSession.builder)
    with pytest.raises(ArbiterUnavailableError, match="already running without the plugin"):
        gpu_arbiter.status(spark)

    spark = sessions.start()
    assert gpu_arbiter.configure(SparkSession.builder).getOrCreate() is spark

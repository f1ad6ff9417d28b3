"""Starts Spark's own programs on a simulated host, on loopback."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import gpu_arbiter
from gpu_arbiter._driver.session import spark_home
from hosts.cluster import assigning
from support.sessions import JAVA_OPTIONS, ROOT, environment, own_spark_home
from support.work import eventually


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def spark_environment(host, folder):
    """Nothing of ours is installed in it."""
    return (
        os.environ
        | environment(host)
        | {
            "SPARK_HOME": spark_home(),
            "SPARK_LOCAL_DIRS": str(folder),
            "JAVA_TOOL_OPTIONS": JAVA_OPTIONS,
        }
    )


@contextlib.contextmanager
def serving(port, script, arguments, env, folder):
    """Runs one of Spark's scripts, and yields once it listens on the port."""

    def listening():
        assert process.poll() is None, f"{arguments} has exited"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [f"{spark_home()}/bin/{script}", *map(str, arguments)]
    with subprocess.Popen(command, env=env, cwd=folder, start_new_session=True) as process:
        try:
            eventually(listening, 120)
            yield
        finally:
            os.killpg(process.pid, signal.SIGTERM)


def install(folder, *jars):
    """A Spark with our jar and these among its jars, and the manual's recipe as its defaults."""
    home, page = own_spark_home(folder), (ROOT / "docs/rolling-out.md").read_text()
    for jar in (gpu_arbiter.jar_path(), *jars):
        shutil.copy(jar, home / "jars")
    (home / "conf").mkdir()
    (home / "conf/spark-defaults.conf").write_text(re.search(r"```properties\n([^`]*)", page)[1])
    return str(home)


@contextlib.contextmanager
def standalone(env, folder, *workers):
    """Yields a master's URL. Each worker has two cores, and is given as its GPU addresses."""
    port, local = free_port(), ["--host", "127.0.0.1", "--webui-port", 0]
    url = f"spark://127.0.0.1:{port}"
    master = ["org.apache.spark.deploy.master.Master", *local, "--port", port]
    no_rest = {"SPARK_MASTER_OPTS": "-Dspark.master.rest.enabled=false"}
    with contextlib.ExitStack() as stack:
        stack.enter_context(serving(port, "spark-class", master, env | no_rest, folder))
        for number, addresses in enumerate(workers):
            port, own = free_port(), folder / f"worker-{number}"
            own.mkdir()
            gpus = assigning(own, addresses, None, None)
            options = {"SPARK_WORKER_OPTS": " ".join(f"-D{key}={gpus[key]}" for key in gpus)}
            worker = ["org.apache.spark.deploy.worker.Worker", *local, "--port", port]
            worker += ["--cores", 2, "--memory", "2g", "--work-dir", own / "work", url]
            stack.enter_context(serving(port, "spark-class", worker, env | options, folder))
        yield url


def run_python(code, env, folder, submit=None):
    """The log and the output of a script, run by Python or with these `spark-submit` options."""
    (folder / "job.py").write_text(code)
    launcher = [sys.executable] if submit is None else [f"{spark_home()}/bin/spark-submit", *submit]
    done = subprocess.run(
        [*map(str, launcher), "job.py"],
        env=env,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert done.returncode == 0, done.stdout + done.stderr[-6000:]
    return done.stderr + done.stdout

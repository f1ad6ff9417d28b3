"""Another application on the simulated host: a Python process and a JVM, which take orders."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback

from pyspark import cloudpickle
from pyspark.sql import SparkSession

import gpu_arbiter
from rapids.standin import etl_jar, standin_jar
from support.sessions import JAVA_OPTIONS, QUIET, RAPIDS, ROOT, in_background
from support.work import Signals


class Neighbour:
    """`start` runs it in local mode, so its JVM is its executor."""

    def __init__(self, variables, folder, under=()):
        """`under` is a command that runs it, such as `unshare`."""
        self._answers, self._orders = Signals(folder), 0
        env = dict(os.environ) | dict(variables)
        env["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'python'}"
        self.log = folder / "neighbour.log"
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [*under, sys.executable, "-m", "hosts.neighbour", folder],
                stdin=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                env=env,
                start_new_session=True,
            )

    def start(self, master="local[2]", *, name="neighbour", rapids=None, **settings):
        """Stops its last session, and starts one with these `spark.gpuArbiter.` settings.

        `rapids` is the settings of a stand-in for RAPIDS, if it is to have one.
        """
        conf = {f"spark.gpuArbiter.{key}": str(value) for key, value in settings.items()}
        conf |= {"spark.master": master, "spark.app.name": name}
        conf |= {"spark.plugins": "" if rapids is None else RAPIDS} | (rapids or {})
        self.stop()
        self.jvm_pid = self.submit(lambda _: _start(conf)).result(120)

    def stop(self):
        self.submit(lambda spark: spark and spark.stop()).result(120)

    def submit(self, job):
        """The future of `job(spark)`, whose result must be JSON."""
        self._orders += 1
        cloudpickle.dump((name := f"answer-{self._orders}", job), self._process.stdin)
        self._process.stdin.flush()

        def answer():
            result, error = self._answers.wait(name, 600)
            assert not error, error
            return result

        return in_background(answer)

    def signal(self, number):
        """Reaches its JVM, but not the Python workers, which have a process group of their own."""
        os.killpg(self._process.pid, number)

    def close(self):
        self.signal(signal.SIGKILL)
        self._process.__exit__(None, None, None)


def _start(conf):
    launch = {
        "spark.jars": f"{standin_jar()},{etl_jar()}",
        "spark.driver.extraJavaOptions": JAVA_OPTIONS,
        "spark.log.level": "ERROR",
    }
    builder = SparkSession.builder.config(map=QUIET | launch | conf)
    return gpu_arbiter.configure(builder).getOrCreate()._jvm.ProcessHandle.current().pid()


def _carry_out(answers, name, job):
    try:
        answers.set(name, [job(SparkSession._instantiatedSession), None])
    except Exception:
        answers.set(name, [None, traceback.format_exc()])


if __name__ == "__main__":
    while sys.stdin.buffer.peek(1):
        order = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_carry_out, args=(Signals(sys.argv[1]), *order)).start()

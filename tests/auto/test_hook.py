"""The start-up hook: how it gets into workers, and what happens when it cannot."""

import os
import socket
import subprocess
import sys

import pyspark
import pytest
from pyspark.sql.functions import udf

from auto.jobs import NO_WARM_DAEMON, lease, use
from monitoring.reading import PROMETHEUS, fetch, gauges, ui_url
from support.sessions import ROOT, run_tasks
from support.work import eventually, hold, most_at_once

USERS_SITE = """
import builtins, runpy
builtins.users_code_ran = True
runpy.run_path({simulated!r})
"""

# Edits the worker of 4.3 into its successor's shape: the readers of UDFs return two values.
LATER_WORKER = """
import re, pyspark.worker as worker

source = open({path!r}).read().replace("capture_outputs()", "{surrounding}()")
source, count = re.subn(
    r"func, profiler, deserializer, serializer = (read_udfs|read_udtf)(\\([^)]*\\))",
    r"func, serializer = \\1\\2; profiler, deserializer = None, serializer",
    source,
)
assert count == 2
exec(compile(source, worker.__file__, "exec"), vars(worker))
worker.{surrounding} = vars(worker).pop("capture_outputs")
for name in ("read_udfs", "read_udtf"):
    setattr(worker, name, lambda *args, read=getattr(worker, name): read(*args)[::3])
worker.later = True
"""
has_that_worker = pytest.mark.skipif(pyspark.__version__ < "4.3", reason="It edits that of 4.3")


def leased(_):
    import builtins

    use(1000)
    return lease()[0], hasattr(builtins, "users_code_ran")


def site_folder(sessions, folder, code=""):
    """The user's `sitecustomize` hides the simulated card's, and so has to run it."""
    simulated = os.path.join(
        sessions.host.env()["PYTHONPATH"].split(os.pathsep)[0], "sitecustomize.py"
    )
    (folder / "sitecustomize.py").write_text(USERS_SITE.format(simulated=simulated) + code)
    return {"spark.executorEnv.PYTHONPATH": str(folder)}


@pytest.mark.parametrize("daemon", ["true", "false"])
def test_a_users_sitecustomize_and_ours_both_run(start, sessions, tmp_path, daemon):
    conf = site_folder(sessions, tmp_path) | {"spark.python.use.daemon": daemon}
    assert run_tasks(start(1, conf=conf), 1, leased) == [("leased", True)]
    assert "Automatic leases" not in sessions.log()


def test_a_sitecustomize_that_imports_pyspark_first_does_no_harm(start, sessions, tmp_path):
    conf = site_folder(sessions, tmp_path, "import pyspark.worker, cupy")
    assert run_tasks(start(1, conf=conf), 1, leased) == [("leased", True)]


def later_worker(surrounding):
    return LATER_WORKER.format(path=pyspark.__path__[0] + "/worker.py", surrounding=surrounding)


def names_of_leases(spark, mb):
    """Of four tasks of a UDF, on two workers."""

    def model(_):
        use(mb, 0.2)
        return lease()[0] if lease() else "no lease"

    return [row[0] for row in spark.range(0, 4, 1, 4).select(udf(model)("id")).collect()]


@pytest.mark.parametrize("worker", ["own", pytest.param("later", marks=has_that_worker)])
def test_smoke_of_automatic_leases_and_then_sized_ones(start, sessions, tmp_path, worker):
    """`make test-oldest` also runs it on Spark 3.4."""
    code = later_worker("capture_outputs") if worker == "later" else ""
    spark = start(2, conf=site_folder(sessions, tmp_path, code) | PROMETHEUS)
    assert names_of_leases(spark, 5000) == ["model"] * 4
    assert run_tasks(spark, 1, lambda _: hasattr(pyspark.worker, "later")) == [bool(code)]
    assert most_at_once(run_tasks(spark, 4, lambda _: hold(6000, 0.2))) == 1
    assert sessions.host.failed_allocations() == 0 and "WARN DriverSide" not in sessions.log()
    assert eventually(lambda: gauges(spark)["total_grants"] >= 8)
    assert "<td>model</td>" in fetch(f"{ui_url(spark)}/gpu-memory/")


@has_that_worker
def test_a_worker_of_an_unknown_shape_turns_it_off_aloud(start, sessions, tmp_path):
    code = later_worker("something_new")
    spark = start(1, conf=site_folder(sessions, tmp_path, code))
    assert names_of_leases(spark, 1000)[1:] == ["no lease"] * 3
    sessions.wait_for_log("this release of PySpark lacks what the start-up hook needs")
    assert run_tasks(spark, 1, lambda _: hold(6000, 0))


def test_a_job_that_opts_out_is_not_run_again_and_other_keys_bring_one_warning(start, sessions):
    spark, key = start(1), "spark.gpuArbiter.autoLease"
    spark.conf.set(key, "false")
    assert names_of_leases(spark, 1000) == ["no lease"] * 4
    with pytest.raises(Exception, match="Out of memory allocating"):
        names_of_leases(spark, 9000)
    spark.conf.set(key, "true")
    spark.conf.set("spark.gpuArbiter.jvmPool", "2g")
    assert names_of_leases(spark, 1000) == names_of_leases(spark, 1000) == ["model"] * 4
    sessions.stop()
    (warning,) = (line for line in sessions.log().splitlines() if "WARN DriverSide" in line)
    assert "jvmPool=2g has no effect: it is read only as the application starts" in warning


def test_it_is_silent_and_loads_next_to_nothing(tmp_path):
    """It also runs the `sitecustomize` that it hides."""
    (tmp_path / "sitecustomize.py").write_text("hidden = True")
    code = "import sys, sitecustomize as s; print(s.hidden, *sorted(sys.modules))"

    def modules(*folders):
        env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
        done = subprocess.run([sys.executable, "-B", "-c", code], env=env, capture_output=True)
        assert done.stderr == b"" and done.stdout.startswith(b"True ")
        return set(done.stdout.decode().split())

    added = modules(ROOT / "python/startup", ROOT / "python", tmp_path) - modules(tmp_path)
    ours = {f"gpu_arbiter{name}" for name in ("", "_hook", "._errors", "._libraries", "._worker")}
    assert added == {"__future__", "gpu_arbiter._worker.hook", *ours}


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        ("", "has not run in any task"),
        ("import sys; sys.modules['gpu_arbiter._worker.hook.tasks'] = None", "cannot be hooked"),
        ("import sys; sys.modules['gpu_arbiter._worker.hook.lease'] = None", "hook.lease"),
    ],
)
def test_a_hook_that_cannot_work_leaves_the_job_alone_and_warns_once(
    start, sessions, tmp_path, sabotage, cause
):
    conf = site_folder(sessions, tmp_path, sabotage)
    spark = start(
        2, conf=conf if sabotage else conf | {"spark.executorEnv.PYTHONWARNINGS": "ignore"}
    )
    assert run_tasks(spark, 4, lambda _: use(100) and lease()) == [None] * 4
    sessions.wait_for_log(cause)
    assert sessions.log().count("Automatic leases are off") == 1


@pytest.mark.parametrize("method", ["_named", "_grow", "_add", "_leave"])
def test_a_fault_halfway_through_a_task_does_not_reach_it(start, sessions, method):
    def task(_):
        import cupy

        use(100)
        unasked = sys.modules["gpu_arbiter._worker.hook.lease"].UnaskedLease
        setattr(unasked, method, None)
        return cupy.cuda.runtime.memGetInfo()[0] > 3000 << 20 and bool(use(3000))

    assert run_tasks(start(1), 2, task) == [True, True]
    sessions.wait_for_log("'NoneType' object is not callable")


def test_a_job_whose_executor_stops_answering_goes_on_as_it_would_alone(start, sessions):
    def task(_):
        use(100)
        link = sys.modules["gpu_arbiter"].current_lease()._gpu.link
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            link.port, link._connection = deaf.getsockname()[1], None
            use(3000)
            with pytest.raises(MemoryError):
                use(9000)

    run_tasks(start(1), 1, task)
    sessions.wait_for_log("Connection refused")


def test_jobs_with_no_python_bring_no_warning_and_a_stop_undoes_the_environment(start, sessions):
    spark = start(2, conf=NO_WARM_DAEMON)
    system = spark._jvm.System
    assert spark.range(100).count() == 100
    folder = system.getenv("GPU_ARBITER_FOLDER")
    assert os.stat(folder).st_mode & 0o777 == 0o700
    sessions.stop()
    assert "Automatic leases" not in sessions.log()
    eventually(lambda: not os.path.exists(folder))
    assert folder not in system.getenv("PYTHONPATH") and not system.getenv("PYTHONWARNINGS")

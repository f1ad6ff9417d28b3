"""A real Spark Connect server, and a client that has only `pyspark-client` and our package."""

import json
import os

import pyspark
import pytest

import gpu_arbiter
from platforms.daemons import free_port, run_python, serving, spark_environment
from support.sessions import PLUGIN, ROOT

CLIENT = """
import json, sys
from pyspark.sql import SparkSession
from pyspark.sql.functions import udf
import gpu_arbiter

spark = SparkSession.builder.remote("sc://127.0.0.1:{port}").getOrCreate()

def held():
    import cupy
    array = cupy.empty(1000 << 20, "uint8")
    return repr(sys.modules["gpu_arbiter"].current_lease())

def unedited(_):
    return held()

@gpu_arbiter.gpu_lease(2000)
def edited(_):
    return held()

def refusal(call):
    try:
        call()
    except gpu_arbiter.ArbiterUnavailableError as error:
        return str(error)

answers = [spark.range(1).select(udf(f)("id")).first()[0] for f in (unedited, edited)]
spark.addArtifact(gpu_arbiter.jar_path(), pyfile=True)  # Not needed, and no harm.
answers.append(spark.range(1).select(udf(edited)("id")).first()[0])
answers.append(refusal(lambda: gpu_arbiter.configure(SparkSession.builder)))
answers.append(refusal(lambda: gpu_arbiter.status(spark)))
print(json.dumps(answers))
"""


@pytest.mark.skipif(pyspark.__version__ < "4", reason="3.5's server cannot be kept to loopback")
def test_udfs_lease_with_no_artifact_and_the_drivers_calls_say_what_to_do(host, tmp_path):
    port = free_port()
    settings = {
        "spark.plugins": PLUGIN,
        "spark.gpuArbiter.autoLease": "true",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": port,
        "spark.ui.enabled": "false",
    }
    server = ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer"]
    server += ["--master", "local[1]", "--jars", gpu_arbiter.jar_path()]
    server += [*(f"--conf={key}={value}" for key, value in settings.items()), "spark-internal"]
    client = {"PYTHONPATH": f"{ROOT / 'build/libs/connect'}{os.pathsep}{ROOT / 'python'}"}
    with serving(port, "spark-submit", server, spark_environment(host, tmp_path), tmp_path):
        output = run_python(CLIENT.format(port=port), client, tmp_path)
    unedited, edited, with_artifact, configuring, asking = json.loads(output.splitlines()[-1])
    assert unedited.startswith("Lease(name='unedited'")
    assert edited == with_artifact == "Lease(name='edited', mb=2000, device=0)"
    assert f"Start the server with the jar and --conf spark.plugins={PLUGIN}" in configuring
    assert "GPU Memory tab" in asking

"""What unedited jobs do, and what tests ask about them. Only the driver's side imports ours."""

import sys
import time

from support.work import allocate, eventually

CLIENT = "gpu_arbiter._worker.lease"
LARGEST_MB = 8000 - 600
NO_WARM_DAEMON = {"spark.python.daemon.module": "pyspark.daemon"}


def use(mb, seconds=0.0, library="cupy"):
    """Holds memory for a while, and returns when it did."""
    array = allocate(mb, library)
    began = time.time()
    time.sleep(seconds)
    del array
    return began, time.time()


def lease():
    """The name and size of the lease that is open, without importing the client."""
    client = sys.modules.get(CLIENT)
    found = client and client.current_lease()
    return (found.name, found.mb) if found else None


def attempt():
    from pyspark import TaskContext

    return TaskContext.get().attemptNumber()


def batches(spark, tasks, each):
    """A DataFrame of so many partitions, each of `each` one-row batches."""
    spark.conf.set("spark.sql.execution.arrow.maxRecordsPerBatch", "1")
    return spark.range(0, tasks * each, 1, tasks)


def lease_row(spark, name):
    from gpu_arbiter import status

    def ended():
        return [row for row in status(spark).leases if row.name == name and row.blocks]

    return eventually(ended, 30)[0]

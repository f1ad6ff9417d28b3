"""What the jobs are made of. None of it knows of the plugin."""

import os
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy

from support.work import Signals, allocate

FOLDER = "UNEDITED_FOLDER"
MIB = 1 << 20


def record(what):
    with open(f"{os.environ[FOLDER]}/{what}", "a") as file:
        print(os.getpid(), file=file)


def meet(name, member, members):
    """Makes the tasks' peaks coincide, as they can by chance."""
    Signals(os.environ[FOLDER]).meet(name, member, members)


def array(mb, library):
    """Its `nbytes` is its size."""
    made = tensor(mb) if library == "torch" else allocate(mb, library)
    return SimpleNamespace(kept=made, nbytes=made.size) if library == "rmm" else made


def tensor(mb):
    import torch

    return torch.empty(mb * MIB, dtype=torch.uint8, device="cuda")


def scripted_tensor(mb):
    """TorchScript allocates from C++, and raises plain `RuntimeError`s."""
    import torch

    code = "def make(n: int):\n  return torch.empty([n], dtype=torch.uint8, device='cuda')\n"
    return torch.jit.CompilationUnit(code).make(mb * MIB)


def load(model_mb, activations_mb, seconds=0.0, step_s=0.0):
    """A model that doubles its input. Its weights are ten tensors, and its activations five."""
    record("loads")
    weights = []
    for _ in range(10):
        weights.append(tensor(model_mb // 10))
        time.sleep(step_s)

    def predict(values):
        activations = [tensor(activations_mb // 5) for _ in range(5)]
        time.sleep(seconds)
        return numpy.asarray(values) * (len(weights) // len(activations))

    return predict


def predictor(*sizes):
    """Spark's own `predict_batch_udf`, on such a model."""
    from pyspark.ml.functions import predict_batch_udf
    from pyspark.sql.types import LongType

    return predict_batch_udf(lambda: load(*sizes), return_type=LongType(), batch_size=2)


def rows(spark, tasks):
    """Four rows for each task."""
    return spark.range(0, 4 * tasks, 1, tasks)


def values(frame):
    return [row[0] for row in frame.collect()]


def stream(spark, folder, batches, action):
    """What `action` gives for each micro-batch, which has four tasks of one row."""
    source, results = Path(tempfile.mkdtemp(dir=folder)), []
    for n in range(batches):
        (source / f"{n}.csv").write_text("".join(f"{4 * n + row}\n" for row in range(4)))
    frame = spark.readStream.option("maxFilesPerTrigger", 1).csv(str(source), "id long")
    writer = frame.repartition(4).writeStream.trigger(availableNow=True)
    writer.foreachBatch(lambda batch, _: results.append(action(batch))).start().awaitTermination()
    return results

"""A part of `make demo`: two applications, whose models do not fit together, take turns."""

import os
import sys
import tempfile
from pathlib import Path

from gpu_arbiter import _cuda
from hosts.neighbour import Neighbour
from support.sessions import run_tasks
from support.work import allocate


def predictor(model_mb):
    def task(_):
        loads = not hasattr(sys, "model")
        if loads:
            sys.model = allocate(model_mb)
        return "loaded its model and predicted" if loads else "predicted with the model that it had"

    return lambda spark: run_tasks(spark, 1, task)[0]


def main(folder):
    model_mb = (_cuda.total_bytes(0) >> 20) * 6 // 10000 * 1000
    print(f"Each has a model of {model_mb} MiB, no budget, and no line of ours.")
    applications = {}
    try:
        for name in ("notebook", "batch job"):
            (folder / name).mkdir()
            applications[name] = Neighbour(os.environ, folder / name)
        for name, application in applications.items():
            application.start("local[1]", name=name, autoLease="true")
        for name in ("notebook", "notebook", "batch job", "batch job", "notebook"):
            outcome = applications[name].submit(predictor(model_mb)).result(120)
            print(f"The {name} {outcome}.", flush=True)
    finally:
        for application in applications.values():
            application.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))

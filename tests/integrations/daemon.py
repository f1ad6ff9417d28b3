"""Spark's Python daemon with the libraries imported and the stand-in solvers in place."""

import os
import sys

import pyarrow  # noqa: F401
import spark_rapids_ml.core  # noqa: F401
import xgboost.spark
from pyspark import daemon

from integrations import calls, solvers


def _recording(name, function, device):
    def wrapper(*args, **kwargs):
        calls.record(name, device=device(*args, **kwargs))
        return function(*args, **kwargs)

    return wrapper


def _hide_cudf_if_asked():
    if os.path.exists(f"{os.environ[calls.VARIABLE]}.no-cudf"):
        sys.modules["cudf"] = None


if __name__ == "__main__":
    solvers.install()
    training, model = xgboost.training, xgboost.XGBModel
    training.train = _recording("train", training.train, lambda params, **_: params["device"])
    model.predict = _recording("predict", model.predict, lambda self, *_, **__: self.device)
    os.register_at_fork(after_in_child=_hide_cudf_if_asked)
    daemon.manager()

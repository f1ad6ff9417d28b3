"""Batch inference: only as many workers load the model as there is room for."""

from pyspark.sql import SparkSession
from pyspark.sql.types import LongType

import gpu_arbiter


def load_model():
    import cupy as cp
    import numpy as np

    table = cp.zeros(1 << 26, "int64")  # 512 MiB, kept for as long as the model is.
    table[:100].set(2 * np.arange(100))

    def predict(ids):
        return table[:100].get()[ids]

    return predict


spark = gpu_arbiter.configure(SparkSession.builder).getOrCreate()
lookup = gpu_arbiter.predict_batch_udf(load_model, mb=1000, return_type=LongType(), batch_size=16)

total = sum(value for (value,) in spark.range(100).select(lookup("id")).collect())
print("Total:", total)

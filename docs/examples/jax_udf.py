"""JAX takes its limit from the lease in which it first uses the GPU."""

import pandas as pd
from pyspark.sql import SparkSession
from pyspark.sql.functions import pandas_udf

from gpu_arbiter import configure, gpu_lease

spark = configure(SparkSession.builder).getOrCreate()


@pandas_udf("value long, capped string")
def round_trip(batch: pd.Series) -> pd.DataFrame:
    with gpu_lease(mb=2000) as lease:
        import jax.numpy as jnp

        values = jnp.asarray(batch.to_numpy()).tolist()
        return pd.DataFrame({"value": values, "capped": ", ".join(lease.enforced)})


rows = [row for (row,) in spark.range(0, 4, 1, 1).select(round_trip("id")).collect()]
print(rows)

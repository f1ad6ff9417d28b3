"""xgboost.spark under leases. XGBoost is admitted but not capped, so size the lease for it."""

from pyspark.sql import SparkSession
from xgboost.spark import SparkXGBRegressor

import gpu_arbiter

spark = gpu_arbiter.configure(SparkSession.builder).getOrCreate()
gpu_arbiter.xgboost.enable(fit_mb=4000)

data = spark.range(200).selectExpr("array(float(id % 4)) AS features", "id % 4 * 2 AS label")
model = SparkXGBRegressor(device="cuda", n_estimators=20).fit(data)
(error,) = model.transform(data).selectExpr("max(abs(prediction - label))").first()
print("Largest error:", error)

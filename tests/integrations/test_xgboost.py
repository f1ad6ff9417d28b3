"""The real xgboost.spark on real Spark.

XGBoost links CUDA statically, finds no GPU and computes on the CPU, whatever device it is given.
"""

import pytest
from pyspark.ml.functions import array_to_vector
from xgboost.spark import SparkXGBRegressor, SparkXGBRegressorModel

from gpu_arbiter import status, xgboost
from hosts.cluster import assigning
from integrations.lab import ROWS, run_example
from support.work import eventually


def points(lab, partitions=1):
    return lab.points(partitions).withColumn("features", array_to_vector("features"))


def regressor(**options):
    """These settings keep the data out of cuDF, which needs kernels."""
    return SparkXGBRegressor(
        n_estimators=8, tree_method="approx", enable_sparse_data_optim=True, missing=0.0, **options
    )


def right(model, frame):
    return sum(round(row.prediction) == row.label for row in model.transform(frame).collect())


@pytest.fixture
def no_cudf(lab):
    marker = lab.log.with_suffix(".no-cudf")
    marker.touch()
    yield
    marker.unlink()


def test_two_workers_on_an_executor_that_chose_one_of_two_gpus_are_refused(lab):
    xgboost.enable()
    with pytest.raises(Exception, match="NoGpuError: .*num_workers=1.*local-cluster"):
        regressor(device="cuda", num_workers=2).fit(points(lab, 2))


def test_with_that_remedy_each_has_its_own(labs, tmp_path):
    conf = {**assigning(tmp_path, ["0", "1"], 1, 1), "spark.executor.cores": "1"}
    lab = labs("local-cluster[1,2,2048]", cards=2, reuse=False, conf=conf)
    eventually(lambda: len(status(lab.spark).gpus) == 2, 120)
    xgboost.enable()
    regressor(device="cuda", num_workers=2).fit(points(lab, 2))
    assert {call["lease_uuid"] for call in lab.calls("train")} == {lab.host.uuid(n) for n in (0, 1)}


def test_a_fit_and_a_loaded_models_transform_wait_for_leases(lab, tmp_path):
    xgboost.enable(transform_mb=700)
    estimator = regressor(device="cuda")
    model = lab.gated("SparkXGBRegressor", lambda: estimator.fit(points(lab, 2)))
    model.write().overwrite().save(str(tmp_path))
    loaded = SparkXGBRegressorModel.load(str(tmp_path))

    assert lab.gated("SparkXGBRegressorModel", lambda: right(loaded, points(lab, 2))) == ROWS
    assert lab.leases("train") == {("SparkXGBRegressor", 10000 - 600)}
    assert lab.leases("predict") == {("SparkXGBRegressorModel", 700)}
    # Left alone, the library sends the second partition to the second card.
    assert all(c["device"] == f"cuda:{c['lease_device']}" for c in lab.calls())


def test_auto_gives_a_fit_all_and_runs_the_first_transform_alone(lab):
    xgboost.enable(fit_mb="auto", transform_mb="auto")
    assert right(regressor(device="cuda").fit(points(lab)), points(lab, 2)) == ROWS
    assert lab.leases("train") == {("SparkXGBRegressor", 10000 - 600)}
    assert {name for name, _ in lab.leases("predict")} == {"SparkXGBRegressorModel"}


def test_an_unedited_job_waits_for_leases_only_if_it_asks_for_the_gpu(labs):
    lab = labs(3, reuse=False, autoLease="true")
    assert right(regressor(device="cpu").fit(points(lab)), points(lab)) == ROWS
    assert lab.leases() == {(None, None)}
    model = lab.gated("_train_booster", lambda: regressor(device="cuda").fit(points(lab)))
    assert lab.gated("predict_udf", lambda: right(model, points(lab))) == ROWS


def test_work_on_the_cpu_takes_no_lease(lab):
    xgboost.enable()
    assert right(regressor(device="cpu").fit(points(lab)), points(lab)) == ROWS
    assert lab.leases() == {(None, None)}


def test_the_example_whose_transform_falls_back_to_the_cpu_without_cudf(lab, no_cudf):
    assert run_example("xgboost_regressor.py")["error"] < 0.1
    assert lab.leases("train") == {("SparkXGBRegressor", 4000)}
    assert lab.leases("predict") == {(None, None)}

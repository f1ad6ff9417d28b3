"""The real spark-rapids-ml on real Spark. Only cuML's solvers and the device are stand-ins."""

import math
import os
import sys

import pytest
import spark_rapids_ml.utils
from pyspark.ml import Pipeline
from pyspark.ml.evaluation import MulticlassClassificationEvaluator
from pyspark.ml.tuning import ParamGridBuilder
from spark_rapids_ml.classification import LogisticRegression
from spark_rapids_ml.clustering import DBSCAN, KMeans, KMeansModel
from spark_rapids_ml.knn import ApproximateNearestNeighbors, NearestNeighbors
from spark_rapids_ml.tuning import CrossValidator
from spark_rapids_ml.umap import UMAP

from gpu_arbiter import current_lease, gpu_lease, rapids_ml
from integrations.calls import FILLING_SEED, GREEDY_SEED
from integrations.lab import ALL_MB, CARD_MB, ROWS, run_example
from support.sessions import in_background
from support.work import allocate

SHARE_MB = 10000 // 3 - 600
BY_PARITY = [(n, n % 2) for n in range(ROWS)]


def kmeans(**options):
    return KMeans(k=2, num_workers=1, **options).setFeaturesCol("features")


def fitted_kmeans(output="prediction"):
    model = KMeansModel(cluster_centers_=[[0.0, 0.0], [100.0, 0.0]], n_cols=2, dtype="float32")
    return model.setFeaturesCol("features").setPredictionCol(output)


def logistic():
    return LogisticRegression(standardization=False, num_workers=1).setFeaturesCol("features")


def log_loss():
    return MulticlassClassificationEvaluator(metricName="logLoss")


def labels(frame, column="prediction"):
    return sorted(map(tuple, frame.select("id", column).collect()))


def largest_lease_mb(lab):
    """A lease that the ledger did not size would have the whole card."""
    return max(mb for _, mb in lab.leases())


@pytest.fixture
def setting(lab):
    keys = []
    yield lambda key, value: (keys.append(key), lab.spark.conf.set(key, value))
    for key in keys:
        lab.spark.conf.unset(key)


def test_a_fit_and_a_loaded_models_transform_wait_for_leases(fresh_lab, tmp_path):
    lab = fresh_lab
    rapids_ml.enable()
    model = lab.gated("KMeans", lambda: kmeans().fit(lab.points()))
    model.write().overwrite().save(str(tmp_path))
    loaded = KMeansModel.load(str(tmp_path))

    assert lab.gated("KMeansModel", lambda: labels(loaded.transform(lab.points(2)))) == BY_PARITY
    assert lab.leases("KMeans.fit") == {("KMeans", ALL_MB)}
    assert lab.leases("KMeans.predict") == {("KMeansModel", SHARE_MB)}
    assert all(c["enforced"] == ["cupy", "rmm"] for c in lab.calls())
    # Left alone, the library sends the second partition to the second card.
    assert all(c["device"] == c["lease_device"] for c in lab.calls())
    assert min(lab.host.peak_mb(0), lab.host.peak_mb(1)) == 0
    saved = [path.read_bytes() for path in tmp_path.rglob("part-*")]
    assert saved and not any(b"gpu_arbiter" in content for content in saved)


def test_auto_gives_a_fit_all_and_lets_a_transform_grow(lab):
    rapids_ml.enable(fit_mb="auto", transform_mb="auto")
    assert labels(kmeans().fit(lab.points()).transform(lab.points(2))) == BY_PARITY
    assert lab.leases("KMeans.fit") == {("KMeans", ALL_MB)}
    assert all(
        name == "KMeansModel" and 100 <= mb < 500 for name, mb in lab.leases("KMeans.predict")
    )


def test_an_unedited_fit_and_transform_wait_for_leases(labs):
    lab = labs(3, reuse=False, autoLease="true")
    model = lab.gated("KMeans._train_udf", lambda: kmeans().fit(lab.points()))
    name = "KMeansModel.predict_udf"
    assert lab.gated(name, lambda: labels(model.transform(lab.points(2)))) == BY_PARITY
    assert lab.leases("KMeans.fit") == {("KMeans._train_udf", 100)}  # It grows with its data.
    assert {name for name, _ in lab.leases("KMeans.predict")} == {name}
    logistic().fit(lab.points())
    ((name, mb),) = lab.leases("LogisticRegression.fit")
    # It gets half as much again if nobody has waited for 5 s.
    assert name == "LogisticRegression._train_udf" and mb in (100, 150)


def test_so_do_those_of_pyspark_ml_once_the_library_has_installed_itself(labs):
    lab = labs(3, reuse=False, autoLease="true")
    originals = {name: module for name, module in sys.modules.items() if "pyspark.ml." in name}
    try:
        pytest.importorskip("spark_rapids_ml.install")
        from pyspark.ml.clustering import KMeans as Installed
    finally:
        sys.modules.update(originals)
    model = Installed(k=2).setFeaturesCol("features").fit(lab.points())
    assert labels(model.transform(lab.points(2))) == BY_PARITY
    assert {name for name, _ in lab.leases()} == {"KMeans._train_udf", "KMeansModel.predict_udf"}


def test_an_evaluation_waits_for_a_lease(lab):
    rapids_ml.enable()
    model = logistic().fit(lab.points())
    job = lambda: model._transformEvaluate(lab.points(), log_loss())  # noqa: E731
    assert lab.gated("LogisticRegressionModel", job) == pytest.approx([math.log(2)])


def test_kneighbors_waits_for_a_lease(lab):
    rapids_ml.enable()
    points = lab.points().select("id", "features")
    model = NearestNeighbors(k=1, num_workers=1).setInputCol("features").setIdCol("id").fit(points)
    found = lab.gated("NearestNeighborsModel", lambda: model.kneighbors(points)[2].collect())
    assert sorted((row.query_id, *row.indices) for row in found) == [(n, n) for n in range(ROWS)]


def test_approximate_kneighbors_is_sized_as_a_fit(lab):
    """It builds an index of the whole partition."""
    rapids_ml.enable(fit_mb=4000, transform_mb=150)
    points = lab.points().select("id", "features")
    search = ApproximateNearestNeighbors(k=1, num_workers=1).setInputCol("features").setIdCol("id")
    found = search.fit(points).kneighbors(points)[2].collect()
    assert sorted((row.query_id, *row.indices) for row in found) == [(n, n) for n in range(ROWS)]
    assert lab.leases() == {("ApproximateNearestNeighborsModel", 4000)}


def test_a_fit_of_all_leaves_room_for_nccl(fresh_lab):
    lab = fresh_lab
    rapids_ml.enable()
    kmeans(seed=FILLING_SEED).fit(lab.points())
    assert lab.leases() == {("KMeans", ALL_MB)}
    assert max(lab.host.peak_mb(0), lab.host.peak_mb(1)) > CARD_MB - 300
    assert lab.host.failed_allocations() == 0


def test_umap_waits_for_leases(lab):
    rapids_ml.enable()
    model = lab.gated("UMAP", lambda: UMAP().setFeaturesCol("features").fit(lab.points()))
    assert len(lab.gated("UMAPModel", lambda: model.transform(lab.points()).collect())) == ROWS
    assert lab.leases() == {("UMAP", ALL_MB), ("UMAPModel", SHARE_MB)}


@pytest.mark.parametrize("users, used", [(None, 838), (77, 77)])
def test_dbscan_waits_for_a_lease_and_gets_batches_that_fit(lab, users, used):
    rapids_ml.enable(fit_mb=1000)  # 80% of it is 838 MB.
    options = {"max_mbytes_per_batch": users} if users else {}
    dbscan = DBSCAN(num_workers=1, **options).setFeaturesCol("features").setIdCol("id")
    model = dbscan.fit(lab.points())

    rows = lab.gated("DBSCANModel", lambda: model.transform(lab.points()).collect())
    assert [row.prediction == row.label for row in rows] == [True] * ROWS
    assert {c["batch_mb"] for c in lab.calls()} == {used}
    assert model.cuml_params["max_mbytes_per_batch"] == users


@pytest.mark.skipif(
    not hasattr(spark_rapids_ml.utils, "_concat_with_reserved_gpu_mem"),
    reason="not in this release",
)
def test_the_ratio_for_data_is_of_the_lease(lab, setting):
    rapids_ml.enable(fit_mb=1500)
    setting("spark.rapids.ml.gpuMemRatioForData", "0.5")
    logistic().fit(lab.points())
    # Two of the three columns are features.
    assert [c["reserved_mb"] for c in lab.calls()] == [pytest.approx(500, abs=1)]


def test_under_uvm_it_takes_everything_and_says_that_it_is_uncapped(lab, setting):
    rapids_ml.enable(fit_mb=150, transform_mb=150)  # The solver needs 300.
    setting("spark.rapids.ml.uvm.enabled", "true")
    assert labels(kmeans().fit(lab.points()).transform(lab.points())) == BY_PARITY
    assert lab.leases() == {("KMeans (uncapped)", ALL_MB), ("KMeansModel (uncapped)", ALL_MB)}
    assert all(c["enforced"] == [] for c in lab.calls())


def test_a_fit_that_runs_out_names_its_partition_and_the_remedies(lab):
    rapids_ml.enable()
    wide = lab.points().selectExpr("array_repeat(float(id), 32768) AS features")
    with pytest.raises(Exception, match="GPU lease 'KMeans' of 9400 MiB") as caught:
        kmeans(seed=GREEDY_SEED).fit(wide)
    assert (
        "KMeans ran out of GPU memory on a partition of 40 rows, 5.0 MiB. Spread the data over "
        "more workers (num_workers), or set a smaller spark.gpuArbiter.jvmPool."
    ) in str(caught.value)
    assert lab.host.failed_allocations() == 0


def test_enable_again_changes_the_sizes_and_disable_ends_the_leases(lab):
    rapids_ml.enable(transform_mb=400)
    rapids_ml.enable(transform_mb=500)
    labels(fitted_kmeans().transform(lab.points()))

    def not_the_librarys(batches):
        for batch in batches:
            yield batch[["id"]].assign(leased=current_lease() is not None)

    other = lab.points().mapInPandas(not_the_librarys, "id long, leased boolean")
    assert not any(row.leased for row in other.collect())
    assert lab.leases() == {("KMeansModel", 500)}

    rapids_ml.disable()
    lab.log.write_text("")
    kmeans().fit(lab.points()).transform(lab.points()).collect()
    assert lab.leases() == {(None, None)}


def test_the_example(lab):
    assert run_example("rapids_ml_kmeans.py")["sizes"] == [500, 500]
    assert {name for name, _ in lab.leases()} == {"KMeans", "KMeansModel"}


def test_a_uvm_fit_runs_on_a_worker_that_has_used_cupy_and_rmm(labs):
    lab = labs(1, cards=1)

    def use_both(batches):
        with gpu_lease(1000):
            allocate(1, "cupy"), allocate(1, "rmm")
        for batch in batches:
            yield batch[["id"]].assign(id=os.getpid())

    (pid,) = {row.id for row in lab.points().mapInPandas(use_both, "id long").collect()}
    rapids_ml.enable()
    lab.spark.conf.set("spark.rapids.ml.uvm.enabled", "true")
    kmeans().fit(lab.points())
    assert [(c["lease"], c["pid"]) for c in lab.calls()] == [("KMeans (uncapped)", pid)]


def test_two_chained_transforms_share_one_slot(labs):
    lab = labs(1)
    rapids_ml.enable()
    first = fitted_kmeans("first").transform(lab.points())
    # It must depend on the first, or Spark would drop that.
    shifted = first.selectExpr("id", "array(float(100 - first * 100), 0f) AS features")
    assert labels(fitted_kmeans().transform(shifted)) == [(n, 1 - odd) for n, odd in BY_PARITY]
    assert {name for name, _ in lab.leases()} == {"KMeansModel"}
    assert largest_lease_mb(lab) <= ALL_MB
    assert lab.host.failed_allocations() == 0


def test_a_pipelines_fit_of_all_follows_a_transform_in_its_task(labs):
    lab = labs(4, fresh=True)
    rapids_ml.enable()
    model = Pipeline(stages=[fitted_kmeans("cluster"), logistic().setLabelCol("cluster")])
    model.fit(lab.points())
    # All but the context of the transform's worker.
    assert lab.leases("LogisticRegression.fit") == {("LogisticRegression", ALL_MB - 600)}


def test_a_parallel_cross_validator(labs):
    lab = labs(4)
    rapids_ml.enable()
    estimator = logistic()
    validator = CrossValidator(
        estimator=estimator,
        estimatorParamMaps=ParamGridBuilder().addGrid(estimator.maxIter, [1, 2, 3]).build(),
        evaluator=log_loss(),
        numFolds=3,
        parallelism=3,
    )
    assert validator.fit(lab.points()).avgMetrics == pytest.approx([math.log(2)] * 3)
    assert {name for name, _ in lab.leases()} == {"LogisticRegression", "LogisticRegressionModel"}
    assert largest_lease_mb(lab) <= ALL_MB
    assert lab.host.failed_allocations() == 0


def test_fits_of_all_on_workers_with_contexts_take_turns(labs):
    """Each waiting worker's context is in the way of the other's "all"."""
    lab = labs(4)
    rapids_ml.enable(transform_mb=500)
    for _ in range(2):
        labels(fitted_kmeans().transform(lab.points(4)))
        fits = [in_background(kmeans().fit, lab.points()) for _ in range(3)]
        assert all(len(fit.result(90).cluster_centers_) == 2 for fit in fits)
    assert largest_lease_mb(lab) <= ALL_MB
    assert lab.host.failed_allocations() == 0


@pytest.mark.parametrize("mode, lease", [("observe", "DBSCANModel"), ("off", None)])
def test_observe_and_off_change_nothing(labs, mode, lease):
    lab = labs(2, cards=2, mode=mode)

    def job():
        lab.log.write_text("")
        dbscan = DBSCAN(num_workers=1).setFeaturesCol("features").setIdCol("id")
        dbscan.fit(lab.points()).transform(lab.points()).collect()
        labels(fitted_kmeans().transform(lab.points(2)))
        return sorted((c["call"], c["device"], c.get("batch_mb")) for c in lab.calls())

    rapids_ml.enable(fit_mb=1, transform_mb=1)
    enabled = job()
    assert {name for name, _ in lab.leases("DBSCAN.fit_predict")} == {lease}
    rapids_ml.disable()
    assert enabled == job()

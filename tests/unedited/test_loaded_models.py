"""Models that fit only in some of the slots stay loaded."""

import builtins

import pytest

from gpu_arbiter import status
from support.work import eventually
from unedited.parts import load, predictor, rows, values

STEP_S = 0.1


def test_a_model_that_fits_once_is_loaded_once_in_each_slot(protected):
    @protected(slots=4, imports="torch")
    def run(spark):
        results = values(rows(spark, 48).select(predictor(9000, 300, 0.02, STEP_S)("id")))
        (stage,) = eventually(lambda: [s for s in status(spark).stages if s.retirements >= 3])
        return results, stage

    results, stage = run.results
    assert results == list(range(0, 384, 2))
    # Each kill costs a load that has begun. There are no more once a task has shown the size.
    kills = run.attempts - 48
    assert kills <= 6 and run.loads <= 5 + kills and stage.retirements <= 5


def in_one_worker(frame):
    first, second = (predictor(2500, 300, 0.02, STEP_S) for _ in range(2))
    return frame.select(second(first("id")))


def in_two_workers(frame):
    def score(name):
        def batches(frames):
            if not hasattr(builtins, name):
                setattr(builtins, name, load(3000, 300, 0.02, STEP_S))
            for frame in frames:
                yield frame.assign(id=getattr(builtins, name)(frame["id"]))

        return batches

    return frame.mapInPandas(score("first"), "id long").mapInPandas(score("second"), "id long")


@pytest.mark.parametrize("chain", [in_one_worker, in_two_workers])
def test_two_chained_models_settle(protected, chain):
    conf = {"spark.sql.execution.arrow.maxRecordsPerBatch": "1"}
    run = protected(slots=4, imports="torch", conf=conf)(
        lambda spark: values(chain(rows(spark, 32)))
    )
    assert run.results == list(range(0, 512, 4))
    # The first tasks race, so the count varies. If no model stayed loaded it would be 64.
    assert run.loads <= 40

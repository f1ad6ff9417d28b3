"""``predict_batch_udf``: Spark's, with the model loaded and run under leases."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from gpu_arbiter._boundary import entry
from gpu_arbiter._errors import LeaseTooLargeError
from gpu_arbiter._worker import gpus, model_cache
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.diagnosis import ran_out
from gpu_arbiter._worker.request import LeaseRequest, Mb, parse_size

T = TypeVar("T")
Model = Callable[..., Any]


def predict_batch_udf(
    make_predict_fn: Callable[[], Model],
    *,
    mb: Mb = None,
    **spark_kwargs: Any,
) -> Any:
    """A drop-in for ``pyspark.ml.functions.predict_batch_udf`` that takes a lease for each batch.

    With Spark's, every worker loads the model, however many fit. Here a worker waits for room,
    loads the model once, and stays charged for it::

        classify = predict_batch_udf(load_model, mb=4000, return_type=FloatType(), batch_size=64)

    A model left by an earlier UDF is dropped when its room is needed. If that shows as an
    out-of-memory error, the load or the batch is run once more.

    Args:
        make_predict_fn: As for Spark's. Leases are named after it.
        mb: Room for the model and one batch, as for ``gpu_lease``.
        spark_kwargs: ``return_type``, ``batch_size`` and ``input_tensor_shapes``.
    """
    if not callable(make_predict_fn):
        raise TypeError(f"make_predict_fn must be a function, not {make_predict_fn!r}")
    loader = _Loader(make_predict_fn, parse_size(mb), os.urandom(16).hex())
    from pyspark.ml import functions

    return functions.predict_batch_udf(loader, **spark_kwargs)


class _Loader:
    """Stands in for ``make_predict_fn``. What Spark caches of it does not keep the model alive."""

    def __init__(self, make: Callable[[], Model], size: Size, key: str) -> None:
        self._make = make
        self._size = size
        self._key = key
        self._name = getattr(make, "__name__", type(make).__name__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Spark unpickles the UDF for each task, which tells us that the task uses this model."""
        self.__dict__.update(state)
        model_cache.slot_for(self._key)

    def __call__(self) -> Model:
        import inspect

        mode = gpus.library_mode()
        if mode == "off":
            return self._make()
        with_model = self._with_model
        if mode == "observe":
            with self._lease():
                model = self._make()

            def with_model(use: Callable[[Model], T]) -> T:
                with self._lease():
                    return use(model)

        def predict(*inputs: Any) -> Any:
            return with_model(lambda model: model(*inputs))

        # Spark checks the number of parameters against the input columns.
        predict.__signature__ = with_model(inspect.signature)  # type: ignore[attr-defined]
        return predict

    def _lease(self) -> LeaseRequest:
        return LeaseRequest(self._size, None, self._name, False)

    def _with_model(self, use: Callable[[Model], T]) -> T:
        slot = model_cache.slot_for(self._key)
        while True:
            drops = model_cache.drops
            try:
                with self._lease():
                    return use(self._load(slot) if slot.model is None else slot.model)
            except Exception as error:
                if not (ran_out(error) or isinstance(error, LeaseTooLargeError)):
                    raise
                # A recall may have dropped them already, but too late for this attempt.
                model_cache.drop_those_of_other_tasks()
                if model_cache.drops == drops:
                    raise

    def _load(self, slot: model_cache.Slot) -> Model:
        model_cache.drop_those_of_other_tasks(counted_too=False)
        before_bytes = _live_bytes()
        model = slot.model = self._make()
        slot.counted = _live_bytes() > before_bytes
        return model


@entry()
def _live_bytes() -> int:
    return gpus.find().cap.usage()[1]

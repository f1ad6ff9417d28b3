"""Puts spark-rapids-ml's executor work under leases."""

from __future__ import annotations

import contextlib
import importlib
from typing import Any

from gpu_arbiter._allocators.base import MIB
from gpu_arbiter._boundary import entry
from gpu_arbiter._integrations import intercept
from gpu_arbiter._integrations.leased_udf import Closure, LeasedClosure, replaced, variable
from gpu_arbiter._integrations.release_check import Site, unrecognised
from gpu_arbiter._worker.account import Size
from gpu_arbiter._worker.lease import OpenLease
from gpu_arbiter._worker.request import Mb, parse_size

__all__ = ["disable", "enable"]

_PACKAGE = "spark_rapids_ml"
_CORE, _UMAP = f"{_PACKAGE}.core", f"{_PACKAGE}.umap"
_SELECTS = ("_CumlCommon", "_set_gpu_device")
_FITS = (*_SELECTS, "params", "cuda_managed_mem_enabled")
# A transform with this set, as approximate kneighbors has, holds its whole partition at once.
_WHOLE_PARTITION = "concate_pdf_batches"
_TRANSFORMS = (*_SELECTS, _WHOLE_PARTITION)
_SITES = (
    Site(_CORE, "_call_cuml_fit_func", "mapInPandas", "_train_udf", _FITS),
    Site(_UMAP, "_call_cuml_fit_func_dataframe", "mapInPandas", "_train_udf", _FITS),
    Site(_CORE, "_transform_evaluate_internal", "mapInPandas", "_transform_udf", _TRANSFORMS),
    Site(_CORE, "_transform", "pandas_udf", "predict_udf", _SELECTS),
)

_BATCH_LIMIT = "max_mbytes_per_batch"

# What a fit of "all" keeps from RMM, for NCCL, UCX and cuBLAS, which allocate straight from CUDA.
_MARGIN_BYTES = 512 * MIB


def enable(
    *,
    fit_mb: Mb = "all",
    transform_mb: Mb = None,
) -> None:
    """Makes every later fit and transform of spark-rapids-ml take a lease before it touches CUDA.

    Call it on the driver, and again to change the sizes. Estimators and models are not changed, so
    saved ones load without this package.

    Args:
        fit_mb: The lease of a fit, of ``kneighbors`` and of DBSCAN, as for ``gpu_lease``. With
            ``"all"``, 512 MiB of it is left for NCCL.
        transform_mb: The lease for each batch of a transform or an evaluation, model included.

    Raises:
        RuntimeError: If the installed release is not one whose closures are known.
    """
    fit_size = parse_size(fit_mb, "fit_mb")
    transform_size = parse_size(transform_mb, "transform_mb")
    _check_hooks()

    def wrap(function: Closure, caller: Any) -> Closure:
        is_fit = function.__name__ == "_train_udf" or bool(variable(function, _WHOLE_PARTITION))
        return _Leased(
            function, caller, fit_size if is_fit else transform_size, is_fit
        ).as_function()

    intercept.enable(_PACKAGE, _SITES, wrap)


def disable() -> None:
    """Undoes ``enable``. A DataFrame that was already defined keeps its leases."""
    intercept.disable(_PACKAGE)


def _check_hooks() -> None:
    """Checks what ``confine`` replaces."""
    select = getattr(getattr(importlib.import_module(_CORE), _SELECTS[0], None), _SELECTS[1], None)
    if select is None or "_get_gpu_device" not in select.__code__.co_names:
        raise unrecognised(_PACKAGE, "it does not choose its GPU with _get_gpu_device")


class _Leased(LeasedClosure):
    def __init__(self, function: Closure, caller: Any, size: Size, is_fit: bool) -> None:
        super().__init__(function, type(caller).__name__, size, is_fit)
        # With managed (UVM) or system (SAM) memory the fit is meant to exceed the card: no cap.
        if any(variable(function, f"cuda_{kind}_mem_enabled") for kind in ("managed", "system")):
            self.name, self.size, self.capped = f"{self.name} (uncapped)", "all", False
        self._dbscan_bytes = 0
        if _BATCH_LIMIT in caller.cuml_params:
            self._dbscan_bytes = caller.data_size * (4 if caller.dtype == "float32" else 8)
        self.replicated = bool(self._dbscan_bytes) or function.__module__ == _UMAP
        # Core's fits plan by the lease's size, and need room for NCCL. So they cannot grow.
        if self.size == "auto" and (function.__module__, function.__name__) == (
            _CORE,
            "_train_udf",
        ):
            self.size = "all"

    def confine(self, opened: OpenLease, patches: contextlib.ExitStack) -> None:
        common = importlib.import_module(_CORE)._CumlCommon
        choose = staticmethod(lambda *_, **__: opened.lease.device)
        patches.enter_context(replaced(common, "_get_gpu_device", choose))
        if self.is_fit and self.capped and self.size == "all":
            _withhold_margin(opened)
        if self._dbscan_bytes:
            self._size_dbscan_batches(opened)

    def _size_dbscan_batches(self, opened: OpenLease) -> None:
        """cuML's own rule, 80% of the card less the data, with the lease for the card."""
        arguments = variable(self.function, "params")["cuml_init"]
        room_bytes = 0.8 * _unused_bytes(opened) - self._dbscan_bytes
        # Managed memory lets data pass the lease. Batches of one row would then never finish.
        if not arguments[_BATCH_LIMIT] and (self.capped or room_bytes > 0):
            arguments[_BATCH_LIMIT] = max(1, int(room_bytes / 1e6))


@entry()
def _withhold_margin(opened: OpenLease) -> None:
    margin_bytes = min(_MARGIN_BYTES, max(0, _unused_bytes(opened)) // 2)
    opened.cap.resize(opened, opened.size_bytes, withheld_bytes=margin_bytes)
    opened.cap.trim()


@entry()
def _unused_bytes(opened: OpenLease) -> int:
    _, live_bytes = opened.cap.usage()
    return opened.cap.limit_bytes - live_bytes

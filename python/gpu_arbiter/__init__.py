"""Leases on a Spark executor's GPU memory.

Python workers import this package from the plugin's jar, so it imports only the standard library
until a driver-side function is called.
"""

from typing import TYPE_CHECKING

from gpu_arbiter._errors import (
    ArbiterUnavailableError,
    GpuLeaseError,
    LeaseDeadlockError,
    LeaseTimeoutError,
    LeaseTooLargeError,
    NoGpuError,
)
from gpu_arbiter._gpu_lease import gpu_lease
from gpu_arbiter._lease import Lease, current_lease
from gpu_arbiter._predict import predict_batch_udf
from gpu_arbiter._session import configure, jar_path, status

if TYPE_CHECKING:
    from gpu_arbiter import rapids_ml as rapids_ml
    from gpu_arbiter import xgboost as xgboost

__version__ = "0.1.0"

__all__ = [
    "ArbiterUnavailableError",
    "GpuLeaseError",
    "Lease",
    "LeaseDeadlockError",
    "LeaseTimeoutError",
    "LeaseTooLargeError",
    "NoGpuError",
    "configure",
    "current_lease",
    "gpu_lease",
    "jar_path",
    "predict_batch_udf",
    "status",
]


def __getattr__(name: str) -> object:
    if name not in ("rapids_ml", "xgboost"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return importlib.import_module(f"{__name__}.{name}")

"""Leases on a Spark executor's GPU memory.

Python workers import this package from the plugin's jar, so it imports only the standard library
until a driver-side function is called. The start-up hook imports it in every process, so all but
the errors load on demand.
"""

from gpu_arbiter import _libraries
from gpu_arbiter._errors import (
    ArbiterUnavailableError,
    GpuLeaseError,
    LeaseDeadlockError,
    LeaseTimeoutError,
    LeaseTooLargeError,
    NoGpuError,
)

TYPE_CHECKING = False  # `typing` takes milliseconds to import.
if TYPE_CHECKING:
    from gpu_arbiter import rapids_ml as rapids_ml
    from gpu_arbiter import xgboost as xgboost
    from gpu_arbiter._driver.session import configure, jar_path, status
    from gpu_arbiter._integrations.predict import predict_batch_udf
    from gpu_arbiter._worker.lease import Lease, current_lease
    from gpu_arbiter._worker.request import gpu_lease

__version__ = "0.3.0"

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

_ON_DEMAND = {
    "Lease": "_worker.lease",
    "configure": "_driver.session",
    "current_lease": "_worker.lease",
    "gpu_lease": "_worker.request",
    "jar_path": "_driver.session",
    "predict_batch_udf": "_integrations.predict",
    "rapids_ml": "rapids_ml",
    "status": "_driver.session",
    "xgboost": "xgboost",
}


def __getattr__(name: str) -> object:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = _libraries.load(_ON_DEMAND[name])
    globals()[name] = module if name == _ON_DEMAND[name] else getattr(module, name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_ON_DEMAND})


def _watch_rmm(rmm: object) -> None:
    """An RMM pool can be capped only as it is made, which is often before the first lease."""
    with _libraries.load("_foreign").ignoring(Exception):  # The first lease tries again, and warns.
        _libraries.load("_allocators.rmm").watch(rmm)


_libraries.when_imported("rmm", _watch_rmm)

"""Leases on a Spark executor's GPU memory.

Python workers import this package from the plugin's jar, so it imports only the standard library
until a driver-side function is called.
"""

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
from gpu_arbiter._session import configure, jar_path, status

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
    "status",
]

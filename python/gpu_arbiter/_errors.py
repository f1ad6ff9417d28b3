"""The errors that taking a lease can raise."""


class GpuLeaseError(RuntimeError):
    """A lease was not granted. Raised as such when its task has been killed or has ended."""


class LeaseTooLargeError(GpuLeaseError):
    """No amount of waiting would serve the request, or the process holds more than it asked for."""


class LeaseTimeoutError(GpuLeaseError):
    """The wait passed its ``timeout``, or saw no progress for ``spark.gpuArbiter.stallTimeout``."""


class LeaseDeadlockError(GpuLeaseError):
    """Tasks each hold what another waits for, and none of them can be preempted."""


class NoGpuError(GpuLeaseError):
    """There is no GPU here, and the lease did not pass ``allow_cpu=True``."""


class ArbiterUnavailableError(GpuLeaseError):
    """The task's executor does not run the plugin, or the plugin cannot be reached."""


class TaskKilled(BaseException):
    """Ends an allocation's wait when its task is killed. ``except Exception`` must not catch it."""

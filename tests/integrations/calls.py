"""A log of the solver calls made on workers, each with the lease that it ran under."""

import json
import os
import sys

VARIABLE = "SOLVER_CALLS"
# The seed with which a test asks for a fit that no card can hold.
GREEDY_SEED = 666
# The seed for a fit that takes all that RMM will give it.
FILLING_SEED = 999
NCCL_MB = 300


def record(call, **facts):
    # The daemon imports this before Spark has put the jar on the path.
    lease = "gpu_arbiter" in sys.modules and sys.modules["gpu_arbiter"].current_lease()
    facts |= {"call": call, "pid": os.getpid(), "lease": lease.name if lease else None}
    if lease:
        facts |= {"mb": lease.mb, "lease_device": lease.device, "enforced": lease.enforced}
        facts["lease_uuid"] = lease.uuid
    with open(os.environ[VARIABLE], "a") as log:
        log.write(json.dumps(facts) + "\n")


def read(path, call=None):
    return [c for c in map(json.loads, path.read_text().splitlines()) if call in (None, c["call"])]

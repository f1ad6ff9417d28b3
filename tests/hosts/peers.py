"""Another application's executor, as far as `nodeDir` shows it."""

import contextlib
import fcntl
import json
import os
import uuid

from gpu_arbiter.cli.reservations import read_reservations
from support.sessions import ROOT
from support.work import MIB

SAMPLE = ROOT / "jvm/src/test/resources/reservation-v1.json"


def new_name(node_dir):
    node_dir.mkdir(exist_ok=True)
    return node_dir / f"{uuid.uuid4()}.json"


@contextlib.contextmanager
def peer(node_dir, gpu, mb, *, pid=4_999_999, stranger_mb=0, **more):
    """Holds a reservation like the stored sample. `pid` stands for its JVM."""
    fields = json.loads(SAMPLE.read_text()) | {
        "gpu": gpu,
        "pid": pid,
        "pidNamespace": os.readlink("/proc/self/ns/pid"),
        "budgetBytes": mb * MIB,
        "leastBytes": 0,
        "strangerBytes": stranger_mb * MIB,
        **more,
    }
    path = new_name(node_dir)
    draft = node_dir.parent / path.name
    with draft.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps(fields), file=file, flush=True)
        draft.rename(path)
        yield path


def live(node_dir):
    reservations, warnings = read_reservations(str(node_dir))
    assert not warnings or not node_dir.exists()
    return reservations


def budgets_mb(node_dir):
    return sorted(
        reservation.budget_bytes // MIB
        for reservation in live(node_dir)
        if reservation.budget_bytes
    )

"""Reads the executors' reservations. Any user can write in their folder, so nothing is trusted."""

from __future__ import annotations

import fcntl
import json
import os
import re
import stat
from typing import NamedTuple

DEFAULT_NODE_DIR = "/dev/shm/spark-gpu-arbiter"

_VERSION = 1
_MAX_BYTES = 4096
_MAX_SIZE = 1 << 44
_MAX_WARNINGS = 10
_TRIES = 5
_FILE_NAME = re.compile(r"[0-9a-f-]{36}\.(json|tmp)")


class Reservation(NamedTuple):
    """One executor's budget on one GPU. See docs/internals/records.md."""

    gpu: str
    application: str
    application_name: str
    executor: str
    pid: int
    pid_namespace: str
    budget_bytes: int
    stranger_bytes: int
    user: str
    used_bytes: int
    idle_bytes: int
    waiting_bytes: int
    in_line: bool


def read_reservations(folder: str) -> tuple[list[Reservation], list[str]]:
    """Those of live executors, and warnings about the rest of the folder, which is left as is."""
    try:
        if not stat.S_ISDIR(os.lstat(folder).st_mode):
            return [], [f"{folder} is not a folder, so executors cannot use it."]
        names = sorted(os.listdir(folder))
    except FileNotFoundError:
        # The first executor makes the folder, but any other name is more likely a mistake.
        return [], [] if folder == DEFAULT_NODE_DIR else [f"{folder} does not exist."]
    except OSError as error:
        return [], [f"Cannot read {folder}: {error.strerror}."]
    found, warnings = [], []
    for name in names:
        try:
            if not _FILE_NAME.fullmatch(name):
                raise ValueError("it is not named like a reservation")
            # A file that its executor has just replaced is unlocked too.
            readings = (_read_live(os.path.join(folder, name)) for _ in range(_TRIES))
            if name.endswith(".json") and (live := next(filter(None, readings), None)):
                found.append(live)
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            warnings.append(f"Ignoring {plain(name)} in {folder}: {error}")
    return found, warnings[:_MAX_WARNINGS]


def plain(text: str) -> str:
    """Text from another user, bounded and harmless to a terminal."""
    return "".join(c if c.isprintable() else " " for c in text[:100])


def decode(content: bytes) -> Reservation:
    if len(content) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES} bytes")
    try:
        fields = json.loads(content)
    except (ValueError, RecursionError):
        raise ValueError("it is not JSON") from None
    fields = fields if isinstance(fields, dict) else {}

    def text(name: str) -> str:
        if not isinstance(value := fields.get(name), str):
            raise ValueError(f"it has a bad {name}")
        return plain(value)

    def number(name: str, most: int = _MAX_SIZE) -> int:
        if type(value := fields.get(name)) is not int or not 0 <= value <= most:
            raise ValueError(f"it has a bad {name}")
        return value

    def optional(name: str) -> int:
        return number(name) if name in fields else 0

    if (version := number("version")) != _VERSION:
        raise ValueError(f"it has version {version}, and this release reads version {_VERSION}")
    return Reservation(
        text("gpu"),
        text("application"),
        text("applicationName"),
        text("executor"),
        number("pid", (1 << 31) - 1),
        text("pidNamespace"),
        number("budgetBytes"),
        number("strangerBytes"),
        text("user") if "user" in fields else "",
        max(number("leastBytes", number("budgetBytes")), optional("usedBytes")),
        optional("idleBytes"),
        optional("waitingBytes"),
        optional("ticket") > 0,
    )


def _read_live(path: str) -> Reservation | None:
    if not stat.S_ISREG(os.lstat(path).st_mode):
        raise ValueError("it is not a plain file")
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        reservation = decode(os.read(descriptor, _MAX_BYTES + 1))
        # Executors test with a shared lock too, so this one is in no one's way.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return reservation
        return None
    finally:
        os.close(descriptor)

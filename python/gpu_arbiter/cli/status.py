"""``gpu-arbiter status``: shows this host's GPUs, reservations and strangers."""

from __future__ import annotations

import argparse
import functools
import json
import os
import sys
import time
from typing import Any

from prometheus_client import generate_latest, write_to_textfile

from gpu_arbiter.cli.cards import Card, NvmlUnavailableError, read_cards
from gpu_arbiter.cli.gauges import registry
from gpu_arbiter.cli.occupancy import occupancy
from gpu_arbiter.cli.options import positive_int
from gpu_arbiter.cli.reservations import DEFAULT_NODE_DIR, read_reservations

_JSON_VERSION = 1
_CLEAR_SCREEN = "\x1b[H\x1b[2J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print each reading as a line of JSON")
    form.add_argument(
        "--prometheus",
        nargs="?",
        const="-",
        metavar="FILE",
        help="print each reading as Prometheus gauges, or replace FILE with them",
    )
    parser.add_argument(
        "--watch",
        nargs="?",
        const=2,
        type=positive_int,
        metavar="SECONDS",
        help="repeat until interrupted, by default every 2 seconds",
    )
    parser.add_argument(
        "--node-dir",
        default=DEFAULT_NODE_DIR,
        metavar="FOLDER",
        help="the executors' spark.gpuArbiter.nodeDir (default: %(default)s)",
    )
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    told: set[str] = set()
    try:
        while True:
            host = _read_host(arguments.node_dir)
            if arguments.prometheus is not None:
                _export(parser, host, arguments.prometheus)
                faults = set(filter(None, [host["error"], *host["warnings"]]))
                for fault in sorted(faults - told):
                    print(fault, file=sys.stderr)
                told = faults
            elif arguments.json:
                print(json.dumps(host), flush=True)
            else:
                clear = _CLEAR_SCREEN if arguments.watch and sys.stdout.isatty() else ""
                print(clear + _render(host), flush=True)
            if not arguments.watch:
                return 1 if host["error"] else 0
            time.sleep(arguments.watch)
    except KeyboardInterrupt:
        return 0
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would flush once more at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _export(parser: argparse.ArgumentParser, host: dict[str, Any], path: str) -> None:
    if path == "-":
        sys.stdout.buffer.write(generate_latest(registry(host)))
        sys.stdout.flush()
        return
    # The file is replaced by renaming, which would put one in the place of a pipe or a device.
    if os.path.exists(path) and not os.path.isfile(path):
        parser.error(f"cannot write {path!r}: it is not a plain file")
    try:
        write_to_textfile(path, registry(host))
    except OSError as error:
        parser.error(f"cannot write {path!r}: {error.strerror}")


def _read_host(node_dir: str) -> dict[str, Any]:
    try:
        cards, error = read_cards(), None
    except NvmlUnavailableError as why:
        cards, error = [], f"NVML cannot list the GPUs: {why}. Check that nvidia-smi works here."
    reservations, warnings = read_reservations(node_dir)
    # Another container's executors may have GPUs that this one cannot see.
    unseen = {reservation.gpu for reservation in reservations} - {card.uuid for card in cards}
    cards += [Card(uuid, "Unseen GPU", False, None, None, {}) for uuid in sorted(unseen)]
    return {
        "version": _JSON_VERSION,
        "host": os.uname().nodename,
        "node_dir": node_dir,
        "gpus": [occupancy(c, [r for r in reservations if r.gpu == c.uuid]) for c in cards],
        "warnings": warnings,
        "error": error,
    }


def _render(host: dict[str, Any]) -> str:
    parts = [f"Host {host['host']}, reservations in {host['node_dir']}. Sizes are MiB."]
    parts += map(_render_gpu, host["gpus"])
    if host["error"] or not host["gpus"]:
        parts.append(host["error"] or "This host has no GPU.")
    if host["warnings"]:
        parts.append("\n".join(host["warnings"]))
    return "\n\n".join(parts)


def _render_gpu(gpu: dict[str, Any]) -> str:
    mode = " (exclusive-process mode)" if gpu["exclusive"] else ""
    sizes = {key: _cell(value) for key, value in gpu.items()}
    summary = (
        "{usable_mb} usable, {used_mb} in use; {reserved_mb} reserved, "
        "{stranger_mb} strangers, {room_mb} room"
    ).format(**sizes)
    rows = [
        (
            f"{r['application']} ({r['application_name']}) executor {r['executor']}",
            r["user"],
            *(str(r[key]) for key in ("pid", "budget_mb", "used_mb", "idle_mb", "waiting_mb")),
        )
        for r in gpu["reservations"]
    ]
    rows += [
        (f"stranger {s['command']}", s["user"], str(s["pid"]), "", str(s["used_mb"]))
        for s in gpu["strangers"]
    ]
    lines = [f"{gpu['name']} {gpu['uuid']}{mode}", summary]
    if rows:
        rows.insert(0, ("HOLDER", "USER", "PID", "HELD", "USED", "IDLE", "WAITING"))
        widths = [max(len(row[column]) for row in rows) for column in (0, 1)]
        for holder, user, *numbers in rows:
            cells = "".join(number.rjust(8) for number in numbers)
            lines.append(f"{holder.ljust(widths[0])}  {user.ljust(widths[1])}{cells}")
    return "\n  ".join(lines)


def _cell(value: object) -> str:
    return "?" if value is None else str(value)

"""The ``gpu-arbiter`` command."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from gpu_arbiter import __version__

# Each is a module here, whose `add_arguments(parser)` sets `run`. Only the chosen one is imported.
_COMMANDS = {
    "demo": "run a local Spark job under leases",
    "jar": "print the path of the plugin's jar",
    "doctor": "explain a set-up: the split that it gives, and its problems",
    "status": "show this host's GPUs, reservations and strangers",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="gpu-arbiter", description="Splits a Spark executor's GPU between RAPIDS and Python."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:
            importlib.import_module(f"{__name__}.{name}").add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except FileNotFoundError as error:
        print(f"gpu-arbiter: {error}", file=sys.stderr)
        return 1

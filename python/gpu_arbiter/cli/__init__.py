"""The ``gpu-arbiter`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from gpu_arbiter import __version__, jar_path
from gpu_arbiter.cli import demo


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="gpu-arbiter", description="Splits a Spark executor's GPU between RAPIDS and Python."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("jar", help="print the path of the plugin's jar").set_defaults(run=_jar)
    demo.add_arguments(commands.add_parser("demo", help="run a local Spark job under leases"))
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except FileNotFoundError as error:
        print(f"gpu-arbiter: {error}", file=sys.stderr)
        return 1


def _jar(arguments: argparse.Namespace) -> int:
    print(jar_path())
    return 0

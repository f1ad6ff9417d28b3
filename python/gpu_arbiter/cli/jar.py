"""``gpu-arbiter jar``: prints the jar's path, for ``--jars``."""

import argparse

from gpu_arbiter import jar_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    print(jar_path())
    return 0

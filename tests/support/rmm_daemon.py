"""Spark's Python daemon with CuPy and RMM already imported."""

import cupy  # noqa: F401
import rmm  # noqa: F401
from pyspark import daemon

if __name__ == "__main__":
    daemon.manager()

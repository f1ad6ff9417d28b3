"""Spark's Python daemon with CuPy already imported, so that workers start fast on few cores."""

import cupy  # noqa: F401
from pyspark import daemon

if __name__ == "__main__":
    daemon.manager()

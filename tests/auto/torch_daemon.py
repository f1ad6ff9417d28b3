"""Spark's Python daemon with PyTorch already imported, which takes seconds."""

import torch  # noqa: F401
from pyspark import daemon

if __name__ == "__main__":
    daemon.manager()

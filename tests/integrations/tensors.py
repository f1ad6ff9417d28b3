"""Allocations in any library whose cap can move."""

import importlib.util

import pytest

from support import work

needs_torch = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="make test-torch")
TORCH = pytest.param("torch", marks=needs_torch)


def allocate(mb, library):
    if library != "torch":
        return work.allocate(mb, library)
    import torch

    return torch.empty(mb * work.MIB, dtype=torch.uint8, device="cuda")


def out_of_memory(library):
    module = importlib.import_module(library)
    if library == "cupy":
        return module.cuda.memory.OutOfMemoryError
    return module.cuda.OutOfMemoryError if library == "torch" else MemoryError


def refused(mb, library):
    """The cap refuses it, and not the card."""
    error = out_of_memory(library) if library == "torch" else MemoryError
    with pytest.raises(error, match="allowed" if library == "torch" else "limit"):
        allocate(mb, library)

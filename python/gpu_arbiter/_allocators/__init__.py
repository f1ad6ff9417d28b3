"""Caps the GPU libraries that the user has imported. It never imports one itself."""

from gpu_arbiter._allocators.blocks import Block
from gpu_arbiter._allocators.cap import Cap, cap_for

__all__ = ["Block", "Cap", "cap_for"]

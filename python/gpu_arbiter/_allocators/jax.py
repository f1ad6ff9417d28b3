"""Caps JAX through the options of its CUDA client."""

from __future__ import annotations

import functools
import os
import re
import sys
from types import ModuleType
from typing import Any

from gpu_arbiter._allocators.cap import Cap
from gpu_arbiter._allocators.fixed import FixedAllocator
from gpu_arbiter._boundary import entry
from gpu_arbiter._libraries import original


class JaxAllocator(FixedAllocator):
    def __init__(self, module: ModuleType, device: int, cap: Cap) -> None:
        super().__init__(module, device, cap)
        self._allocator: str | None = None
        bridge = sys.modules["jax._src.xla_bridge"]
        if "cuda" in bridge._backends:
            self._give_up(self._too_late())
            return
        make_client = original(bridge.xla_client, "make_c_api_client", device)

        @functools.wraps(make_client)
        def make_limited_client(
            plugin_name: str, options: Any = None, *rest: Any, **kw: Any
        ) -> Any:
            if plugin_name == "cuda":
                options = self._limit(dict(options or {}))
            return make_client(plugin_name, options, *rest, **kw)

        bridge.xla_client.make_c_api_client = make_limited_client

    @entry(plain=lambda _, options: options)
    def _limit(self, options: dict[str, Any]) -> dict[str, Any]:
        from gpu_arbiter import _cuda

        if self._start_measured():
            if "memory_fraction_policy" in options:  # It would overrule `preallocate`.
                options["memory_fraction"] = _users_fraction(options) or 1.0
                del options["memory_fraction_policy"]
            chosen = {} if self._cap.passive else {"visible_devices": [self._device]}
            return {"preallocate": False, **options, **chosen}
        self._allocator = options.get("allocator", "default")
        total_bytes = _cuda.total_bytes(self._device)
        limit_bytes = self._claim(_users_fraction(options) * total_bytes)
        if limit_bytes is None:
            return options
        # From JAX 0.12 a policy overrules the fraction, and by default lets it take the whole card.
        options.pop("memory_fraction_policy", None)
        options.update(memory_fraction=limit_bytes / total_bytes, visible_devices=[self._device])
        return options

    def _obstacle(self) -> str | None:
        allocator = self._allocator or os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR", "default")
        if allocator.lower() not in ("default", "bfc"):
            return f"XLA_PYTHON_CLIENT_ALLOCATOR={allocator}"
        if flag := re.search(r"--xla_gpu_memory_fraction_policy=\S+", os.getenv("XLA_FLAGS", "")):
            return f"XLA_FLAGS={flag[0]}"
        return None

    def out_of_memory_text(self, error: BaseException) -> str | None:
        return str(error) if str(error).startswith("RESOURCE_EXHAUSTED") else None


def _users_fraction(options: dict[str, Any]) -> float:
    """The most of the card that the options allow, or 0 for no bound."""
    if not (policy := options.get("memory_fraction_policy")):
        return float(options.get("memory_fraction", 0))
    # "0.75" is fixed, "0.75-0.85" grows to the second figure, and "0.75+" grows without bound.
    return 0.0 if policy.endswith("+") else float(policy.rpartition("-")[2])

"""Caps JAX through the options of its CUDA client."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpu_arbiter.allocators.base import Allocator
from gpu_arbiter.allocators.fixed import FixedAllocator


class JaxAllocator(FixedAllocator):
    def __init__(
        self, module: ModuleType, device: int, make_room: Callable[[Allocator, int], bool]
    ) -> None:
        super().__init__(module, device, make_room)
        bridge = sys.modules["jax._src.xla_bridge"]
        if "cuda" in bridge._backends:
            self._give_up(self._too_late())
            return
        make_client = bridge.xla_client.make_c_api_client

        @functools.wraps(make_client)
        def make_limited_client(
            plugin_name: str, options: Any = None, *rest: Any, **kw: Any
        ) -> Any:
            if plugin_name == "cuda":
                options = self._limit(dict(options or {}))
            return make_client(plugin_name, options, *rest, **kw)

        bridge.xla_client.make_c_api_client = make_limited_client

    def _limit(self, options: dict[str, Any]) -> dict[str, Any]:
        from gpu_arbiter import _cuda

        if (allocator := options.get("allocator", "default")) not in ("default", "bfc"):
            self._give_up(f"XLA_PYTHON_CLIENT_ALLOCATOR={allocator} has no limit. Unset it.")
            return options
        total_bytes = _cuda._device(self._device).total_bytes
        limit_bytes = self._claim(float(options.get("memory_fraction", 0)) * total_bytes)
        if limit_bytes is not None:
            options.update(
                memory_fraction=limit_bytes / total_bytes, visible_devices=[self._device]
            )
        return options

    def out_of_memory_text(self, error: BaseException) -> str | None:
        return str(error) if str(error).startswith("RESOURCE_EXHAUSTED") else None

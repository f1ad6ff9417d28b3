"""Caps TensorFlow through its logical device configuration."""

from __future__ import annotations

import functools
import os
import sys
import threading
from types import ModuleType
from typing import Any

from gpu_arbiter._allocators.base import MIB
from gpu_arbiter._allocators.cap import Cap
from gpu_arbiter._allocators.fixed import FixedAllocator
from gpu_arbiter._boundary import entry, nothing
from gpu_arbiter._libraries import original


class TensorFlowAllocator(FixedAllocator):
    """Sets the limit at the last moment: ``set_memory_growth`` raises once there is one."""

    def __init__(self, module: ModuleType, device: int, cap: Cap) -> None:
        super().__init__(module, device, cap)
        self._config = module.config
        eager = sys.modules["tensorflow.python.eager.context"]
        if eager.context_safe() is not None and eager.context_safe()._initialized:
            if self._config.get_visible_devices("GPU"):
                self._give_up(self._too_late())
            return
        initialize = original(eager.Context, "ensure_initialized", device)
        starting = threading.RLock()

        @functools.wraps(initialize)
        def initialize_limited(context: Any) -> None:
            with starting:
                if eager.Context.ensure_initialized is initialize_limited:
                    self._limit()
                    eager.Context.ensure_initialized = initialize
            initialize(context)

        eager.Context.ensure_initialized = initialize_limited

    @entry(plain=nothing)
    def _limit(self) -> None:
        config = self._config
        if not (visible := config.get_visible_devices("GPU")):
            return
        gpus = config.list_physical_devices("GPU")[self._device : self._device + 1]
        if not gpus or gpus[0] not in visible:
            self._give_up(f"the lease's GPU, {self._device}, is not among its visible devices")
            return
        users = config.get_logical_device_configuration(gpus[0]) or []
        if self._start_measured():
            if not self._cap.passive:
                config.set_visible_devices(visible := gpus, "GPU")
            if not any(map(config.get_logical_device_configuration, visible)):
                for gpu in visible:
                    config.experimental.set_memory_growth(gpu, True)
            return
        users_bytes = sum(device.memory_limit for device in users) * MIB
        if (limit_bytes := self._claim(users_bytes)) is None:
            return
        devices = [
            device._replace(memory_limit=device.memory_limit * limit_bytes / users_bytes)
            for device in users
        ]
        config.set_visible_devices(gpus, "GPU")
        config.set_logical_device_configuration(
            gpus[0], devices or [config.LogicalDeviceConfiguration(limit_bytes // MIB)]
        )

    def _obstacle(self) -> str | None:
        # Only its default allocator keeps to a limit. "memory_guard" is a layer over that one.
        allocator = os.environ.get("TF_GPU_ALLOCATOR", "")
        return f"TF_GPU_ALLOCATOR={allocator}" if allocator.startswith("cuda_malloc") else None

    def out_of_memory_text(self, error: BaseException) -> str | None:
        return str(error) if isinstance(error, self._module.errors.ResourceExhaustedError) else None

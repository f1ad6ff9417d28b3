"""Notices that a task trains or predicts with a booster that has a CUDA device."""

from __future__ import annotations

import functools
import re
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpu_arbiter._allocators.library import Hook, Library
from gpu_arbiter._foreign import ignoring

# The device in a pickled booster, whose format is UBJSON. Asking the booster would start CUDA.
_PICKLED_DEVICE = re.compile(rb"\x06deviceSL.{8}(?:cuda|gpu)", re.DOTALL)

_on_gpu: weakref.WeakSet[Any] = weakref.WeakSet()


class XGBoost(Library):
    """Its wheels have no RMM, so it is only measured."""

    @classmethod
    def watch_uses(cls, module: Any, hook: Hook) -> Callable[[], None]:
        _watch(module.Booster, hook)
        return lambda: None


def _watch(booster: Any, hook: Hook) -> None:
    set_param, set_state = booster.set_param, booster.__setstate__

    @functools.wraps(set_param)
    def lease_and_set(self: Any, params: Any, value: Any = None) -> Any:
        params = list(params) if isinstance(params, Iterator) else params
        names_gpu = False
        with ignoring(TypeError, ValueError):  # XGBoost has its own words for these.
            names_gpu = _note_device(
                self, {params: value} if isinstance(params, str) else dict(params)
            )
        if names_gpu:
            hook.use("auto")
        return set_param(self, params, value)

    @functools.wraps(set_state)
    def note_and_set(self: Any, state: Any) -> None:
        with ignoring(TypeError, KeyError):
            if _PICKLED_DEVICE.search(state["handle"]):
                _on_gpu.add(self)
        set_state(self, state)

    booster.set_param, booster.__setstate__ = lease_and_set, note_and_set
    for name in ("inplace_predict", "predict"):
        setattr(booster, name, _leasing(getattr(booster, name), hook))


def _note_device(booster: Any, params: dict[str, Any]) -> bool:
    chosen = [str(params.get(key)) for key in ("device", "tree_method", "predictor")]
    if names_gpu := any(text.startswith(("cuda", "gpu")) for text in chosen):
        _on_gpu.add(booster)
    elif params.get("device"):
        _on_gpu.discard(booster)
    return names_gpu


def _leasing(method: Any, hook: Hook) -> Any:
    @functools.wraps(method)
    def lease_and_call(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self in _on_gpu:
            hook.use("auto")
        return method(self, *args, **kwargs)

    return lease_and_call

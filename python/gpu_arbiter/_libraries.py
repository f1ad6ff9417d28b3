"""The GPU libraries that leases know, and word of when the user's code has imported one."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

# The `Library` in _allocators/ that stands for each module. It is loaded only once that module is.
LIBRARIES = {
    "cupy": "cupy.CupyAllocator",
    "jax": "jax.JaxAllocator",
    "rmm": "rmm.RmmAllocator",
    "tensorflow": "tensorflow.TensorFlowAllocator",
    "torch": "torch.TorchAllocator",
    "xgboost.core": "xgboost.XGBoost",
}

_callbacks: dict[str, list[Callable[[Any], None]]] = {}

# A module whose callbacks were interrupted. Run again, CuPy would make a second, uncapped pool.
_unannounced: dict[str, Any] = {}

_originals: dict[tuple[object, str, int | None], Any] = {}


def library(name: str) -> Any:
    module, _, kind = LIBRARIES[name].partition(".")
    return getattr(load(f"_allocators.{module}"), kind)


def load(name: str) -> Any:
    """A module of this package."""
    return __import__(f"{__package__}.{name}", fromlist=["_"])


def imported(name: str) -> Any:
    """The module, unless it is absent or a thread is still importing it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def when_imported(name: str, callback: Callable[[Any], None]) -> None:
    """Gives ``callback`` the module, now if it is there. What that raises, the import raises."""
    _callbacks.setdefault(name, []).append(callback)
    if module := imported(name):
        callback(module)


def original(owner: object, name: str, device: int | None = None) -> Any:
    """An attribute as it was when first asked for, so that a patch can be made a second time."""
    return _originals.setdefault((owner, name, device), getattr(owner, name))


def rebind(package: str, name: str, old: object, new: object) -> None:
    """Replaces an object in every module of a package that has imported it by name."""
    for module_name, module in list(sys.modules.items()):
        inside = f"{module_name}.".startswith(f"{package}.")
        if inside and getattr(module, "__dict__", {}).get(name) is old:
            setattr(module, name, new)


class _Watcher:
    """An entry for ``sys.meta_path`` that finds nothing itself."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _callbacks or name in sys.modules or _is_finding(name):
            return None
        finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
        spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


def _is_finding(name: str) -> bool:
    """Other people's watchers also search the whole path, and so call back into ours."""
    frame = sys._getframe(1)
    code = frame.f_code
    while frame.f_back is not None:
        frame = frame.f_back
        if frame.f_code is code and frame.f_locals["name"] == name:
            return True
    return False


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        module.__loader__ = module.__spec__.loader = self._loader
        if name in _unannounced:
            sys.modules[name] = _unannounced[name]
        else:
            self._loader.exec_module(module)
            _unannounced[name] = sys.modules.get(name, module)
        for callback in _callbacks[name]:
            callback(_unannounced[name])
        del _unannounced[name]


sys.meta_path.insert(0, _Watcher())

"""Tells an error of ours from a *foreign* one, which the job raised while our code was running.

Its type says nothing: the ``TimeoutError`` of a job's alarm is an ``OSError``, like a socket's.
"""

from __future__ import annotations

import os
import sys

# What our code calls, beside the standard library's files.
_CALLED = frozenset(
    ["cuda", "cupy", "cupy_backends", "gpu_arbiter", "jax", "jaxlib", "numba", "pyspark", "rmm"]
    + ["tensorflow", "torch", "builtins", "importlib", "zipimport"]
)
_STANDARD = os.path.dirname(os.__file__)


def is_foreign(error: BaseException) -> bool:
    """Whether it came out of other code, such as a signal handler, or from another thread.

    One thread can raise only a class in another: one of the job's, or one with no arguments.
    """
    entry = error.__traceback__
    while entry is not None and _is_called(entry.tb_frame.f_globals):
        entry = entry.tb_next
    if entry is None:
        module = sys.modules.get(type(error).__module__)
        return not (error.args and module and _is_called(vars(module)))
    # We also call the special methods of the job's errors, such as __str__.
    name = entry.tb_frame.f_code.co_name
    return name == "__call__" or not name.startswith("__") or not name.endswith("__")


def _is_called(module: dict[str, object]) -> bool:
    name, path = str(module.get("__name__")), str(module.get("__file__"))
    is_standard = path.startswith(_STANDARD) and "-packages" not in path
    return is_standard or name.partition(".")[0] in _CALLED


class ignoring:
    """Like ``contextlib.suppress``, but a foreign error passes. It keeps the error's text."""

    def __init__(self, *kinds: type[Exception]) -> None:
        self._kinds = kinds
        self.text: str | None = None

    def __enter__(self) -> ignoring:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, self._kinds) or is_foreign(error):
            return False
        self.text = f"{type(error).__name__}: {error}"
        return True

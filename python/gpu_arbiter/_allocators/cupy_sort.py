"""Makes CuPy's sorts raise an error when their workspace is refused.

Before CuPy 14.1, Thrust's allocator drops any error and goes on with no workspace, so ``sort``,
``argsort`` and ``lexsort`` return wrong data (cupy/cupy#9894). A cap makes such refusals likely.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpu_arbiter._libraries import original


def guard(cupy: Any) -> None:
    thrust = cupy.cuda.thrust
    if tuple(map(int, cupy.__version__.split(".")[:2])) < (14, 1) and thrust.available:
        for name in ("argsort", "lexsort", "sort"):
            setattr(thrust, name, _raising(cupy.cuda, original(thrust, name)))


def _raising(cuda: Any, sort: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(sort)
    def sort_or_raise(*args: Any) -> None:
        allocator, errors = cuda.get_allocator(), []

        def allocate(size: int) -> Any:
            try:
                return allocator(size)
            except BaseException as error:
                errors.append(error)
                raise

        allocate.__name__ = getattr(allocator, "__name__", "")  # A cap knows RMM's by its name.
        try:
            with cuda.using_allocator(allocate):
                sort(*args)
        finally:
            if errors:
                del errors[1:]
                raise errors.pop()

    return sort_or_raise

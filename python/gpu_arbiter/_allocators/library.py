"""How the start-up hook notices a task's first use of a library, before it makes a CUDA context."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any, Protocol

from gpu_arbiter._allocators.blocks import Start

# Other libraries take these only to check a value's type, or whether there is a GPU.
_HARMLESS = frozenset(["Array", "Tensor", "is_available", "ndarray"])


# Makes a library's own out-of-memory error, from a message.
MakeError = Callable[[str], Exception]


class Hook(Protocol):
    def in_task(self) -> bool: ...

    def awaits_allocation(self) -> bool:
        """Whether only an allocation is to count as a use, since only that shows the card."""

    def use(self, start: Start | None, module: Any = None, error: MakeError = MemoryError) -> bool:
        """Waits for the lease or, with no ``start``, only caps ``module``.

        Returns false if this was not a task's own use. Raises ``error`` if the lease is refused.
        """


class Library:
    """As it stands, a library that is only measured. An ``Allocator`` can also be capped."""

    start: Start | None = "auto"

    # Compiled code reaches it by no name, so it has to be capped before any use.
    capped_at_once = False

    @classmethod
    def watch_uses(cls, module: Any, hook: Hook) -> Callable[[], None]:
        """Returns a function that *arms* the library, so that its next use counts as a first one.

        Here that changes the module's class, and taking any name from it is a use.
        """
        plain: Any = type(module)

        class Names(dict[str, Any]):
            def __missing__(self, name: str) -> Any:
                value = plain.__getattribute__(module, name)
                if name not in _HARMLESS and not name.startswith("__"):
                    caller = str(sys._getframe(1).f_globals.get("__name__"))
                    if not caller.startswith("gpu_arbiter") and hook.use(cls.start, module):
                        module.__class__ = plain
                return value

        class Armed(plain):  # type: ignore[misc]
            # No Python runs for __spec__, since `import` discards what a signal raises then.
            __getattribute__: Any = Names(__spec__=module.__spec__).__getitem__

            def __reduce__(self) -> tuple[Any, ...]:
                return importlib.import_module, (self.__name__,)

        return lambda: setattr(module, "__class__", Armed)

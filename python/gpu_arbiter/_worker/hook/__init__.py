"""The start-up hook of ``spark.gpuArbiter.autoLease``.

This part runs in every Python process of the executor, so it only waits for imports.
"""

from __future__ import annotations

import os

from gpu_arbiter._libraries import LIBRARIES, load, when_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# The executor's folder, if the hook is installed.
folder: str | None = None


def install(own_folder: str) -> None:
    global folder
    folder = own_folder
    _pass_on_by_path_alone(own_folder)
    for name in ("pyspark.accumulators", *LIBRARIES):
        when_imported(name, _watch)


def tell_executor(what: str, text: str = "") -> None:
    """Leaves the file that the executor's ``HookCheck`` looks for. It appears whole."""
    path = f"{folder}/hook-{what}"
    with load("_foreign").ignoring(OSError):
        if not os.path.exists(path):
            with open(f"{path}.{os.getpid()}", "w", encoding="utf-8") as file:
                file.write(text)
            os.replace(file.name, path)


def _watch(module: Any) -> None:
    with load("_foreign").ignoring(Exception) as fault:
        if module.__name__ in LIBRARIES:
            load("_worker.hook.lease").hook.watch(module)
        else:
            load("_worker.hook.tasks").watch(module)
    if fault.text:
        tell_executor("failed", f"{module.__name__} cannot be hooked: {fault.text}")


def _pass_on_by_path_alone(folder: str) -> None:
    """A child that is given another PYTHONPATH would complain aloud of our PYTHONWARNINGS."""
    options = os.environ.pop("PYTHONWARNINGS", "").split(",")
    if others := [x for x in options if x not in ("ignore::gpu_arbiter_hook.Never", "")]:
        os.environ["PYTHONWARNINGS"] = ",".join(others)
    paths = [path for path in os.environ.get("PYTHONPATH", "").split(os.pathsep) if path != folder]
    os.environ["PYTHONPATH"] = os.pathsep.join([folder, *filter(None, paths)])

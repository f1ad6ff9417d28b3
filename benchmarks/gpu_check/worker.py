"""A worker for the GPU check. It calls the method named on each line of input, and answers."""

import contextlib
import importlib
import json
import sys
import types

from gpu_arbiter import gpu_lease

MIB = 1 << 20


class Worker:
    def __init__(self, ticket):
        self._block = contextlib.ExitStack()
        self._arrays = []
        if ticket:  # All that the client asks of Spark.
            context = types.SimpleNamespace(getLocalProperty=lambda key: ticket)
            tasks = types.SimpleNamespace(get=lambda: context)
            sys.modules["pyspark.taskcontext"] = types.SimpleNamespace(TaskContext=tasks)

    def load(self, library):
        importlib.import_module(library)

    def enter(self, mb):
        return self._block.enter_context(gpu_lease(mb, name="check")).uuid

    def allocate(self, library, mb):
        """False if the library ran out of memory."""
        module = importlib.import_module(library)
        try:
            if library == "rmm":
                self._arrays.append(module.DeviceBuffer(size=mb * MIB))
            elif library == "torch":
                self._arrays.append(module.empty(mb * MIB, dtype=module.uint8, device="cuda"))
            else:
                self._arrays.append(module.zeros(mb * MIB, "uint8"))
        except (MemoryError, RuntimeError) as error:
            if not any(text in str(error).lower() for text in ("out of memory", "out_of_memory")):
                raise
            return False
        return True

    def leave(self):
        self._arrays.clear()
        self._block.close()


if __name__ == "__main__":
    worker = Worker(sys.argv[1])
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(worker, method)(*arguments)), flush=True)

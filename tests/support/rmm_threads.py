"""RMM as C++ code uses it: from threads of its own, and with no Python below the resource."""

import ctypes
import importlib.util
import subprocess
from pathlib import Path

from support.work import MIB

_SOURCE = """
#include <rmm/mr/per_device_resource.hpp>
#include <thread>
extern "C" bool allocates(size_t bytes) {
  bool done = false;
  std::thread([&] {
    auto resource = rmm::mr::get_per_device_resource_ref(rmm::cuda_device_id{0});
    cuda::stream_ref stream{cudaStream_t{}};
    try {
      resource.deallocate(stream, resource.allocate(stream, bytes, 256), bytes, 256);
      done = true;
    } catch (std::bad_alloc &) {}
  }).join();
  return done;
}
"""


def build(folder):
    rmm = Path(importlib.util.find_spec("librmm").origin).parent
    headers = [rmm / "include", rmm / "include/rapids", rmm.parent / "nvidia/cu13/include"]
    library = f"{folder}/threads.so"
    command = ["c++", "-std=c++20", "-shared", "-fPIC", *(f"-I{path}" for path in headers)]
    command += ["-xc++", "-", f"-L{rmm}/lib64", "-lrmm", "-o", library]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    return library


def allocates(library, mb, holding_gil):
    kind = ctypes.PyDLL if holding_gil else ctypes.CDLL
    function = kind(library).allocates
    function.restype = ctypes.c_bool
    return function(ctypes.c_size_t(mb * MIB))


def native_resource(mb):
    """The simulated card's resource is written in Python, and RMM's real ones are not.

    So this takes its memory at once, into a pool that lies in a bin, where no cap looks.
    """
    import _simgpu_runtime
    import rmm

    card = _simgpu_runtime.resource(rmm.mr, 0)
    resource = rmm.mr.BinningMemoryResource(card)
    pool = rmm.pylibrmm.memory_resource.PoolMemoryResource(card, mb * MIB, mb * MIB)
    resource.add_bin(1 << 50, pool)
    return resource

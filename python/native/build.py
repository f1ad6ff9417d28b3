"""Compiles torch_patch.cpp into the package, for both architectures, with the `ziglang` wheel."""

import subprocess
import sys
import tempfile
from pathlib import Path

SOURCE = Path(__file__).resolve().with_name("torch_patch.cpp")
OUTPUT = SOURCE.parents[1] / "gpu_arbiter/_allocators"


def build(machine: str, scratch: Path) -> None:
    cc = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu"]
    cc += ["-shared", "-fPIC", "-nostdlib", "-O2", "-s"]
    # Exceptions have to be handled by the libstdc++ that PyTorch has loaded. Zig has none, so the
    # library is linked against an empty one of that name.
    stub = scratch / "stub.so"
    (scratch / "stub.c").write_text("void __cxa_rethrow(void) {}\n")
    subprocess.run([*cc, "-Wl,-soname,libstdc++.so.6", scratch / "stub.c", "-o", stub], check=True)
    cc += ["-std=c++17", "-fexceptions", "-fvisibility=hidden"]
    cc += ["-Wall", "-Werror", "-Wno-return-type-c-linkage"]
    subprocess.run([*cc, SOURCE, stub, "-o", OUTPUT / f"torch_patch-{machine}.so"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for machine in ("x86_64", "aarch64"):
            build(machine, Path(folder))

"""Compiles this folder into the package, for both architectures, with the `ziglang` wheel."""

import subprocess
import sys
import tempfile
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
OUTPUT = FOLDER.parent / "gpu_arbiter/_allocators"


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
    sources = sorted(FOLDER.glob("*.cpp"))
    subprocess.run([*cc, *sources, stub, "-o", OUTPUT / f"native-{machine}.so"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for machine in ("x86_64", "aarch64"):
            build(machine, Path(folder))

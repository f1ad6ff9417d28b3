"""Builds natives.c, which lets a real RAPIDS jar start on the simulated GPU."""

import shutil
import subprocess
from pathlib import Path

from simgpu import build as simgpu_build

_SOURCE = Path(__file__).resolve().with_name("natives.c")
_TIMEOUT_S = 120


def build_natives(root: Path) -> None:
    """Fills `root` so that, ahead of a RAPIDS jar on a class path, it hides the jar's libraries."""
    simgpu_build.main()
    java = _java_properties()
    folder = root / java["os.arch"] / "Linux"
    folder.mkdir(parents=True)
    headers = Path(java["java.home"], "include")
    flags = ["-shared", "-fPIC", "-Wall", "-Werror", f"-I{headers}", f"-I{headers / 'linux'}"]
    cudart = [simgpu_build.LIB / "libcudart.so.13", f"-Wl,-rpath,{simgpu_build.LIB}"]
    library = folder / "libcudf.so"
    subprocess.run(
        [*simgpu_build.CC, *flags, _SOURCE, *cudart, "-o", library], check=True, timeout=_TIMEOUT_S
    )
    for name in ("libcudfjni.so", "libnvcomp.so"):
        shutil.copy(library, folder / name)


def _java_properties() -> dict[str, str]:
    command = ["java", "-XshowSettings:properties", "-version"]
    shown = subprocess.run(command, capture_output=True, text=True, check=True, timeout=_TIMEOUT_S)
    pairs = (line.strip().partition(" = ") for line in shown.stderr.splitlines())
    return {key: value for key, _, value in pairs}

"""Where the sources and the built files are."""

from pathlib import Path

SOURCES = Path(__file__).resolve().parent
BUILD = SOURCES.parents[1] / "build" / "simgpu"
LIB = BUILD / "lib"
OLD_DRIVER_LIB = BUILD / "lib-old-driver"
SITE = BUILD / "site"
STRANGER = LIB / "stranger"

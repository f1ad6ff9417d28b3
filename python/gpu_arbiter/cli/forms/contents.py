"""What is found in a file of settings."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

# A shell's variable or command, or a template's blank. `Outer$Inner` is a class.
PLACEHOLDER = re.compile(r"(?<!\w)\$[\w@*]|\$[A-Z_]{2}|\$[{(]|`|\{\{|<[\w-]+>")
# Stands for a value that something else fills in before Spark sees it. Doctor.scala knows it.
UNKNOWN = "${?}"


class Unreadable(Exception):
    """Why a file has no settings that can be told."""


@dataclass
class Contents:
    form: str = ""  # Empty for a properties file, the only form that Spark itself reads.
    setups: list[tuple[str, dict[str, str]]] = field(default_factory=list)  # Each with its place.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    # The places that have further settings, out of our reach.
    partial: set[str] = field(default_factory=set)
    # By place, the file that Spark reads there instead of spark-defaults.conf.
    own_files: dict[str, str] = field(default_factory=dict)

    def add(self, place: str, pairs: Iterable[tuple[str, str]]) -> None:
        settings = {}
        for key, value in pairs:
            if PLACEHOLDER.search(key):
                self.unchecked.append(f"a key in {place} is not expanded")
                self.partial.add(place)
            elif key.strip().startswith("spark."):
                settings[key.strip()] = UNKNOWN if PLACEHOLDER.search(value) else value.strip()
            else:
                self.notes.append(f"{key} is not a Spark setting, and is left out.")
        self.setups.append((place, settings))

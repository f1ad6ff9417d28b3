"""Lays files of settings over one another, as Spark would."""

from __future__ import annotations

import os
from typing import NamedTuple

from gpu_arbiter._driver.session import PLUGIN
from gpu_arbiter.cli.forms.contents import UNKNOWN, Contents, Unreadable

_MAX_SETUPS = 200
_LOSES_PLUGIN = (
    "The job has a --properties-file of its own, so Spark does not read the defaults that list the "
    "plugin. Copy the plugin's settings into that file, and pass it here before the script. Or, on "
    "Spark 4, add --load-spark-defaults."
)

_Layer = tuple[str, Contents, str, dict[str, str]]  # A file's path, the file, a place in it.


class Setup(NamedTuple):
    at: str  # A prefix for its findings.
    conf: dict[str, str]
    partial: bool  # It has further settings, which may list the plugin.
    problems: list[str]


def setups(files: list[tuple[str, Contents]], overrides: dict[str, str]) -> list[Setup]:
    """Each set-up of a file over each of the files before it."""
    stacks: list[list[_Layer]] = [[]]
    for path, file in files:
        if len(stacks) * len(file.setups) > _MAX_SETUPS:
            raise Unreadable(f"{path!r} makes over {_MAX_SETUPS} set-ups. Check it in parts.")
        stacks = [[*below, (path, file, *setup)] for below in stacks for setup in file.setups]
    return [_flatten(stack, overrides) for stack in stacks]


def _flatten(stack: list[_Layer], overrides: dict[str, str]) -> Setup:
    at = "".join(f"{path}, {place}: " for path, file, place, _ in stack if len(file.setups) > 1)
    read: list[_Layer] = []
    for layer in stack:
        _, file, place, _ = layer
        read = [
            *(_standing_in(file.own_files[place], read) if place in file.own_files else read),
            layer,
        ]
    conf = {key: value for *_, settings in read for key, value in settings.items()} | overrides
    partial = any(place in file.partial for _, file, place, _ in read)
    unread = [layer[-1] for layer in stack if layer not in read]
    lost = any(map(_lists_plugin, unread)) and not _lists_plugin(conf) and not partial
    return Setup(at, conf, partial or lost, [_LOSES_PLUGIN] if lost else [])


def _standing_in(own_file: str, earlier: list[_Layer]) -> list[_Layer]:
    """The earlier file of that name. If there is none, all that are not the cluster's defaults."""

    def named(name: str) -> list[_Layer]:
        return [layer for layer in earlier if os.path.basename(layer[0]) == name]

    defaults = named("spark-defaults.conf")
    return named(os.path.basename(own_file)) or [
        layer for layer in earlier if layer not in defaults and not layer[1].form.startswith("EMR")
    ]


def _lists_plugin(conf: dict[str, str]) -> bool:
    lists = (value for key, value in conf.items() if key.startswith("spark.plugins"))
    return any(PLUGIN in value or value == UNKNOWN for value in lists)

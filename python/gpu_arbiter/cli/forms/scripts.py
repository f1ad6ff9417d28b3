"""Reads the Spark commands of a shell script, or pasted options. It runs and expands nothing."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gpu_arbiter.cli.forms.contents import PLACEHOLDER, Contents, Unreadable

FORM = "spark-submit's options"

_LAUNCHERS = r"spark\d?-(submit|shell|sql)|pyspark|sparkR|start-(thrift|connect-)server\.sh"
HINT = re.compile(rf"(?<![\w.-])({_LAUNCHERS}|--conf|--master)(?![\w.-])")
_SETTING = re.compile(r"(?<![\w./-])spark\.[\w.-]+[\s=]|spark-submit\s+-")
_PREFIX = re.compile(r"\w+=|([$!{]|do|else|env|exec|if|nohup|sudo|then|time)$")
_APPLICATION = (".py", ".jar", ".R")
_FLAGS = {"--load-spark-defaults", "--supervise", "--verbose", "-v"}
_NO_JOB = {"--help", "-h", "--kill", "--status", "--version"}
_OPTIONS = {"--master": "spark.master", "--executor-cores": "spark.executor.cores"}

# `shlex` ends a word at a `#` within it, and knows neither `$(...)` nor here-documents.
_QUOTED = r"""\\[ \t]*\n|\\(.)|'([^']*)'|"((?:\\[\s\S]|[^"\\])*)["]"""
_BLANK = r"\$\((?![^()]*spark-submit)(?:[^()]|\([^()]*\))*\)|`[^`]*`|\$\{[^{}]*\}|\{\{[^{}]*\}\}"
_TOKEN = re.compile(
    r"""(?:[^\S\n]|\\[ \t]*(?:\n|\Z)|#.*)+|(?P<end>[\n;&|()])|<<-? *["'\\]?(?P<tag>\w+)["']?|"""
    rf"""(?P<word>(?:{_QUOTED}|{_BLANK}|[^\s;&|()'"\\])+)"""
)


def read(text: str, over_others: bool) -> Contents:
    file = Contents(FORM)
    commands = [(line, words, _launcher(words)) for line, words in _commands(text + "\n", file)]
    # Pasted options have no launcher, and a wrapper of the user's own has an unknown one.
    wrapped = all(start is None for _, _, start in commands)
    for line, words, start in commands:
        if wrapped and _has_options(words):
            start = 0
        if start is not None:
            words = _options(f"line {line}", words[start:], file, over_others)
        if any(map(_SETTING.search, words)):
            file.unchecked.append(f"line {line} has settings that are no Spark command's options")
    if not file.setups:
        raise Unreadable("it has no command that starts a Spark application")
    return file


def _launcher(words: list[str]) -> int | None:
    """Where the options start. Only its arguments tell `ssh host pyspark` from `pip install`."""
    first = next((word for word in words if not _PREFIX.match(word)), "")
    for index, word in enumerate(words):
        if re.fullmatch(_LAUNCHERS, word.rpartition("/")[2]) and first not in ("echo", "printf"):
            rest = words[index + 1 :]
            has_job = any(w.endswith(_APPLICATION) or "$" in w for w in rest)
            runs = word == first or _has_options(rest) or (word.endswith("submit") and has_job)
            return index + 1 if runs and _NO_JOB.isdisjoint(rest[:1]) else None
    return None


def _has_options(words: list[str]) -> bool:
    return any(word.partition("=")[0] in ("--conf", "--master") for word in words)


def _options(place: str, words: list[str], file: Contents, over_others: bool) -> list[str]:
    """Adds one command's settings to `file`, and returns the words that Spark passes over."""
    rest, pairs, named, others, opaque = iter(words), [], [], [], False
    for word in rest:
        option, equals, value = word.partition("=")
        if not word.startswith("-") or word in _FLAGS:
            others.append(word)
            if word.endswith(_APPLICATION):
                break
            opaque = opaque or bool(PLACEHOLDER.search(word))
            continue
        value = value if equals else next(rest, "")
        if option in _OPTIONS:
            named.append((_OPTIONS[option], value))
        elif option in ("--conf", "-c"):
            key, equals, setting = value.partition("=")
            if equals or PLACEHOLDER.search(key):
                pairs.append((key, setting))
            elif not opaque:  # Or else it may be the application's own option.
                raise Unreadable(f"a --conf in {place} is not followed by KEY=VALUE")
        elif option.endswith("properties-file"):
            if not over_others:
                raise Unreadable(f"{place} has a {option} of its own. Pass that file before this")
            file.unchecked.append(f"the {option} of {place}, for which earlier files stand in")
            if option == "--properties-file" and "--load-spark-defaults" not in words:
                file.own_files[place] = value
        elif _SETTING.match(value):
            others.append(value)
    if opaque:
        file.unchecked.append(f"an argument in {place} is not expanded, and may hold options")
        file.partial.add(place)
    file.add(place, pairs + named)
    return [*others, *rest]


def _commands(text: str, file: Contents) -> Iterator[tuple[int, list[str]]]:
    """Each command's first line and words. A here-document is one more word."""
    words: list[str] = []
    at, line, start, tag, ended, is_spark = 0, 1, 1, "", "", False
    while at < len(text):
        token = _TOKEN.match(text, at)
        if token is None:
            raise Unreadable(f"a quote in line {line} is not closed")
        end, tag = token.end(), token["tag"] or tag
        if token["word"]:
            word = re.sub(_QUOTED, lambda m: m[m.lastindex] if m.lastindex else "", token["word"])
            if ended and not (ended == "\n" and is_spark and word.startswith("--")):
                yield start, words
                words, is_spark = [], False
            elif ended and not words[0].startswith("-"):
                file.notes.append(f"Line {line} is read as if the one before ended in a backslash.")
            start, ended = start if words else line, ""
            words.append(word)
            is_spark = is_spark or words[0].startswith("--") or bool(HINT.search(word))
        elif token["end"] and words:
            ended = ended or token["end"]
            if tag and token["end"] == "\n":
                last = re.compile(rf"(?m)^[ \t]*{tag}$").search(text, end)
                end, tag = last.end() if last else len(text), ""
                words.append(text[at:end])
        at, line = end, line + text.count("\n", at, end)
    yield start, words

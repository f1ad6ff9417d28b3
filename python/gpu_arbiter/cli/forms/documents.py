"""Reads EMR's and Databricks's JSON, a SparkApplication's YAML, and a bare block of settings."""

from __future__ import annotations

import json
import re
from typing import Any

from gpu_arbiter.cli.forms.contents import Contents, Unreadable

_KEY = r"(?<![\w.-])spark\.[\w.-]+"
_POD_GPU = (
    "The executors of application {} get their GPUs from executor.gpu, and use those. Spark does "
    "not assign them to tasks, which spark-rapids-ml and xgboost.spark need GPU amounts for."
)
_MAX_NODES = 20_000
_MAX_DEPTH = 50
_MAX_TEXT = 1 << 21
_TOO_BIG = (
    f"it has over {_MAX_NODES} values or 2 MiB of text, with those of aliases, "
    "or is nested too deeply"
)


def read(text: str, syntax: str) -> Contents:
    nodes: list[Any] = []
    try:
        roots = [json.loads(text, parse_int=str)] if syntax == "JSON" else _load_yaml(text)
        _walk(roots, nodes)
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON: {error}") from None
    except RecursionError:
        raise Unreadable(_TOO_BIG) from None
    mappings = [node for node in nodes if isinstance(node, dict)]
    file = Contents()
    used: set[tuple[str, int]] = set()

    def pairs(block: Any) -> list[tuple[str, str]]:
        if not isinstance(block, dict):
            file.unchecked += ["a block of settings is no mapping"] if block else []
            return []
        used.update((key, id(value)) for key, value in block.items())
        flat = {key: v for key, v in block.items() if not isinstance(v, (dict, list))}
        file.unchecked += [f"{key}, which has no plain value" for key in block if key not in flat]
        return [(key, v if isinstance(v, str) else json.dumps(v)) for key, v in flat.items()]

    # EMR on EC2 capitalises its keys, and EMR Serverless and EMR on EKS do not.
    lowered = [{key.lower(): value for key, value in node.items()} for node in mappings]
    if classified := [node for node in lowered if "classification" in node]:
        file.form = f"EMR's classification {syntax}"
        ours = [node for node in classified if node["classification"] == "spark-defaults"]
        found = [pair for node in ours for pair in pairs(node.get("properties"))]
        file.add("spark-defaults", [("spark.master", "yarn"), *found])
        if len(ours) > 1:
            file.unchecked.append("the values that a later spark-defaults overrides")
    for node in mappings:
        number = len(file.setups) + 1
        if node.keys() & {"spark_conf", "spark_version"}:
            file.form = f"Databricks's cluster {syntax}"
            file.add(f"cluster {number}", pairs(node.get("spark_conf")))
        elif node.keys() & {"sparkConf", "mainApplicationFile"}:
            file.form, executor = f"a SparkApplication's {syntax}", node.get("executor")
            cores = executor.get("cores") if isinstance(executor, dict) else None
            own = [("spark.executor.cores", cores)] if isinstance(cores, str) else []
            found = [("spark.master", "k8s://"), *pairs(node.get("sparkConf")), *own]
            file.add(f"application {number}", found)
            if isinstance(executor, dict) and executor.get("gpu"):
                file.notes.append(_POD_GPU.format(number))
        elif _has_settings(node, set()) and any(node is root for root in roots):
            file.form = f"a block of settings in {syntax}"
            file.add(f"block {number}", pairs(node))
        for key in node.keys() & {"existing_cluster_id", "policy_id", "sparkConfigMap"}:
            file.unchecked.append(f"the settings that {key} refers to")
            file.partial.update(place for place, _ in file.setups[number - 1 :])
    if not file.setups:
        raise Unreadable(f"it is {syntax} with no Classification, spark_conf or sparkConf")
    if any(_has_settings(node, used) for node in nodes):
        file.unchecked.append("settings in other parts of the file, such as a job's arguments")
    return file


def _has_settings(node: Any, used: set[tuple[str, int]]) -> bool:
    if isinstance(node, dict):
        return any(re.fullmatch(_KEY, k) and (k, id(v)) not in used for k, v in node.items())
    return isinstance(node, str) and bool(re.search(f"{_KEY}=", node))


def _load_yaml(text: str) -> list[Any]:
    import yaml

    text = re.sub(r"\{\{[^{}\n]*\}\}", "$__", text)  # A template's blank would be a mapping.
    try:
        # Parsing is slow, so a long or deep file is refused part way.
        depth = 0
        for count, event in enumerate(yaml.parse(text, yaml.BaseLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if count > _MAX_NODES or depth > _MAX_DEPTH:
                raise Unreadable(_TOO_BIG)
        return list(yaml.load_all(text, yaml.BaseLoader))  # It makes every scalar a string.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}" if mark else ""
        raise Unreadable(f"it is not YAML{where}. Remove tabs, or render a template") from None


def _walk(node: Any, nodes: list[Any], length: int = 0) -> int:
    """Lists the nodes in their order, an alias's each time, and applies YAML's merge keys.

    Returns the `length` of all text so far.
    """
    nodes.append(node)
    length += sum(map(len, node if isinstance(node, dict) else [node] if type(node) is str else []))
    if len(nodes) > _MAX_NODES or length > _MAX_TEXT:
        raise Unreadable(_TOO_BIG)
    for child in node.values() if isinstance(node, dict) else node if type(node) is list else ():
        length = _walk(child, nodes, length)
    if isinstance(node, dict) and (merged := node.pop("<<", None)):
        for base in merged if isinstance(merged, list) else [merged]:
            for key in base if isinstance(base, dict) else ():
                node.setdefault(key, base[key])
    return length

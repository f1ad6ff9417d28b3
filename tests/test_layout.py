"""The rules of docs/internals/architecture.md that the compilers do not check."""

import ast
import graphlib
import re

from support.sessions import ROOT

SCALA = ROOT / "jvm/src/main/scala/gpuarbiter"
PYTHON = ROOT / "python/gpu_arbiter"


def dependencies(root, suffix, pattern):
    """What each folder or top-level module imports of the others."""
    graph = {}
    for path in root.rglob(f"*{suffix}"):
        own = path.relative_to(root).parts[0].removesuffix(suffix)
        graph.setdefault(own, set()).update(set(re.findall(pattern, path.read_text())) - {own})
    return graph


def test_no_scala_package_depends_on_another_in_a_circle():
    graph = dependencies(SCALA, ".scala", r"import gpuarbiter\.([a-z]+)")
    graphlib.TopologicalSorter(graph).prepare()
    assert graph["ledger"] == {"budget"}


def test_no_python_package_depends_on_another_in_a_circle():
    graph = dependencies(PYTHON, ".py", r"from gpu_arbiter(?:\.| import )(\w+)")
    graphlib.TopologicalSorter(graph).prepare()
    below = {"_boundary", "_cuda", "_errors", "_foreign", "_libraries"}
    assert graph["_allocators"] == below
    assert graph["_worker"] == below | {"_allocators"}


def test_no_python_module_imports_another_in_a_circle():
    """Imports inside functions count, and so do those for the type checker."""
    paths = [path for path in PYTHON.rglob("*.py") if path != PYTHON / "__init__.py"]
    names = [".".join(path.relative_to(PYTHON.parent).with_suffix("").parts) for path in paths]
    graph = {name.removesuffix(".__init__"): set() for name in names}
    for path, imported in zip(paths, graph.values()):
        for node in ast.walk(ast.parse(path.read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else []:
                member = f"{node.module}.{alias.name}"
                imported.add(member if member in graph else node.module)
    graphlib.TopologicalSorter(graph).prepare()
    assert "gpu_arbiter._worker.diagnosis" in graph["gpu_arbiter._worker.lease"]


def test_each_folder_of_the_ledger_uses_only_those_below_it():
    graph = dependencies(SCALA / "ledger", ".scala", r"import gpuarbiter\.ledger\.([a-z]+)")
    assert {folder: used for folder, used in graph.items() if folder.islower()} == {
        "state": set(),
        "metering": {"state"},
        "sizing": {"state"},
        "reporting": {"state", "sizing"},
        "policy": {"state", "sizing", "reporting"},
        "changes": {"state", "metering", "sizing", "reporting", "policy"},
    }


def test_only_one_folder_changes_the_ledgers_state():
    assignment = re.compile(r"\b([a-z]\w*|_)\.[a-z]\w* (\+|-|--|\|\||::)?= ")
    files = (SCALA / "ledger").rglob("*.scala")
    assert {p.parent.name for p in files if assignment.search(p.read_text())} == {"changes"}

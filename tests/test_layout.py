"""The rules of docs/internals/architecture.md that the compilers do not check."""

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
    assert graph["_allocators"] == {"_cuda", "_errors", "_libraries"}
    assert graph["_worker"] == {"_cuda", "_errors", "_libraries", "_allocators"}


def test_only_transitions_and_its_charges_change_the_ledgers_state():
    assignment = re.compile(r"\b[a-z]\w*\.[a-z]\w* (\+|-|--|\|\||::)?= ")
    changing = {p.name for p in (SCALA / "ledger").iterdir() if assignment.search(p.read_text())}
    assert changing == {"Charges.scala", "Transitions.scala"}

"""`make bench`: measures every row, and writes the figures into docs/ and the README."""

import argparse
import os
import platform
import re
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[1:1] = [str(ROOT / "python"), str(ROOT / "tests")]

import pyspark  # noqa: E402

import automatic  # noqa: E402
import lending  # noqa: E402
import load  # noqa: E402
import overhead  # noqa: E402
import rows  # noqa: E402
import sharing  # noqa: E402
import throughput  # noqa: E402
from simgpu import Host, exact_card  # noqa: E402
from support.sessions import Sessions  # noqa: E402

PERFORMANCE = ROOT / "docs/internals/performance.md"
FIXED = "The most workers that cannot run out"

# The README's rows: how each one's name starts, the job, and what it is compared with.
HEADLINES = [
    ("A batch job beside", "A batch job that shares a card with a notebook", "Half a card each"),
    ("Two equal", "Two equal applications that crowd one card", "Half a card each"),
    ("Unedited MiniLM", "Unedited MiniLM under `autoLease`, with memory to spare", "No plugin"),
    ("Its model loads", "The same, counting model loads", "No plugin"),
    (
        "Unedited CuPy: 5%",
        "400 unedited CuPy tasks under `autoLease`: 5% need 9000, the rest 1200",
        "Leases with exact sizes",
    ),
    ("Unedited PyTorch: 5%", "The same in unedited PyTorch", "Unedited CuPy"),
    ("400 tasks: 5%", "400 tasks with exact sizes: 5% ask 9000, the rest 1200", FIXED),
    ("400 tasks: sizes", "The same, with sizes from 1000 to 8000", FIXED),
    ("400 tasks: all", "The same, if all ask 2800", FIXED),
]


def write_between_marks(page, text, mark="make bench"):
    marked = rf"(?s)(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)"
    page.write_text(re.sub(marked, lambda _: text, page.read_text()))


def headline(results):
    def row(start):
        return next(row for row in results if row.work.startswith(start))

    lines = ["| Job | Compared with | Result |", "|---|---|---|"]
    for start, job, beside in HEADLINES:
        found = row(start)
        measure = "throughput" if found.at_least else "time" if found.unit else "loads"
        lines.append(f"| {job} | {beside} | {found.figure:.2f}x the {measure} |")
    without, within = row("Skewed tasks out").figure, row("Tasks out").figure
    lines += [
        "",
        f"With no plugin, {without:.0f} of the 400 tasks that need 9000 or 1200 ran out of memory; "
        f"under leases, {within:.0f}.",
    ]
    return "\n".join(lines) + "\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["overhead", "lending", "load", "throughput", "automatic", "model", "sharing"]
    parser.add_argument("--only", choices=parts, nargs="+", help="print, and write nothing")
    only = parser.parse_args().only
    parts = only or parts
    for module in (overhead, lending, load, automatic, sharing):
        pyspark.cloudpickle.register_pickle_by_value(module)

    with tempfile.TemporaryDirectory() as folder:
        sessions = Sessions(Host(Path(folder), [exact_card()]), Path(folder), java_options="")
        results = overhead.measure(sessions) if "overhead" in parts else []
        loans = lending.table(sessions, folder) if "lending" in parts else ""
        results += load.measure(sessions) if "load" in parts else []
        unedited = []
        if "automatic" in parts:
            unedited = [
                automatic.cpu_only(sessions),
                automatic.start_up(),
                automatic.stream(sessions),
            ]
            unedited += automatic.minilm(sessions)
    unedited += automatic.throughput() if unedited else []
    unedited += automatic.large_model() if "model" in parts else []
    shared = sharing.measure() if "sharing" in parts else []
    results += throughput.measure() if "throughput" in parts else []
    text = (
        f"Measured on {os.cpu_count()} {platform.machine()} cores with Spark {pyspark.__version__} "
        f"and Python {platform.python_version()}, on the simulated GPU.\n\n{rows.table(results)}\n"
        f"\n{loans}\n"
    )
    print(text, rows.table(unedited), rows.table(shared), sep="\n\n")
    if not only:
        write_between_marks(PERFORMANCE, text)
        write_between_marks(PERFORMANCE, f"{rows.table(unedited)}\n", "automatic")
        write_between_marks(PERFORMANCE, f"{rows.table(shared)}\n", "sharing")
        write_between_marks(ROOT / "README.md", headline(results + unedited + shared))
        rows.plot(results, PERFORMANCE.with_suffix(".png"))


if __name__ == "__main__":
    main()

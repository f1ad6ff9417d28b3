"""`make bench`: measures every row, and writes the figures into docs/ and the README."""

import argparse
import os
import platform
import re
import statistics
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


def write_between_marks(page, text, mark="make bench"):
    marked = rf"(?s)(?<=<!-- {mark} -->\n).*?(?=<!-- end -->)"
    page.write_text(re.sub(marked, lambda _: text, page.read_text()))


def headline(results):
    def row(start):
        return next(row for row in results if row.work.startswith(start))

    def median(samples):
        return f"{statistics.median(samples):.0f}"

    loads = row("The loads that it begins")
    return f"""\
- **A job that finishes.** Of 400 tasks, 5% need 9000 MiB and the rest 1200. With no plugin, \
{median(row("Skewed tasks out").ours)} run out of memory; under leases with a size, \
{median(row("Tasks out").ours)}. They have {row("400 tasks: 5%").ratio} the throughput of the \
most workers that cannot run out.
- **A model that stays loaded.** 48 unedited tasks on four slots need a model that fits only once. \
They begin {median(loads.ours)} loads in all.
- **A card that is shared.** A batch job beside a notebook has {row("A batch job beside").ratio} \
the throughput that it has on half of the card. Two equal applications that crowd a card take \
{row("Two equal").ratio} their time on halves.
- **The cost.** With memory to spare, unedited MiniLM takes {row("Unedited MiniLM").ratio} its \
time with no plugin. On a full card, unedited CuPy has {row("Unedited CuPy: 5%").ratio} the \
throughput of leases with exact sizes.
"""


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

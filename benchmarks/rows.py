"""A benchmark's results, as a table and a plot."""

from __future__ import annotations

import statistics
from dataclasses import dataclass


@dataclass
class Row:
    """Samples of ours and of what it is set beside. The target bounds the result.

    An `at_least` of 0 is no target, but shows the result as a throughput.
    """

    work: str
    unit: str
    ours: list[float]
    beside: str = ""
    theirs: list[float] | None = None
    at_most: float | None = None
    at_least: float | None = None
    # No schedule could take less.
    lower_bound: float | None = None

    @property
    def bounds(self):
        """The least and the most that the samples allow the result to be.

        It is our cost over theirs; theirs over ours where more is better; or just ours.
        """
        ours = _bounds(self.ours)
        if not self.beside:
            return ours
        theirs = _bounds(self.theirs)
        over, under = (ours, theirs) if self.at_least is None else (theirs, ours)
        return over[0] / under[1], over[1] / under[0]

    @property
    def ratio(self):
        digits = 2 if self.bounds[0] < 1.5 else 1
        return " to ".join(dict.fromkeys(f"{x:.{digits}f}x" for x in self.bounds))

    @property
    def target(self):
        if self.at_least:
            return f"at least {self.at_least:g}"
        return "" if self.at_most is None else f"at most {self.at_most:g}"

    @property
    def verdict(self):
        met = {x >= self.at_least if self.at_least else x <= self.at_most for x in self.bounds}
        return "unclear" if len(met) > 1 else "met" if met.pop() else "missed"


def _bounds(samples):
    """The quartiles of many samples, or the range of a few."""
    cuts = statistics.quantiles(samples) if len(samples) > 4 else sorted(samples)
    return cuts[0], cuts[-1]


def _number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def spread(samples, unit):
    text = f"{_number(statistics.median(samples))} {unit}".strip()
    low, high = _bounds(samples)
    if low == high:
        return text
    return f"{text} ({_number(low)} to {_number(high)}, n={len(samples)})"


def table(rows):
    lines = ["| Work | Ours | Beside | Ratio | Target |", "|---" * 5 + "|"]
    for row in rows:
        ours = spread(row.ours, row.unit)
        if row.lower_bound:
            ours += f"; bound {_number(row.lower_bound)} {row.unit}"
        beside, ratio, unit = "", "", f" {row.unit}".rstrip()
        if row.beside:
            beside, unit = f"{row.beside}: {spread(row.theirs, row.unit)}", "x"
            ratio = row.ratio + ("" if row.at_least is None else " the throughput")
        target = row.target and f"{row.target}{unit}: {row.verdict}"
        lines.append(f"| {row.work} | {ours} | {beside} | {ratio} | {target} |")
    return "\n".join(lines)


def plot(rows, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    rows = [row for row in rows if row.beside and row.target][::-1]
    figure, axes = pyplot.subplots(figsize=(10, 0.45 * len(rows) + 1.4), layout="constrained")
    for y, row in enumerate(rows):
        costs = [1 / x if row.at_least else x for x in row.bounds]
        color = {"met": "tab:blue", "unclear": "gray", "missed": "tab:red"}[row.verdict]
        axes.plot(costs, [y, y], "o-", color=color, markersize=4)
        axes.plot(row.at_most or 1 / row.at_least, y, "|", color="black", markersize=16)
    axes.set_yticks(
        range(len(rows)), [f"{row.work}\nbeside {row.beside}" for row in rows], fontsize=8
    )
    axes.set_xscale("log")
    axes.axvline(1, color="lightgray", zorder=0)
    axes.set_xlabel("Our time over the other's, on a simulated GPU. Bars are targets; red misses.")
    figure.savefig(path, dpi=90)

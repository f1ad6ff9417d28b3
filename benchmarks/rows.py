"""A benchmark's results, as a table and a plot."""

from __future__ import annotations

import math
import statistics
from dataclasses import dataclass

from scipy import stats


@dataclass
class Row:
    """Samples of ours and of what it is set beside. The target bounds `figure`.

    An `at_least` of 0 is no target, but shows the figure as a throughput.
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
    # The samples vary by more than the difference in question, so the result has no verdict.
    noisy: bool = False

    @property
    def figure(self):
        """Our cost over theirs; theirs over ours where more is better; or just ours."""
        ours = statistics.median(self.ours)
        if not self.beside:
            return ours
        theirs = statistics.median(self.theirs)
        return ours / theirs if self.at_least is None else theirs / ours

    @property
    def met(self):
        if self.at_least:
            return self.figure >= self.at_least
        return None if self.at_most is None else self.figure <= self.at_most


def _number(value):
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def spread(samples, unit):
    """The median, with the quartiles of many samples or the range of a few."""
    text = f"{_number(statistics.median(samples))} {unit}".strip()
    if len(samples) == 1:
        return text
    low, _, high = (
        statistics.quantiles(samples) if len(samples) > 4 else (min(samples), 0, max(samples))
    )
    return f"{text} ({_number(low)} to {_number(high)}, n={len(samples)})"


def _interval(row):
    """Welch's 95% interval for the ratio of the geometric means."""
    logs = ([math.log(sample) for sample in samples] for samples in (row.ours, row.theirs))
    low, high = stats.ttest_ind(*logs, equal_var=False).confidence_interval()
    return f"{math.exp(low):.2f}x to {math.exp(high):.2f}x"


def table(rows):
    lines = ["| Work | Ours | Lower bound | Beside | Result | Target | Met |", "|---" * 7 + "|"]
    for row in rows:
        suffix = "x" if row.beside else f" {row.unit}".rstrip()
        beside = f"{row.beside}: {spread(row.theirs, row.unit)}" if row.beside else ""
        result = f"{_number(row.figure)}{suffix}" + (
            "" if row.at_least is None else " the throughput"
        )
        result = _interval(row) if row.noisy else result
        bound = f"{_number(row.lower_bound)} {row.unit}" if row.lower_bound else ""
        target = f"at least {row.at_least:g}" if row.at_least else f"at most {row.at_most or 0:g}"
        verdict = (
            "| |" if row.met is None else f"{target}{suffix} | {'yes' if row.met else '**no**'} |"
        )
        ours = spread(row.ours, row.unit)
        lines.append(f"| {row.work} | {ours} | {bound} | {beside} | {result} | {verdict}")
    return "\n".join(lines)


def plot(rows, path):
    import matplotlib

    matplotlib.use("Agg")
    from matplotlib import pyplot

    rows = [row for row in rows if row.beside and row.met is not None][::-1]
    figure, axes = pyplot.subplots(figsize=(10, 0.45 * len(rows) + 1.4), layout="constrained")
    for y, row in enumerate(rows):
        theirs = statistics.median(row.theirs)
        costs = sorted(sample / theirs for sample in row.ours)
        quarter = len(costs) // 4
        axes.plot([costs[quarter], costs[-1 - quarter]], [y, y], color="gray")
        axes.plot(statistics.median(costs), y, "o", color="tab:blue" if row.met else "tab:red")
        axes.plot(row.at_most or 1 / row.at_least, y, "|", color="black", markersize=16)
    axes.set_yticks(
        range(len(rows)), [f"{row.work}\nbeside {row.beside}" for row in rows], fontsize=8
    )
    axes.set_xscale("log")
    axes.axvline(1, color="lightgray", zorder=0)
    axes.set_xlabel("Our time over the other's, on a simulated GPU. Bars are targets; red misses.")
    figure.savefig(path, dpi=90)

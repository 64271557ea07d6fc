"""Each row's ratio to its best peer, as SVG files that depend on nothing but the results."""

from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from benchmarks.headline import PLOTTED
from benchmarks.report import LONG_GROUP, is_loss, unique
from benchmarks.run import Run

WIN, LOSS = "#0072b2", "#d55e00"  # told apart under colour blindness too
TICKS = 0.1, 0.25, 0.5, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 2, 2.5, 3, 4, 6, 10
MEASURE = "best peer's time over ours"
# The figure brings its own white, so a dark page does not hide it. Without a salt, ids are random.
STYLE: dict[Any, Any] = {
    "savefig.facecolor": "white",
    "svg.fonttype": "none",
    "svg.hashsalt": "cute_kernels",
    "figure.constrained_layout.h_pad": 0.08,
    "figure.constrained_layout.w_pad": 0.12,
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana"],
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "0.9",
}


@matplotlib.rc_context(STYLE)
def draw_groups(groups: dict[str, Run], folder: Path) -> None:
    for group, run in groups.items():
        if ratios := _ratios(run):
            axes = _sorted_rows(ratios) if len(ratios) > LONG_GROUP else _named_rows(ratios)
            _save(axes, f"{group} on {run.setting}", folder / f"{group}.svg")


@matplotlib.rc_context(STYLE)
def draw_headline(groups: dict[str, Run], folder: Path) -> None:
    runs = {line.workload: groups[line.group] for line in PLOTTED if line.cells(groups)}
    if not runs:
        return
    axes = _list_axes(list(runs), pitch=0.28)
    for place, run in enumerate(runs.values()):
        ratios = list(_ratios(run).values())
        axes.scatter(ratios, [place] * len(ratios), 22, _colours(ratios), alpha=0.6, linewidths=0)
        axes.plot(geometric_mean(ratios), place, "k|", markersize=15, markeredgewidth=2)
    axes.set_xlabel(f"{MEASURE}\ndots: cases, orange where we lose; black: geometric mean")
    axes.set_xscale("log")
    axes.xaxis.set(major_locator=FixedLocator(TICKS), major_formatter="{x:g}")
    axes.minorticks_off()
    _save(axes, "; ".join(unique(run.setting for run in runs.values())), folder / "headline.svg")


def _named_rows(ratios: dict[str, float]) -> Axes:
    axes, values = _list_axes(list(ratios), pitch=0.18), list(ratios.values())
    bars = axes.barh(range(len(values)), [x - 1 for x in values], left=1, color=_colours(values))
    axes.bar_label(bars, [f"{x:.2f}" for x in values], padding=3, fontsize=8)
    # Never narrower than this, or noise would fill the plot.
    low, high = min(*values, 0.9), max(*values, 1.1)
    axes.set(xlim=(low - (high - low) / 8, high + (high - low) / 8), xlabel=MEASURE)
    return axes


def _sorted_rows(ratios: dict[str, float]) -> Axes:
    axes, values = _axes(height=2.6), sorted(ratios.values())
    axes.vlines(range(1, len(values) + 1), 1, values, colors=_colours(values))
    axes.axhline(1, color="0.3", linewidth=0.8)
    axes.set(xlabel="cases, from worst to best", ylabel=MEASURE)
    axes.grid(axis="y")
    return axes


def _list_axes(names: Sequence[str], pitch: float) -> Axes:
    """A line for each name, from the top down."""
    axes = _axes(height=1 + pitch * len(names))
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.tick_params(left=False)
    axes.axvline(1, color="0.3", linewidth=0.8)
    axes.grid(axis="x")
    return axes


def _axes(height: float) -> Axes:
    return Figure(figsize=(7, height), layout="constrained").add_subplot()


def _ratios(run: Run) -> dict[str, float]:
    return {row.name: ratio for row in run.rows if (ratio := row.ratio())}


def _colours(ratios: Sequence[float]) -> list[str]:
    return [LOSS if is_loss(ratio) else WIN for ratio in ratios]


def _save(axes: Axes, title: str, path: Path) -> None:
    axes.set_title(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure = axes.get_figure(root=True)
    assert figure is not None
    figure.savefig(path, metadata={"Date": None, "Creator": None})

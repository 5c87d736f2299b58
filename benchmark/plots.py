"""Learning curves and interval plots, as PNG and PDF."""

import math
import textwrap
from pathlib import Path

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from . import stats
from .runs import CURVE_POINTS, Group
from .tables import Row, cell

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
LINES = [(colour, dashes) for dashes in ("-", "--", ":") for colour in COLOURS]
STYLE = {
    "text.parse_math": False,  # a $ in a name is a $
    "text.usetex": False,
    "pdf.fonttype": 42,  # journals reject Type 3 fonts
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def save(figure: Figure, stem: Path) -> None:
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix), dpi=200, bbox_inches="tight")


def mean_curve(group: Group, column: int) -> tuple[np.ndarray, stats.Estimate] | None:
    """The mean over seeds, on the span that all of them cover."""
    curves = [run.curve for run in group.runs if len(run.curve) and np.isfinite(run.curve[:, column]).all()]
    if not curves:
        return None
    end = min(curve[-1, column] for curve in curves)
    start = min(end, max(curve[0, column] for curve in curves))
    x = np.linspace(start, end, 2 * CURVE_POINTS if start < end else 1)
    return x, stats.mean(np.array([np.interp(x, curve[:, column], curve[:, 2]) for curve in curves]))


@mpl.rc_context(STYLE)  # type: ignore[arg-type]
def plot_curves(groups: list[Group], against_time: bool, stem: Path) -> None:
    env_ids, labels = sorted({group.env_id for group in groups}), sorted({group.label for group in groups})
    columns = len(env_ids) if len(env_ids) <= 3 else math.ceil(math.sqrt(len(env_ids)))
    rows = math.ceil(len(env_ids) / columns)
    figure = Figure(figsize=(3.3 * columns + 0.4, 2.6 * rows), layout="constrained")
    panels = {env_id: figure.add_subplot(rows, columns, i + 1) for i, env_id in enumerate(env_ids)}
    for i, (env_id, axes) in enumerate(panels.items()):
        axes.set(title=cell(env_id), xlabel="Training time (s)" if against_time else "Environment steps")
        axes.set_ylabel("" if i % columns else "Training return")
        if not against_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    legend = {}
    for group in groups:
        if curve := mean_curve(group, column=int(against_time)):
            (x, y), axes = curve, panels[group.env_id]
            colour, dashes = LINES[labels.index(group.label)]
            name = cell(group.label) + ("" if len(group.results()) else " (no score)")
            (legend[name],) = axes.plot(x, y.value, dashes, color=colour, lw=1.4, marker="o" if len(x) == 1 else "")
            if y.low is not None:
                axes.fill_between(x, y.low, y.high, color=colour, alpha=0.18, lw=0)
    for axes in panels.values():
        axes.set_xlim(left=0)
    if legend:
        names = [textwrap.fill(name, 55 * columns) for name in legend]
        across = max(1, 48 * columns // (max(map(len, names)) + 8))
        figure.legend(legend.values(), names, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=across, frameon=False)
    save(figure, stem)


@mpl.rc_context(STYLE)  # type: ignore[arg-type]
def plot_aggregate(rows: list[Row], stem: Path) -> None:
    figure = Figure(figsize=(4, 0.7 + 0.35 * len(rows)))
    axes = figure.add_subplot()
    for y, row in enumerate(rows):
        if row["ci_low"] is not None:
            axes.plot([row["ci_low"], row["ci_high"]], [y, y], color=COLOURS[0], lw=6, alpha=0.35)
        axes.plot(row["iqm"], y, "o", color=COLOURS[0])
    axes.set_yticks(range(len(rows)), [textwrap.fill(cell(row["label"]), 60) for row in rows])
    axes.set(xlabel="IQM of normalised evaluation return", ylim=(len(rows) - 0.5, -0.5))
    save(figure, stem)

"""Learning curves, interval plots and performance profiles, as PNG and PDF.

Each takes `labels`, all the settings in their order, and so gives a setting the same colour and dashes.
"""

import itertools
import math
import textwrap
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import matplotlib.style
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from ..logs.runs import EVALUATION, GIVEN, TRAINING, is_number
from . import stats
from .groups import Group
from .tables import Row, cell

COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]  # Okabe and Ito's
LINES = [(colour, dashes) for dashes in ("-", "--", ":") for colour in COLOURS]
STYLE: dict = {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True}
STYLE |= {"grid.alpha": 0.25, "text.usetex": False, "text.parse_math": False}  # a $ in a name is a $
STYLE |= {"lines.linewidth": 1.4, "lines.markersize": 4, "pdf.fonttype": 42}  # journals reject Type 3 fonts
BANDS = {"seeds": "the worst seed to the best", "stderr": "one standard error", "ci": "a 95% interval for the mean"}
FEW_POINTS = 12  # a curve of no more shows where it was measured


class Look(NamedTuple):
    """What the user may choose of the learning curves."""

    band: str = "seeds"
    size: tuple[float, float] | None = None  # in inches
    title: str | None = None
    xlabel: str | None = None
    ylabel: str | None = None


def styled(style: Path | None = None) -> AbstractContextManager:
    """Draw within this. A matplotlib style file goes on top of ours."""
    return matplotlib.style.context([STYLE, *([style] if style else [])])


def save(figure: Figure, stem: Path, is_exact: bool = False) -> None:
    for suffix in (".png", ".pdf"):
        figure.savefig(stem.with_suffix(suffix), dpi=200, bbox_inches=None if is_exact else "tight")


def add_legend(figure: Figure, lines: dict[str, Line2D], is_inside: bool = False) -> None:
    if lines:
        width = characters_across(figure)
        names = [textwrap.fill(name, width - 8) for name in lines]
        place: dict = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        if is_inside:
            place = {"loc": "outside lower center"}
        figure.legend(lines.values(), names, ncols=max(1, width // (max(map(len, names)) + 8)), frameon=False, **place)


def characters_across(figure: Figure) -> int:
    return max(20, int(130 * figure.get_figwidth() / matplotlib.rcParams["font.size"]))


def mean_curve(
    group: Group, column: int, metric: str = TRAINING, band: str = "seeds"
) -> tuple[np.ndarray, stats.Estimate] | None:
    """The mean over seeds, on the span that all of them cover, where the one with the fewest points was measured.

    A seed that was measured elsewhere gives its latest value. One in between would be a value that no run had.
    """
    curves = [run.curve(metric) for run in group.runs]
    curves = [curve for curve in curves if len(curve) and np.isfinite(curve[:, column]).all()]
    if not curves:
        return None
    start = max(curve[0, column] for curve in curves)
    end = max(start, min(curve[-1, column] for curve in curves))
    x = np.unique(np.append(min(curves, key=len)[:, column], [start, end]).clip(start, end))
    values = np.array([curve[np.searchsorted(curve[:, column], x, side="right") - 1, 2] for curve in curves])
    mean = values.mean(axis=0)
    if band == "ci" or len(values) == 1:
        return x, stats.mean(values)
    if band == "stderr":
        error = values.std(axis=0, ddof=1) / math.sqrt(len(values))
        return x, stats.Estimate(mean, mean - error, mean + error)
    return x, stats.Estimate(mean, values.min(axis=0), values.max(axis=0))


def axis_name(groups: list[Group], metric: str) -> str:
    smoothings = {run.smoothing for group in groups for run in group.runs} - {""}
    if metric != TRAINING or not smoothings:
        return {TRAINING: "Value", "eval/return": "Evaluation return"}.get(metric, cell(metric))
    return "Training return" + (f"\n({smoothings.pop()})" if len(smoothings) == 1 else "")


def caption(groups: list[Group], metric: str, band: str) -> str:
    text = f"Mean over seeds. Band: {BANDS[band]}."
    if metric == TRAINING and any(group.measure == EVALUATION for group in groups):
        return f"Return in training, not the final evaluation return of the tables. {text}"
    return text


def plot_curves(
    groups: list[Group], labels: list[str], metric: str, by_time: list[bool], stem: Path, look: Look | None = None
) -> None:
    """A panel for each env against steps, against time, or both."""
    look = look or Look()
    env_ids = sorted({group.env_id for group in groups})
    panels = list(itertools.product(env_ids, by_time))
    columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels)))
    rows = math.ceil(len(panels) / columns)
    legend = {}
    figure = Figure(figsize=look.size or (3.3 * columns + 0.6, 2.6 * rows + 0.4), layout="constrained")
    title = caption(groups, metric, look.band) if look.title is None else cell(look.title)
    if title:
        figure.suptitle(textwrap.fill(title, characters_across(figure)), fontsize="small")
    room = max(1, (characters_across(figure) - 14) // columns)  # beneath a panel, beside the labels of the y axes
    for i, (env_id, timed) in enumerate(panels):
        axes = figure.add_subplot(rows, columns, i + 1, title=cell(env_id))
        if len(env_id) > 0.8 * room:  # a title's letters are larger
            axes.set_title("\n".join(map(cell, textwrap.wrap(env_id, room))), fontsize="small")
        xlabel = "Training time (s)" if timed else look.xlabel or "Environment steps"
        axes.set(xlabel=textwrap.fill(xlabel, room, break_long_words=False))
        axes.set(ylabel="" if i % columns else look.ylabel or axis_name(groups, metric))
        axes.xaxis.set_major_formatter("{x:g}" if timed else EngFormatter(sep=""))
        for group in sorted(groups, key=lambda group: labels.index(group.label)):
            if group.env_id == env_id and (curve := mean_curve(group, int(timed), metric, look.band)):
                x, y = curve
                colour, dashes = LINES[labels.index(group.label)]
                name = cell(group.label) + ("" if len(group.scores) else " (no score)")
                if GIVEN in group.runs[0].series and axis_name(groups, metric) != "Value":
                    name += " (as given)"
                marker = "o" if len(x) <= FEW_POINTS else ""
                (legend[name],) = axes.plot(x, y.value, dashes, color=colour, marker=marker)
                if y.low is not None and y.high is not None:
                    axes.fill_between(x, y.low, y.high, color=colour, alpha=0.18, lw=0)
                    if len(x) == 1:
                        axes.vlines(x, y.low, y.high, color=colour, alpha=0.4)
        axes.set_xlim(left=0)
    add_legend(figure, legend, is_inside=bool(look.size))
    save(figure, stem, is_exact=bool(look.size))


def plot_aggregate(rows: list[Row], labels: list[str], measure: str, stem: Path) -> None:
    figure = Figure(figsize=(4, 0.7 + 0.35 * len(rows)))
    axes = figure.add_subplot()
    for y, row in enumerate(rows):
        colour, _ = LINES[labels.index(row["label"])]
        if row["ci_low"] is not None:
            axes.plot([row["ci_low"], row["ci_high"]], [y, y], color=colour, lw=6, solid_capstyle="butt", alpha=0.35)
        axes.plot(row["iqm"], y, "o", color=colour)
    axes.set_yticks(range(len(rows)), [textwrap.fill(cell(row["label"]), 60) for row in rows])
    axes.set(xlabel=f"IQM of normalised {cell(measure)}", ylim=(len(rows) - 0.5, -0.5))
    save(figure, stem)


def plot_arguments(rows: list[Row], names: list[str], measure: str, stem: Path) -> None:
    """For each env and each argument: every run's score, and the mean at each of its values."""
    env_ids = sorted({row["env"] for row in rows})
    figure = Figure(figsize=(2.8 * len(names) + 0.5, 2.5 * len(env_ids)), layout="constrained")
    grid = figure.subplots(len(env_ids), len(names), sharey="row", squeeze=False)
    for env_id, panels in zip(env_ids, grid, strict=True):
        panels[0].set_ylabel(f"{cell(env_id)}\n{cell(measure)}")
        for name, axes in zip(names, panels, strict=True):
            here = [row for row in rows if row["env"] == env_id and row["score"] is not None]
            is_numeric = all(is_number(row[name]) for row in here)
            x = pd.Series([row[name] if is_numeric else cell(str(row[name]))[-24:] for row in here])
            scores = pd.Series([row["score"] for row in here], dtype=float)
            means = scores.groupby(x).mean()
            axes.plot(means.index, means, "o-" if is_numeric else "o", color=COLOURS[1])
            axes.plot(x, scores, ".", color=COLOURS[0], alpha=0.5)
            axes.set_xlabel(cell(name))
            if here and is_numeric and 0 < 10 * x.min() <= x.max():
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
    save(figure, stem)


def profile(scores_by_env: list[np.ndarray], thresholds: np.ndarray) -> np.ndarray:
    """The share of runs that score above each threshold, with every env weighing the same."""
    return np.mean([(scores[:, None] > thresholds).mean(axis=0) for scores in scores_by_env], axis=0)


def plot_profiles(scores: dict[str, list[np.ndarray]], labels: list[str], measure: str, stem: Path) -> None:
    figure = Figure(figsize=(3.7, 2.6), layout="constrained")
    axes = figure.add_subplot()
    legend = {}
    values = np.unique(np.concatenate([x for by_env in scores.values() for x in by_env]))
    margin = 0.03 * (np.ptp(values) or 1)
    x = np.array([values[0] - margin, *values, values[-1] + margin])
    for label in filter(scores.__contains__, labels):
        colour, dashes = LINES[labels.index(label)]
        (legend[cell(label)],) = axes.step(x, profile(scores[label], x), dashes, color=colour, where="post")
    axes.set(xlabel=f"Normalised {cell(measure)}", ylabel="Share of runs above it")
    add_legend(figure, legend)
    save(figure, stem)

"""A run, whoever logged it."""

import json
import math
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import packages_distributions
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from plainpg.runs.format import BOOKKEEPING

CURVE_POINTS = 100
WINDOW = 100  # the episodes that a final training return is the mean of
REACH = 0.025  # of a run's steps, to each side of a point of its curve
EVALUATION = "evaluation return"
TRAINING = "training return"
GIVEN = "value as given"
UNKNOWN = "unknown"  # the env of a run that names none
FINISHED = 0.9  # of the steps that were expected, for a log that does not say whether its run finished
WRITTEN = ".compare.json"  # lists the files that compare wrote in a folder, with their hashes
FUNCTIONS = ("env_fn", "model_fn", "agent_fn", "eval_env_fn", "on_iteration")
# What a config means by leaving one of these out.
UNSAID: dict = {"env_kwargs": {}, "env_wrappers": [], "freeze_obs_norm": False, "classic": False}


class Reading(NamedTuple):
    """What the user may say of how runs are read."""

    window: int | None = None  # of episodes, in a training return
    env_id: str = ""  # of logs that do not name theirs
    wandb_filters: dict | None = None  # as wandb.Api.runs takes them


@dataclass
class Run:
    path: Path
    config: dict
    summary: dict  # as in summary.json; empty if the run is unfinished
    series: dict[str, np.ndarray]  # for each metric, and for TRAINING or GIVEN: rows of steps, seconds and value
    version: str = ""  # of its script
    source: str = "plainpg"
    smoothing: str = ""  # how the TRAINING series was made
    finals: dict[str, float] = field(default_factory=dict)  # last values of metrics whose series were not kept
    group: str = ""  # the label that the user gave its path
    in_wandb: str = ""  # ENTITY/PROJECT/ID, if it was read from there

    def score(self, measure: str) -> float | None:
        """The run's final result. A table's value stands for whatever is being compared."""
        value = self.summary.get({EVALUATION: "eval_return", TRAINING: "train_return"}.get(measure, ""))
        if GIVEN in self.series or (measure in self.series and measure != TRAINING):
            value = self.series[GIVEN if GIVEN in self.series else measure][-1, 2]
        value = self.finals.get(measure, value)
        return float(value) if self.summary and value is not None and is_number(value) else None

    def curve(self, metric: str) -> np.ndarray:
        rows = self.series.get(metric, self.series.get(GIVEN, np.empty((0, 3))))
        return rows[np.isfinite(rows[:, 2])]

    def set_episodes(self, episodes: np.ndarray, window: int | None) -> None:
        """From rows of steps, seconds and return, make the training curve.

        The mean of the last episodes lags, by a third of a short run. So without a `window` it is centred.
        """
        steps = episodes[:, 0]
        returns = episodes[:, 2]
        if window:
            means = pd.Series(returns).rolling(window, min_periods=1).mean().to_numpy()
            self.smoothing = f"mean of the last {window} episodes"
        else:
            totals = np.append(0, returns.cumsum())
            reach = REACH * steps[-1]
            first = steps.searchsorted(steps - reach)
            last = steps.searchsorted(steps + reach, "right")
            means = (totals[last] - totals[first]) / (last - first)
            self.smoothing = "centred mean"
        rows = np.column_stack([episodes[:, :2], means])
        self.series[TRAINING] = thin(rows[np.append(np.diff(steps) > 0, True)])  # one for those that end together

    @property
    def name(self) -> str:
        name = str(self.config.get("exp_name"))
        return self.group or (name if self.source in ("plainpg", "table") else f"{self.source} {name}".strip())

    @property
    def arguments(self) -> dict[str, str]:
        """All that tells it from other runs of its name, but for the version of its script."""
        hidden = {*BOOKKEEPING, "env_id", "exp_name", "script_hash", "format_version"}
        config = {key: x for key, x in self.config.items() if x != {}}  # as W&B drops them
        if self.source == "plainpg":
            config = UNSAID | config
        arguments = {key: as_text(value) for key, value in sorted(config.items()) if key not in hidden}
        if self.config.get("init_from"):  # a run that does not say which setting it started from is known by the path
            arguments.setdefault("init_setting", str(self.config["init_from"]))
        if self.unseen:
            arguments["run"] = str(self.config.get("run_id", self.path.name))
        return {key: text[:8] if key.endswith("_hash") else text for key, text in arguments.items()}

    @property
    def named_envs(self) -> dict[str, dict]:
        """Those of --eval-envs."""
        return self.config.get("eval_envs", {}) if self.source == "plainpg" else {}

    @property
    def preset(self) -> dict[str, str]:
        """The defaults that --classic brought, if it was given."""
        return {key: as_text(value) for key, value in (self.config.get("preset") or {}).items()}

    @property
    def unseen(self) -> list[str]:
        """What it depended on and could not record. Then nothing shows that another run is of the same method."""
        config = self.config
        if self.source != "plainpg" or "package_hash" in config or "script_hash" not in config:
            return config.get("undescribed", [])
        module, has_module, _ = str(config["env_id"]).partition(":")
        names = [name for name in FUNCTIONS if name in config]
        if has_module and module.partition(".")[0] not in libraries():
            names.append(module)
        return [f"a script that ran alone knew {name} only by name" for name in names]


@cache
def libraries() -> set[str]:
    return set(packages_distributions())


def is_number(x: object) -> bool:
    return isinstance(x, int | float) and math.isfinite(x)


def as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))


def thin(rows: np.ndarray) -> np.ndarray:
    """The last row at or before each of CURVE_POINTS evenly spaced steps."""
    if len(rows) <= CURVE_POINTS:
        return rows
    steps = np.linspace(rows[0, 0], rows[-1, 0], CURVE_POINTS)
    return rows[np.unique(np.searchsorted(rows[:, 0], steps, side="right") - 1)]


def read_lines(path: Path) -> list[str]:
    return path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []


def read_columns(path: Path, columns: list[str], notes: list[str]) -> np.ndarray:
    """Columns of numbers from a program's CSV log, by their names. A line that lacks one is counted, and skipped."""
    lines = sum(bool(line.strip()) and not line.startswith("#") for line in read_lines(path)) - 1
    try:
        table = pd.read_csv(path, comment="#", usecols=columns, encoding_errors="replace")
    except ValueError:
        notes.append(f"{path} is skipped: it is not a table with the columns {','.join(columns)}.")
        return np.empty((0, len(columns)))
    rows = table[columns].apply(pd.to_numeric, errors="coerce").dropna().to_numpy(float, copy=True)
    if len(rows) < lines:
        notes.append(f"{path} is cut or unreadable in {lines - len(rows)} lines, which are skipped.")
    return rows

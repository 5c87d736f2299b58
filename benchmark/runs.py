"""Read run directories, and group the runs by env and setting. What is wrong with a run goes into `notes`."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

FORMAT_VERSION = 1
CURVE_POINTS = 50
# Runs that differ only in these are one setting. The scripts group runs in W&B by the same list.
BOOKKEEPING = """seed run_dir run_id versions cuda device compile async_envs torch_deterministic save_model
    checkpoint_every log_every eval_every eval_episodes capture_video track wandb_project_name wandb_entity wandb_group
    resume evaluate render""".split()


@dataclass
class Run:
    path: Path
    config: dict[str, Any]
    summary: dict[str, Any]  # empty if the run is unfinished
    curve: np.ndarray  # rows of steps, seconds and training return
    version: str  # of its script

    @property
    def is_scored(self) -> bool:
        return is_number(self.summary.get("eval_return"))

    @property
    def name(self) -> str:
        return str(self.config.get("exp_name"))

    @property
    def setting(self) -> dict[str, str]:
        hidden = {*BOOKKEEPING, "env_id", "exp_name", "script_hash", "format_version"}
        return {key: as_text(value) for key, value in sorted(self.config.items()) if key not in hidden}


@dataclass
class Group:
    """The seeds of one setting on one env."""

    env_id: str
    label: str
    runs: list[Run]  # those with a score, unless there are none

    def results(self, key: str = "eval_return") -> np.ndarray:
        return np.array([run.summary[key] for run in self.runs if run.is_scored and is_number(run.summary.get(key))])


def is_number(x: Any) -> bool:
    return isinstance(x, int | float) and math.isfinite(x)


def as_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, separators=(",", ":"))


def read_object(path: Path, notes: list[str]) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict):
        notes.append(f"{path} is cut short or unreadable.")
        return {}
    return content


def read_curve(path: Path, notes: list[str]) -> np.ndarray:
    """Training return against steps and seconds. Neighbouring rows are averaged, down to CURVE_POINTS."""
    rows, broken = [], 0
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            row = json.loads(line)
            if is_number(row.get("charts/episodic_return")):
                seconds = row.get("charts/train_seconds") or row["global_step"] / row.get("charts/SPS", math.nan)
                rows.append([float(row["global_step"]), float(seconds), row["charts/episodic_return"]])
        except (ValueError, KeyError, AttributeError, TypeError, ZeroDivisionError):
            broken += 1
    if broken:
        notes.append(f"{path} has {broken} cut or unreadable lines, which the curves skip.")
    if not rows:
        notes.append(f"{path} is missing or has no episodes, so the run has no curve.")
        return np.empty((0, 3))
    starts = np.unique(np.linspace(0, len(rows), CURVE_POINTS, endpoint=False).astype(int))
    return np.add.reduceat(np.array(rows), starts) / np.diff([*starts, len(rows)])[:, None]


def ends_mid_line(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 1))
        return file.read() != b"\n"


def read_run(path: Path, notes: list[str]) -> Run | None:
    config = read_object(path / "config.json", notes)
    if not {"env_id", "seed"} <= config.keys():
        notes.append(f"{path} is left out: its config.json is not a run's.")
        return None
    if config.get("format_version", 1) > FORMAT_VERSION:
        notes.append(f"{path} is left out: it has a newer format. Update plainpg.")
        return None
    summary = read_object(path / "summary.json", notes) if (path / "summary.json").exists() else {}
    first = config.get("script_hash", "")
    version = "+".join(dict.fromkeys([first, summary.get("script_hash", first)]))  # two, if edited before a resume
    run = Run(path, config, summary, read_curve(path / "metrics.jsonl", notes), version)
    if (path / "episodes.csv").exists() and ends_mid_line(path / "episodes.csv"):
        notes.append(f"{path / 'episodes.csv'} is cut mid-line.")
    if not run.is_scored:
        notes.append(
            f"{path} {'has no evaluation return' if summary else 'is unfinished'}, and is left out of the scores."
        )
    return run


def find_runs(folders: list[Path], notes: list[str]) -> list[Run]:
    found: dict[Path, Path] = {}
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"{folder} is not a folder. Give run directories, or folders that hold them.")
        paths = {path.parent for name in ("config.json", "metrics.jsonl") for path in folder.rglob(name)}
        if not paths:
            notes.append(f"{folder} holds no runs.")
        found |= {path.resolve(): path for path in sorted(paths)}
    return [run for path in found.values() if (run := read_run(path, notes))]


def merge_versions(runs: list[Run], notes: list[str]) -> list[Run]:
    for name in sorted({run.name for run in runs}):
        if (count := len({run.version for run in runs if run.name == name})) > 1:
            notes.append(f"{name}: {count} versions of the script are treated as one.")
    return [replace(run, version="") for run in runs]


def label_runs(runs: list[Run]) -> list[str]:
    """Each run's name, then whatever tells it from another run of that name on the same env."""
    settings = [run.setting for run in runs]
    versions, peers = defaultdict(set), defaultdict(list)
    varying: dict[str, set[str]] = defaultdict(set)
    for run, setting in zip(runs, settings, strict=True):
        versions[run.name].add(run.version)
        peers[run.name, run.config["env_id"]].append(setting)
    for (name, _), alike in peers.items():
        varying[name] |= {key for key in set().union(*alike) if len({setting.get(key) for setting in alike}) > 1}
    labels = []
    for run, setting in zip(runs, settings, strict=True):
        version = "+".join(digest[:8] for digest in run.version.split("+"))
        name = f"{run.name}@{version}" if len(versions[run.name]) > 1 else run.name
        labels.append(" ".join([name, *(f"{key}={x}" for key, x in setting.items() if key in varying[run.name])]))
    return labels


def group_runs(runs: list[Run], notes: list[str]) -> list[Group]:
    members = defaultdict(list)
    for run, label in zip(runs, label_runs(runs), strict=True):
        members[str(run.config["env_id"]), label, run.version, json.dumps(run.setting)].append(run)
    groups: dict[tuple[str, str], Group] = {}
    for (env_id, label, *_), alike in sorted(members.items()):
        by_seed: dict[int, Run] = {}
        for run in [run for run in alike if run.is_scored] or alike:
            if (first := by_seed.setdefault(run.config["seed"], run)) is not run:
                notes.append(f"{run.path} is left out: it repeats the setting and seed of {first.path}.")
        while (env_id, label) in groups:  # two settings that read alike are still two
            label += "'"
        groups[env_id, label] = Group(env_id, label, list(by_seed.values()))
    note_unequal_lengths(list(groups.values()), notes)
    return list(groups.values())


def note_unequal_lengths(groups: list[Group], notes: list[str]) -> None:
    lengths: dict[str, list[int]] = defaultdict(list)
    for group in groups:
        lengths[group.env_id] += group.results("global_step").tolist()
    for env_id, steps in lengths.items():
        if len(set(steps)) > 1:
            span = f"from {min(steps):,} to {max(steps):,} steps"
            notes.append(f"{env_id}: runs are of unequal length, {span}. Each curve ends with its shortest run.")


def archive(run: Run, folder: Path) -> None:
    """Keep only what redraws the tables and plots, as a small run directory with no local path in it."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(run.config | {"run_dir": None}) + "\n")
    if run.summary:
        (folder / "summary.json").write_text(json.dumps(run.summary) + "\n")
    names = ("global_step", "charts/train_seconds", "charts/episodic_return")
    rows = [dict(zip(names, (round(step), round(s, 3), float(f"{x:.6g}")), strict=True)) for step, s, x in run.curve]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

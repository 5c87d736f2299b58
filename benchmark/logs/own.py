"""Read our own run directories, and read and write archives of runs."""

import json
import math
import os
import re
from collections import defaultdict
from pathlib import Path

import numpy as np

from plainpg.runs.format import FORMAT_VERSION
from plainpg.secrets import hide

from .runs import GIVEN, TRAINING, Run, is_number, read_columns, read_lines, thin

TEXT = "exp_name env_id run_id run_dir init_from init_setting script_hash package_hash source_hash wandb_group".split()


def read_object(path: Path, notes: list[str]) -> dict:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        content = None
    if not isinstance(content, dict):
        notes.append(f"{path} is cut short or unreadable.")
        return {}
    for key, value in content.items():
        if isinstance(value, str) and key not in TEXT and re.fullmatch(r"-?\d+\.?\d*(e[+-]?\d+)?", value):
            notes.append(f"{path} has `{key}` as text, which is read as the number {value}.")
            content[key] = float(value)
    return content


def read_metrics(path: Path, notes: list[str]) -> dict[str, np.ndarray]:
    rows = []
    broken = 0
    for line in filter(str.strip, read_lines(path)):
        try:
            row = json.loads(line)
            step = float(row.pop("global_step"))
            seconds = float(row.get("charts/train_seconds") or step / row.get("charts/SPS", math.nan))
            rows.append((step, seconds, row))
        except (ValueError, KeyError, AttributeError, TypeError, ZeroDivisionError):
            broken += 1
    if broken:
        notes.append(f"{path} has {broken} cut or unreadable lines, which are skipped.")
    return as_series(rows)


def as_series(rows: list[tuple[float, float, dict]]) -> dict[str, np.ndarray]:
    series = defaultdict(list)
    for step, seconds, row in rows:
        for name, value in row.items():
            series[name].append([step, seconds, value if is_number(value) else math.nan])
    return {name: np.array(points) for name, points in series.items()}


def read_run(path: Path, notes: list[str], window: int | None) -> Run | None:
    config = hide(read_object(path / "config.json", notes))
    if not {"env_id", "seed"} <= config.keys() or not is_number(config.get("format_version", 1)):
        notes.append(f"{path} is left out: its config.json is not a run's.")
        return None
    if config.get("format_version", 1) > FORMAT_VERSION:
        notes.append(f"{path} is left out: it has a newer format. Update plainpg.")
        return None
    summary = read_object(path / "summary.json", notes) if (path / "summary.json").exists() else {}
    log = path / "episodes.csv"
    episodes = read_columns(log, ["global_step", "return", "length"], notes) if log.exists() else np.empty((0, 3))
    return own_run(path, config, summary, read_metrics(path / "metrics.jsonl", notes), episodes, notes, window)


def version_of(config: dict, summary: dict) -> str:
    versions = [config.get("script_hash", "")]
    for key in ("script_hash", "driver", "package_hash", "source_hash"):  # any may have been edited before a resume
        if key in config and summary.get(key) not in (None, config[key]):
            versions.append(summary[key].rpartition("@")[2])
    return "+".join(versions)


def own_run(
    path: Path, config: dict, summary: dict, series: dict, episodes: np.ndarray, notes: list[str], window: int | None
) -> Run:
    run = Run(path, config, summary, series, version_of(config, summary))
    if len(episodes):
        steps, returns, _ = episodes[episodes[:, 0].argsort(kind="stable")].T
        clock = np.vstack([[0, 0, 0], max(run.series.values(), key=len, default=[1, math.nan, 0])])
        run.set_episodes(np.column_stack([steps, np.interp(steps, clock[:, 0], clock[:, 1]), returns]), window)
    elif "charts/episodic_return_100" in series and (window or "charts/episodic_return" not in series):
        run.series[TRAINING] = thin(run.series["charts/episodic_return_100"])
        run.smoothing = "mean of the last 100 episodes"
    elif "charts/episodic_return" in run.series:
        run.series[TRAINING] = thin(run.series["charts/episodic_return"])
        run.smoothing = "mean between log rows"
    elif "evaluated" not in config:
        notes.append(f"{path} has no episodes, so it has no curve.")
    return run


def rounded(rows: np.ndarray) -> list[list]:
    return [[round(step), round(s, 2) if is_number(s) else None, float(f"{x:.6g}")] for step, s, x in rows]


def write_archive(runs: list[Run], path: Path, metric: str | None) -> None:
    """One line a run, with no local path: its config and results, and the curves that redraw the plots."""
    if path.suffix != ".jsonl":
        path = path / "runs.jsonl"
    flaws: list[str] = []
    read_archive(path, flaws)
    if flaws:
        raise ValueError(f"{path} holds other things than archived runs. Give --archive another file.")
    lines = dict.fromkeys(line.strip() for line in read_lines(path))
    for run in runs:
        record = vars(run) | {"finals": run.finals | {name: x[-1, 2] for name, x in run.series.items() if "/" in name}}
        del record["path"], record["in_wandb"]
        record["config"] = {key: x for key, x in run.config.items() if key not in ("run_dir", "resume")}
        wanted = [TRAINING, GIVEN, metric]
        if len(run.series.get("eval/return", ())) > 1:
            wanted.append("eval/return")
        record["series"] = {name: rounded(thin(rows)) for name, rows in run.series.items() if name in wanted}
        lines[json.dumps(record, separators=(",", ":"), sort_keys=True)] = None
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    draft.replace(path)


def read_archive(path: Path, notes: list[str]) -> list[Run]:
    runs = []
    broken = 0
    for number, line in enumerate(read_lines(path), 1):
        try:
            record = json.loads(line)
            record["series"] = {name: np.array(rows, float) for name, rows in record["series"].items()}
            runs.append(Run(Path(f"{path}:{number}"), **record))
        except (ValueError, KeyError, TypeError, AttributeError):
            broken += bool(line.strip())
    if broken:
        notes.append(f"{path} has {broken} lines that are not archived runs, which are skipped.")
    return runs

"""Read Stable-Baselines3's monitor files."""

import json
import re
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .runs import read_columns, read_lines

# The return, the length and the seconds, which a Monitor rounds to six places.
ROW = re.compile(r"[^,]+,\d+(\.0)?,(\d+(\.\d{1,6})?|[\d.]+e-\d+)$")


class Monitor(NamedTuple):
    path: Path
    start: float  # the time of day
    env_id: str | None
    episodes: np.ndarray  # rows of length, time of day and return


def refuse_overwritten(path: Path, lines: list[str]) -> None:
    """Envs that each open one file write over each other's lines. A kill can cut only the last."""
    columns = "".join(lines[1:2])  # whose end may be overwritten too
    if not columns.startswith("r,") or columns.startswith("r,l,t,"):  # other columns may hold any text
        return
    for number, line in enumerate(lines[2:-1], 3):
        if line and not ROW.match(line):
            fix = "Give each env's Monitor a file of its own, as make_vec_env does, or move this one away."
            raise ValueError(f"{path}, line {number}, is torn: several envs have written over each other. {fix}")


def read_monitor(path: Path, notes: list[str]) -> Monitor | None:
    lines = read_lines(path)
    try:
        header = json.loads(lines[0].removeprefix("#"))
        start = float(header["t_start"])
    except (ValueError, LookupError, TypeError):
        notes.append(f"{path} is skipped: it does not begin as a monitor file does.")
        return None
    refuse_overwritten(path, lines)
    episodes = read_columns(path, ["l", "t", "r"], notes)
    longest = episodes[:, 1].max(initial=0)
    job_start = start
    latest = 0.0
    for row in episodes:  # envs that append to one file have clocks a little apart
        is_new_job = row[1] < latest / 10 and latest > longest / 10  # which starts its own clock from 0
        if is_new_job:
            job_start += latest
            latest = 0
        latest = max(latest, row[1])
        row[1] = job_start + latest
    env_id = header.get("env_id")
    return Monitor(path, start, None if env_id in (None, "None") else str(env_id), episodes)


def read_monitors(paths: list[Path], notes: list[str]) -> list[Monitor]:
    return [monitor for path in paths if (monitor := read_monitor(path, notes))]


def episodes_of(monitors: list[Monitor]) -> np.ndarray:
    """Those of all of a run's envs, in the order that they ended, as rows of steps, seconds and return."""
    rows = np.concatenate([np.empty((0, 3)), *(monitor.episodes for monitor in monitors)])
    lengths, times, returns = rows[rows[:, 1].argsort(kind="stable")].T
    start = min((monitor.start for monitor in monitors), default=0)
    return np.column_stack([lengths.cumsum(), times - start, returns])


def split_into_runs(monitors: list[Monitor], notes: list[str]) -> dict[str, list[Monitor]]:
    """Files whose names differ only by a number are the envs of one run. Those of an evaluation env are not a run."""
    by_name = defaultdict(list)
    for monitor in monitors:
        name = monitor.path.name.removesuffix("monitor.csv").strip("._-")
        by_name[name if "seed" in name.lower() else name.rstrip("0123456789._-")].append(monitor)
    runs: dict[str, list[Monitor]] = {}
    for name, alike in by_name.items():
        if len(by_name) > 1 and re.search("(?i)eval|test|valid", name):
            notes += [f"{x.path} is skipped: by its name, it does not hold training episodes." for x in alike]
        else:
            runs |= {f"{name} {when}".strip(): some for when, some in split_by_time(alike).items()}
    return {name if len(runs) > 1 else "": some for name, some in runs.items()}


def split_by_time(monitors: list[Monitor]) -> dict[str, list[Monitor]]:
    """The envs of one run are stepped at the same time. If there are several runs, each is named by when it began."""
    runs: list[list[Monitor]] = []
    end = -np.inf
    for monitor in sorted((x for x in monitors if len(x.episodes)), key=lambda x: x.start):
        if monitor.start > end:
            runs.append([])
        runs[-1].append(monitor)
        end = max(end, monitor.episodes[:, 1].max())
    if len(runs) < 2:
        return {"": monitors}
    return {time.strftime("of %Y-%m-%d %H:%M:%S UTC", time.gmtime(run[0].start)): run for run in runs}

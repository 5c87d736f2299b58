"""Read runs from Weights & Biases: ours, CleanRL's and Stable-Baselines3's."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from tqdm import tqdm

from plainpg.runs.format import digest
from plainpg.secrets import hide

from .configs import Record
from .own import as_series, own_run, version_of
from .peers import take_record, with_results
from .runs import Reading, Run, is_number
from .server import Server

if TYPE_CHECKING:
    import wandb
    from wandb.apis.public import Run as Remote

PREFIX = "wandb:"
PAGE = 10_000  # rows
NOT_FINITE = ("NaN", "Infinity", "-Infinity")  # W&B gives these as text


class Fetched(NamedTuple):
    remote: "Remote"
    config: dict
    summary: dict
    rows: list[dict]
    total: int  # of the runs that are being read


def numbers_of(row: dict) -> dict:
    return {name: float(x) for name, x in row.items() if x in NOT_FINITE or isinstance(x, int | float)}


def fetch(server: Server, filters: dict | None, api: "wandb.Api") -> Iterator[Fetched | None]:
    """With every row: `history` would give a sample, whose last episodes are not the run's. None is a sign of life."""
    home = os.getenv("WANDB_CACHE_DIR") or Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "wandb")
    remotes = api.runs(server.project, filters, lazy=False)
    for remote in remotes:
        server.run_id = remote.id
        path = Path(home, "plainpg", f"{digest([os.getenv('WANDB_BASE_URL'), server.project, remote.id])}.json")
        stamp = [remote.state, remote.created_at, remote.heartbeat_at, remote.history_line_count]
        rows = kept_rows(path, stamp) if remote.state != "running" else []
        if not rows:
            for row in remote.scan_history(page_size=PAGE, use_cache=False):  # its own cache never sees a run grow
                rows.append(numbers_of(row))
                if len(rows) % PAGE == 1:
                    yield None
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"stamp": stamp, "rows": rows}))
        yield Fetched(remote, dict(remote.config), dict(remote.summary_metrics), rows, len(remotes))


def kept_rows(path: Path, stamp: list) -> list[dict]:
    with suppress(OSError, ValueError, KeyError):
        kept = json.loads(path.read_text())
        if kept["stamp"] == stamp:
            return kept["rows"]
    return []


def series_of(rows: list[dict], clock: str) -> dict[str, np.ndarray]:
    points = []
    for row in rows:
        metrics = {name: x for name, x in row.items() if "/" in name}
        points.append((row["global_step"], row.get(clock, math.nan), metrics))
    return as_series(points)


def as_ours(path: Path, config: dict, rows: list[dict], notes: list[str], reading: Reading) -> Run:
    logged: list[dict] = []
    for row in (x for x in rows if "charts/train_seconds" in x and "global_step" in x):
        while logged and logged[-1]["global_step"] >= row["global_step"]:  # it was killed, and logged these again
            logged.pop()
        logged.append(row)
    last = logged[-1] if logged else {"global_step": 0}
    batch = config["num_envs"] * config["num_steps"] if "num_steps" in config else 1
    summary = {}
    if last["global_step"] >= config["total_timesteps"] // batch * batch:
        summary = {
            "global_step": last["global_step"],
            "train_seconds": last.get("charts/train_seconds"),
            "train_return": last.get("charts/episodic_return_100"),
            "eval_return": last.get("eval/return"),
        }
    series = series_of(logged, "charts/train_seconds")
    return own_run(path, hide(config), summary, series, np.empty((0, 3)), notes, reading.window)


def as_theirs(path: Path, config: dict, rows: list[dict], notes: list[str], reading: Reading) -> Run | None:
    series = series_of([row for row in rows if is_number(row.get("global_step"))], "_runtime")
    unsaid = {"exp_name": path.parts[1], "env_id": None, "folder": str(path)}  # nothing yet shows that two are alike
    run = Run(path, unsaid, {}, series, source="SB3")
    take_record(run, Record(config, path.name))
    return with_results(run, np.empty((0, 3)), notes, reading.window)


def as_run(project: str, fetched: Fetched, notes: list[str], reading: Reading) -> Run | None:
    remote = fetched.remote
    path = Path(PREFIX + project, remote.group or "", remote.id)
    is_ours = "script_hash" in fetched.config
    run = (as_ours if is_ours else as_theirs)(path, fetched.config, fetched.rows, notes, reading)
    if run is None:
        return None
    run.in_wandb = f"{project}/{remote.id}"
    whole_summary = fetched.summary.get("plainpg")  # as summary.json, which says if the code was edited on the way
    if remote.state != "finished":
        notes.append(f"{path} ({remote.name}) is {remote.state} in W&B.")
        run.summary = {}
    elif is_ours and run.summary and isinstance(whole_summary, str):
        run.summary = json.loads(whole_summary)
        run.version = version_of(fetched.config, run.summary)
    return run


def read_project(project: str, notes: list[str], reading: Reading) -> list[Run]:
    server = Server(project)
    runs = []
    bar = None  # until a run has come, so that a failure is all that is printed
    try:
        for fetched in filter(None, server.stream(partial(fetch, server, reading.wandb_filters))):
            bar = bar or tqdm(desc=f"Reading {project}", total=fetched.total, unit=" runs")
            bar.update()
            runs.append(as_run(project, fetched, notes, reading))
    finally:
        if bar:
            bar.close()
    return [run for run in runs if run]

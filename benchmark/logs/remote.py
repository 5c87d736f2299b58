"""Read runs from Weights & Biases: ours, CleanRL's and Stable-Baselines3's."""

import json
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from plainpg.runs.format import digest
from plainpg.secrets import hide

from .own import as_series, own_run, version_of
from .peers import peer_run
from .runs import Reading, Run, is_number

if TYPE_CHECKING:
    import wandb
    from wandb.apis.public import Run as Remote

PREFIX = "wandb:"
PATIENCE = 20  # seconds, for an answer
# What SB3 and the Zoo put in a config, and is of one run and not of its setting.
OF_ONE_RUN = re.compile(
    r"_|wandb_|(uuid|start_time|num_timesteps|tensorboard_log|log_folder|ep_info_buffer|ep_success_buffer|verbose)$"
)


@contextmanager
def asking(project: str) -> Iterator["wandb.Api"]:
    """Whatever fails within this is told in one line."""
    if not re.fullmatch(r"[^/]+/[^/]+", project):
        raise ValueError(f"`{project}` is not a project of W&B. Write it as ENTITY/PROJECT.")
    import wandb

    try:
        yield wandb.Api(timeout=PATIENCE)
    except Exception as error:  # the SDK has no one type for a failure
        cause = " ".join(str(error).split())[:200]
        if isinstance(error, wandb.errors.UsageError | wandb.errors.AuthenticationError):
            raise ValueError(f"W&B has no API key, or refused it ({cause}). Run `wandb login`.") from None
        if re.search("(?i)could not find project|not found", cause):
            raise ValueError(
                f"W&B has no project {project} that you may read. Check its entity and its name."
            ) from None
        raise ValueError(
            f"W&B failed to answer for {project} ({cause}). Try again: what was fetched is kept."
        ) from None


def history_of(remote: "Remote", address: str) -> list[dict]:
    """The numbers of every row. `history` would give a sample, whose last episodes are not the run's."""
    home = os.getenv("WANDB_CACHE_DIR") or Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "wandb")
    path = Path(home, "plainpg", f"{digest([os.getenv('WANDB_BASE_URL'), address])}.json")
    stamp = [remote.state, remote.created_at, remote.heartbeat_at, remote.history_line_count]
    with suppress(OSError, ValueError, KeyError):
        if (kept := json.loads(path.read_text()))["stamp"] == stamp and remote.state != "running":
            return kept["rows"]
    rows = [
        {name: math.nan if x == "NaN" else x for name, x in row.items() if x == "NaN" or isinstance(x, int | float)}
        for row in remote.scan_history(page_size=10_000)
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"stamp": stamp, "rows": rows}))
    return rows


def as_ours(path: Path, config: dict, rows: list[dict], notes: list[str], reading: Reading) -> Run:
    logged: list[dict] = []
    for row in (x for x in rows if "charts/train_seconds" in x and "global_step" in x):
        while logged and logged[-1]["global_step"] >= row["global_step"]:  # it was killed, and logged these again
            logged.pop()
        logged.append(row)
    last, summary = logged[-1] if logged else {"global_step": 0}, {}
    batch = config["num_envs"] * config["num_steps"] if "num_steps" in config else 1
    if last["global_step"] >= config["total_timesteps"] // batch * batch:
        names = {"train_seconds": "charts/train_seconds", "train_return": "charts/episodic_return_100"}
        names |= {"global_step": "global_step", "eval_return": "eval/return"}
        summary = {key: last.get(name) for key, name in names.items()}
    points = [(x["global_step"], x["charts/train_seconds"], {k: y for k, y in x.items() if "/" in k}) for x in logged]
    return own_run(path, config, summary, as_series(points), np.empty((0, 3)), notes, reading.window)


def as_theirs(path: Path, config: dict, rows: list[dict], notes: list[str], reading: Reading) -> Run | None:
    stepped = [x for x in rows if is_number(x.get("global_step"))]
    points = [
        (x["global_step"], x.get("_runtime", math.nan), {k: y for k, y in x.items() if "/" in k}) for x in stepped
    ]
    unsaid = {"exp_name": path.parts[1], "seed": path.name, "env_id": None}  # the project, and the run's id
    arguments = {key: x for key, x in config.items() if not OF_ONE_RUN.match(key) and " at 0x" not in str(x)}
    unsaid |= {} if arguments else {"folder": str(path)}  # then nothing shows that two runs are alike
    run = Run(path, unsaid, {}, as_series(points), source="SB3")
    return peer_run(run, arguments, np.empty((0, 3)), notes, reading.window)


def read_project(project: str, notes: list[str], reading: Reading) -> list[Run]:
    with asking(project) as api:
        remotes = api.runs(project, reading.wandb_filters, lazy=False)
        fetched = [
            (x, dict(x.config), dict(x.summary_metrics), history_of(x, f"{project}/{x.id}"))
            for x in tqdm(remotes, f"Reading {project}", len(remotes), unit=" runs")
        ]
    runs = []
    for remote, config, summary, rows in fetched:
        path, is_ours = Path(PREFIX + project, remote.group or "", remote.id), "script_hash" in config
        if run := (as_ours if is_ours else as_theirs)(path, hide(config), rows, notes, reading):
            if remote.state != "finished":
                notes.append(f"{path} ({remote.name}) is {remote.state} in W&B.")
                run.summary = {}
            elif is_ours and run.summary and isinstance(whole := summary.get("plainpg"), str):
                run.summary = json.loads(whole)  # as summary.json, which also says if the code was edited on the way
                run.version = version_of(config, run.summary)
            run.in_wandb = f"{project}/{remote.id}"
            runs.append(run)
    return runs

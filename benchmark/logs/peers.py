"""Read the logs of Stable-Baselines3 (monitor files and TensorBoard) and CleanRL (TensorBoard)."""

import json
import re
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .runs import TRAINING, Reading, Run, read_columns, read_lines, thin

ENV_KEYS = ("env_id", "gym_id", "env")
ENV_ID = re.compile(r"[A-Za-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*?-v\d+")
# seed3 anywhere in a name, a name that is only a number, s3 or run3 at its end, or SB3's own PPO_3
SEED = re.compile(r"(?i)[_-]*seed[_=-]?\d+|^_?\d+$|(?:^|[_-])(?:s|run)_?\d+$|(?:(?<=ppo)|(?<=a2c|dqn|sac|td3))_\d+$")


def split_monitors(paths: list[Path], notes: list[str]) -> dict[str, list[Path]]:
    """Files whose names differ only by a number are the envs of one run. Those of an evaluation env are not a run."""
    runs = defaultdict(list)
    for path in paths:
        name = path.name.removesuffix("monitor.csv").strip("._-")
        runs[name if "seed" in name.lower() else name.rstrip("0123456789._-")].append(path)
    for name in [name for name in runs if re.search("(?i)eval|test|valid", name) and len(runs) > 1]:
        notes += [f"{path} is skipped: by its name, it does not hold training episodes." for path in runs.pop(name)]
    apart = {f"{name} {when}".strip(): x for name, files in runs.items() for when, x in by_time(files).items()}
    return {name if len(apart) > 1 else "": files for name, files in apart.items()}


def read_monitor(path: Path, notes: list[str]) -> tuple[dict, np.ndarray] | None:
    """Its header, and rows of length, time of day and return."""
    try:
        header = json.loads(read_lines(path)[0].removeprefix("#"))
        start = float(header["t_start"])
    except (ValueError, LookupError, TypeError):
        notes.append(f"{path} is skipped: it does not begin as a monitor file does.")
        return None
    table, latest = read_columns(path, ["l", "t", "r"], notes), 0.0
    longest = table[:, 1].max(initial=0)
    for row in table:  # Envs that share the file have clocks a little apart. A job that appends starts its own from 0.
        if row[1] < latest / 10 and latest > longest / 10:
            start, latest = start + latest, 0
        latest = max(latest, row[1])
        row[1] = start + latest
    return header, table


def by_time(paths: list[Path]) -> dict[str, list[Path]]:
    """The envs of one run are stepped at the same time. If there are several runs, each is named by when it began."""
    spans, runs, end = [], list[tuple[float, list[Path]]](), -np.inf
    for path in paths:
        header, table = read_monitor(path, []) or ({"t_start": 0}, np.empty((0, 3)))
        spans.append((float(header["t_start"]), table[:, 1].max(initial=-np.inf), path))
    for start, last, path in sorted(x for x in spans if x[1] > -np.inf):
        runs += [(start, [])] if start > end else []
        runs[-1][1].append(path)
        end = max(end, last)
    if len(runs) < 2:
        return {"": paths}
    return {time.strftime("of %Y-%m-%d %H:%M:%S UTC", time.gmtime(start)): files for start, files in runs}


def read_monitors(paths: list[Path], notes: list[str]) -> tuple[np.ndarray, set[str]]:
    """The episodes of all of a run's envs, in the order that they ended, as rows of steps, seconds and return."""
    found = [x for path in paths if (x := read_monitor(path, notes))]
    rows = np.concatenate([np.empty((0, 3)), *(table for _, table in found)])
    rows, start = rows[rows[:, 1].argsort(kind="stable")], min((float(x["t_start"]) for x, _ in found), default=0)
    env_ids = {header.get("env_id") for header, _ in found} - {None, "None"}
    return np.column_stack([rows[:, 0].cumsum(), rows[:, 1] - start, rows[:, 2]]), set(map(str, env_ids))


def read_board(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Every scalar, and the table of arguments that CleanRL writes."""
    board = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    series = {
        tag: np.array([[x.step, x.wall_time - board.FirstEventTimestamp(), x.value] for x in board.Scalars(tag)])
        for tag in board.Tags()["scalars"]
    }
    text = ""
    if "hyperparameters/text_summary" in board.Tags()["tensors"]:
        text = board.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0].decode()
    return series, dict(re.findall(r"(?m)^\|(\w+)\|(.*)\|$", text)[1:])


def logs_same_episodes(board: Path, monitors: list[Path]) -> bool | None:
    """Whether its means of the last 100 episodes are those of the monitor files. None if it has none."""
    logged = read_board(board)[0].get("rollout/ep_rew_mean")
    if logged is None:
        return None
    means = pd.Series(read_monitors(monitors, [])[0][:, 2]).rolling(100, min_periods=1).mean().to_numpy()
    return bool(np.mean([np.isclose(x, means, rtol=1e-4).any() for x in thin(logged)[:, 2]]) > 0.8)


def from_path(path: Path, root: Path, given_env_id: str) -> dict:
    """SB3 records no setting and no seed, so the folders' names have to say."""
    pattern = re.compile(re.escape(given_env_id)) if given_env_id and given_env_id in str(path.resolve()) else ENV_ID
    env_ids = [match for part in path.resolve().parts for match in pattern.findall(part)]
    names = path.relative_to(root.parent).parts
    parts = [SEED.sub("", pattern.sub("", part)).strip("_- ") for part in names]
    name = "/".join(part for part in parts[1:] if part) or parts[0]
    # Runs in two of the folders that were given are never one setting.
    return {"exp_name": name, "seed": "/".join(names), "folder": parts[0], "env_id": env_ids[-1] if env_ids else None}


def read_peer(
    path: Path, root: Path, monitors: list[Path], board: Path | None, notes: list[str], reading: Reading
) -> Run | None:
    """One run, from its monitor files, its TensorBoard folder or both. None if they hold no return."""
    series, arguments = read_board(board) if board else ({}, {})
    episodes, env_ids = read_monitors(monitors, notes)
    run = Run(path, from_path(path, root, reading.env_id), {}, series, source="SB3")
    if len(env_ids) > 1:
        notes.append(f"{path} is skipped: its monitor files are of several envs. Give each run a folder.")
        return None
    run.config["env_id"] = env_ids.pop() if env_ids else run.config["env_id"]
    if len(episodes) and "rollout/ep_rew_mean" in series:  # a Monitor beneath a frame skip counts frames
        episodes[:, 0] /= max(
            1, round(episodes[-1, 0] / series["rollout/ep_rew_mean"][-1, 0]) if is_long(series) else 1
        )
    elif len(episodes) and "NoFrameskip" in str(run.config["env_id"]):
        run.config["exp_name"] += " (frames)"
        notes.append(f"{path} counts frames, not an agent's steps. Its TensorBoard logs beside it would give those.")
    if "charts/episodic_return" in series and len(parts := path.name.split("__")) == 4:
        run.config |= dict(zip(["env_id", "exp_name", "seed"], parts, strict=False))
    return peer_run(run, arguments, episodes, notes, reading.window)


def is_long(series: dict[str, np.ndarray]) -> bool:
    """Whether a board's last step is near its run's last, so that the two can be set against each other."""
    return len(series["rollout/ep_rew_mean"]) >= 10


def peer_run(run: Run, arguments: dict, episodes: np.ndarray, notes: list[str], window: int | None) -> Run | None:
    """Gives a run its curve and its scores, from its series, wherever those were read."""
    series, path = run.series, run.path
    if "charts/episodic_return" in series:
        run.source, episodes = "CleanRL", series["charts/episodic_return"]
        episodes = episodes[episodes[:, 0].argsort(kind="stable")]
    if arguments:  # all that it logged, so that the folders' names need not say
        env_id = next((arguments[key] for key in ENV_KEYS if key in arguments), run.config["env_id"])
        named = {"exp_name": arguments.get("algo", run.config["exp_name"]), "seed": run.config["seed"]}
        run.config = named | {key: x for key, x in arguments.items() if key not in ENV_KEYS} | {"env_id": env_id}

    if len(episodes):
        run.set_episodes(episodes, window)
        final = episodes[-100:, 2].mean()
    elif "rollout/ep_rew_mean" in series:
        series[TRAINING], run.smoothing = thin(series["rollout/ep_rew_mean"]), "mean of the last 100 episodes"
        final = series[TRAINING][-1, 2]
    else:
        notes.append(f"{path} is skipped: its logs hold no return under the names of SB3 or CleanRL.")
        return None

    steps, seconds = np.max([rows[:, :2].max(0) for rows in series.values()], axis=0).tolist()
    run.summary = {"global_step": steps, "train_seconds": seconds, "train_return": float(final)}
    run.finals = {"charts/episodic_return_100": float(final)}
    series["charts/episodic_return_100"] = series[TRAINING]
    if "eval/episodic_return" in series:  # CleanRL's episodes of the final policy
        run.summary["eval_return"] = float(series["eval/episodic_return"][:, 2].mean())
    elif "eval/mean_reward" in series:
        series["eval/return"] = series["eval/mean_reward"]
        if series["eval/return"][-1, 0] >= 0.9 * steps:  # an earlier one is not of the final policy
            run.summary["eval_return"] = float(series["eval/return"][-1, 2])
    if steps < 0.9 * float(arguments.get("total_timesteps") or 0):
        run.summary = {}
    return run

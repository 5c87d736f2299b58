"""Read the logs of Stable-Baselines3 (monitor files and TensorBoard), RL Zoo and CleanRL (TensorBoard)."""

import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from .configs import Record, setting_of
from .monitors import Monitor, episodes_of
from .runs import FINISHED, TRAINING, Reading, Run, thin

ENV_ID = re.compile(r"[A-Za-z][A-Za-z0-9]*(?:-[A-Za-z0-9]+)*?-v\d+")
# seed3 anywhere in a name, a name that is only a number, s3 or run3 at its end, or SB3's own PPO_3
SEED = re.compile(r"(?i)[_-]*seed[_=-]?\d+|^_?\d+$|(?:^|[_-])(?:s|run)_?\d+$|(?:(?<=ppo)|(?<=a2c|dqn|sac|td3))_\d+$")
RUN_NAME = re.compile(r"(?P<env_id>.+?)__(?P<exp_name>.+)__(?P<seed>\d+)__[\d.]+")  # CleanRL's, and the Zoo's
SB3_RETURN = "rollout/ep_rew_mean"


def read_board(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Every scalar, and the table of arguments that CleanRL writes."""
    board = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}, purge_orphaned_data=False).Reload()
    series = {}
    for tag in board.Tags()["scalars"]:
        series[tag] = np.array(
            [[x.step, x.wall_time - board.FirstEventTimestamp(), x.value] for x in board.Scalars(tag)]
        )
    text = ""
    if "hyperparameters/text_summary" in board.Tags()["tensors"]:
        text = board.Tensors("hyperparameters/text_summary")[0].tensor_proto.string_val[0].decode()
    return series, dict(re.findall(r"(?m)^\|(\w+)\|(.*)\|$", text)[1:])


def read_evaluations(folder: Path) -> dict[str, np.ndarray]:
    """Those that SB3's EvalCallback has kept, as it does for the Zoo."""
    with suppress(OSError, ValueError, KeyError), np.load(folder / "evaluations.npz") as kept:
        steps = kept["timesteps"]
        return {"eval/mean_reward": np.column_stack([steps, np.zeros(len(steps)), kept["results"].mean(1)])}
    return {}


def logs_same_episodes(board: Path, monitors: list[Monitor]) -> bool | None:
    """Whether its means of the last 100 episodes are those of the monitor files. None if it has none."""
    logged = read_board(board)[0].get(SB3_RETURN)
    if logged is None:
        return None
    means = pd.Series(episodes_of(monitors)[:, 2]).rolling(100, min_periods=1).mean().to_numpy()
    return bool(np.mean([np.isclose(x, means, rtol=1e-4).any() for x in thin(logged)[:, 2]]) > 0.8)


def from_path(path: Path, root: Path, given_env_id: str) -> dict:
    """SB3 records no setting and no seed, so the folders' names have to say. An env that the user gives wins."""
    pattern = re.compile(re.escape(given_env_id)) if given_env_id else ENV_ID
    env_ids = [match for part in path.resolve().parts for match in pattern.findall(part)]
    names = path.relative_to(root.parent).parts
    parts = [SEED.sub("", pattern.sub("", part)).strip("_- ") for part in names]
    config = {
        "exp_name": "/".join(part for part in parts[1:] if part) or parts[0],
        "seed": "/".join(names),
        "folder": parts[0],  # runs in two of the folders that were given are never one setting
        "env_id": env_ids[-1] if env_ids else None,
    }
    for match in filter(None, map(RUN_NAME.fullmatch, names)):
        config |= match.groupdict()
    return config | ({"env_id": given_env_id} if given_env_id else {})


def read_peer(
    path: Path,
    root: Path,
    monitors: list[Monitor],
    board: Path | None,
    record: Record | None,
    notes: list[str],
    reading: Reading,
) -> Run | None:
    """One run, from its monitor files, its TensorBoard folder or both. None if they hold no return."""
    series, table = read_board(board) if board else ({}, {})
    run = Run(path, from_path(path, root, reading.env_id), {}, read_evaluations(path) | series, source="SB3")
    env_ids = {monitor.env_id for monitor in monitors} - {None}
    if len(env_ids) > 1:
        notes.append(f"{path} is skipped: its monitor files are of several envs. Give each run a folder.")
        return None
    if env_ids:
        run.config["env_id"] = env_ids.pop()
    if record or table:
        take_record(run, record or Record(table))

    episodes = episodes_of(monitors)
    logged = series.get(SB3_RETURN, np.empty((0, 3)))
    if len(episodes) and len(logged) >= 10:  # so its last step is near the run's last
        episodes[:, 0] /= max(1, round(episodes[-1, 0] / logged[-1, 0]))  # a Monitor beneath a frame skip counts frames
    elif len(episodes) and not len(logged) and "NoFrameskip" in str(run.config["env_id"]):
        run.config["exp_name"] += " (frames)"
        notes.append(f"{path} counts frames, not an agent's steps. Its TensorBoard logs beside it would give those.")
    return with_results(run, episodes, notes, reading.window)


def take_record(run: Run, record: Record) -> None:
    """What a run has recorded replaces what its path suggests."""
    setting = setting_of(record.config, run.series)
    if setting:
        run.config.pop("folder", None)
    run.config |= setting
    if record.run_id:
        run.config["run_id"] = record.run_id
        run.config["seed"] = setting.get("seed", record.run_id)


def with_results(run: Run, episodes: np.ndarray, notes: list[str], window: int | None) -> Run | None:
    """Gives a run its curve and its scores, from its series, wherever those were read."""
    series = run.series
    if "charts/episodic_return" in series:
        run.source = "CleanRL"
        episodes = series["charts/episodic_return"]
        episodes = episodes[episodes[:, 0].argsort(kind="stable")]
    if len(episodes):
        run.set_episodes(episodes, window)
        final = float(episodes[-100:, 2].mean())
    elif SB3_RETURN in series:
        series[TRAINING] = thin(series[SB3_RETURN])
        run.smoothing = "mean of the last 100 episodes"
        final = float(series[TRAINING][-1, 2])
    else:
        notes.append(f"{run.path} is skipped: its logs hold no return under the names of SB3 or CleanRL.")
        return None

    final_episodes = series.pop("eval/episodic_return", None)  # CleanRL logs these by their number, not by step
    steps, seconds = np.max([rows[:, :2].max(0) for rows in series.values()], axis=0).tolist()
    run.summary = {"global_step": steps, "train_seconds": seconds, "train_return": final}
    run.finals = {"charts/episodic_return_100": final}
    series["charts/episodic_return_100"] = series[TRAINING]
    if final_episodes is not None:
        run.summary["eval_return"] = float(final_episodes[:, 2].mean())
        run.finals["eval/episodic_return"] = run.summary["eval_return"]
    elif "eval/mean_reward" in series:
        series["eval/return"] = series["eval/mean_reward"]
        last_step, _, score = series["eval/return"][-1]
        if last_step >= FINISHED * steps:  # an earlier one is not of the final policy
            run.summary["eval_return"] = float(score)
    if steps < FINISHED * budget_of(run.config):
        run.summary = {}
    return run


def budget_of(config: dict) -> float:
    with suppress(ValueError, TypeError):
        return float(config.get("total_timesteps") or 0)
    return 0

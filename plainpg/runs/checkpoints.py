"""What a checkpoint holds, and reading one of any format."""

import json
import math
import pickle
from dataclasses import fields
from pathlib import Path
from typing import NotRequired, TypedDict, cast

import numpy as np
import torch

from ..errors import UserError, require
from ..protocols import Agent, Args, Script
from .format import FORMAT_VERSION, digest
from .packing import pack

Config = dict[str, object]
# What runs of format 1 did, before there were flags for it.
FORMAT_1_ARGS = {"critic_norm": False, "obs_encoding": "legacy"}
FORMAT_1_BOX_ARGS = {"action_limit": 1e18}
# What any run did that does not say. Today's default may be another, and the saved weights would fit it silently.
UNSAID_ARGS = {"norm_activation": "relu"}


class Checkpoint(TypedDict):
    """Format 2. A reader must do without the keys that are not required: an earlier or a lone script wrote none."""

    format_version: int
    algorithm: str
    args: dict
    added_args: NotRequired[list[str]]  # the fields that a subclass of Args added
    functions: list[str]  # the names of those that the run needs again
    config: Config
    spaces: list[tuple]
    reading: NotRequired[str]
    device: NotRequired[str]  # the one that was used
    global_step: int
    agent: dict[str, object]
    unsaved: NotRequired[list[str]]  # the agent's attributes that could not be saved
    histories: list[tuple]
    env_reports: NotRequired[bool]
    info_sums: NotRequired[list[list[float]]]  # of --log-info, in the episodes in progress
    rng: NotRequired[tuple]
    progress: dict
    health: NotRequired[dict]
    warnings: NotRequired[dict[str, str]]
    best: NotRequired[float]
    wandb: NotRequired[dict[str, str | None]]
    optimizer: NotRequired[dict[str, list[torch.Tensor]]]  # format 1 had an Adam of its own
    learning_rate: NotRequired[float]  # and this was its rate


def read_file(run: Path) -> dict:
    """Of a run's directory or a .pt file, whichever script wrote it."""
    path = run if run.suffix == ".pt" and not run.is_dir() else run / "checkpoint.pt"
    require(path.is_file(), f"{path} is missing. Give a run that has saved, or start it again with --run-dir.")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    except Exception as error:
        raise UserError(f"{path} is cut short, damaged or unreadable. Restore it from a copy.") from error
    is_ours = isinstance(saved, dict) and "algorithm" in saved and ("format_version" in saved or "modules" in saved)
    require(is_ours, f"{path} is not a plainpg checkpoint. Give a run of this script.")
    require(saved.get("format_version", 0) <= FORMAT_VERSION, f"{path} has a newer format. Update plainpg.")
    return from_lone_script(saved) if "modules" in saved else saved


def read_checkpoint(script: Script, run: Path) -> Checkpoint:
    saved = read_file(run)
    require(saved["algorithm"] == script.ALGORITHM, f"{run} was written by {saved['algorithm']}.py. Open it with that.")
    own = script.Args.__dataclass_fields__  # a copy of an earlier script lacks the later flags
    saved["args"] = {name: value for name, value in UNSAID_ARGS.items() if name in own} | saved["args"]
    if saved.get("added_args", []) is None:
        saved["added_args"] = [name for name in saved["args"] if name not in own]
    return cast(Checkpoint, from_format_1(saved) if saved["format_version"] == 1 else saved)


def from_format_1(old: dict) -> dict:
    """All but the state of its own Adam, which needs the new optimiser to move into."""
    args, model, progress = old["args"], old["model"], old["progress"]
    if not args["norm_reward"]:  # it ignored any scale that --init-from had brought
        model |= {"return_normaliser.mean": torch.tensor(0.0), "return_normaliser.std": torch.tensor(1.0)}
    agent = {"model": {"<state>": model}, "global_step": old["global_step"]}
    agent["starting"] = pack(np.zeros(args["num_envs"], bool))
    if "num_steps" in args:
        agent["running_return"] = pack(np.array(old["running_return"]))
    progress["recent"] = [(0, total, 0, math.nan) for total in progress["last_100_returns"]]
    progress["unlogged"] = [(*episode, math.nan) for episode in progress["unlogged"]]
    *host_streams, cuda = old["rng"]
    return old | {
        "args": FORMAT_1_ARGS | (FORMAT_1_BOX_ARGS if "init_log_std" in args else {}) | args,
        "functions": [name for name in ("env_fn", "model_fn") if old[f"has_{name}"]],
        "agent": agent,
        "rng": (*host_streams, {"cuda": cuda[0]} if cuda else {}),
    }


def restore_format_1_adam(agent: Agent, saved: Checkpoint) -> None:
    """Its moments and its annealed rate go into torch's Adam."""
    moments, first_rate = zip(*saved["optimizer"].values(), strict=True), agent.args.learning_rate
    state = {i: {"exp_avg": mean, "exp_avg_sq": square, "step": n} for i, (mean, square, n) in enumerate(moments)}
    agent.anneal(1 - saved["learning_rate"] / first_rate if first_rate else 0)
    agent.optimizer.load_state_dict(agent.optimizer.state_dict() | {"state": state})


def from_lone_script(saved: dict) -> dict:
    """Without the package, a script saves its config, its spaces and whatever has a state_dict()."""
    config = json.loads(saved["config"])
    functions = [name for name in ("env_fn", "model_fn", "agent_fn", "eval_env_fn") if name in config]
    agent = {name: {"<state>": pack(state)} for name, state in saved.pop("modules").items()}
    return (
        saved
        | {
            "format_version": FORMAT_VERSION,
            "args": {name: value for name, value in config.items() if name not in [*functions, "script_hash"]},
            "added_args": None,  # it does not say
            "functions": functions,
            "config": config | {"run_id": digest(config)[:8]},
            "agent": agent | {"global_step": saved["global_step"]},
            "histories": [],
            "progress": {"train_seconds": saved["train_seconds"]},
        }
    )


def saved_args(saved: Checkpoint, kind: type[Args]) -> Args:
    unknown = saved["args"].keys() - {field.name for field in fields(kind)}
    require(not unknown, f"This program lacks the run's arguments {sorted(unknown)}. Use the one in its source/.")
    return kind(**saved["args"])

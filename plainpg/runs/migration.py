"""Reads a checkpoint of any release, as one of today's format. Nothing else knows of the earlier ones.

Format 1 had an Adam of its own. Format 2 held NumPy rollouts, and a script that ran alone then wrote only its modules.
"""

import json
import pickle
from collections import deque
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from ..errors import UserError, require
from ..protocols import Agent
from .format import FORMAT_VERSION, digest
from .packing import OTHER

FUNCTIONS = ("env_fn", "model_fn", "agent_fn", "eval_env_fn")
FIRST_IMAGE_RULE = "image, as format 1 chose its axes"  # a value of `obs_encoding` that no flag can give
UNSAID_ARGS = {"norm_activation": "relu", "action_masks": False}  # what a run did that does not say
# What was an array and is a tensor: in every agent, and in the example that has this argument.
NOW_TENSORS = {"starting": "seed", "running_return": "seed", "memories": "memory_size", "spent": "cost_limit"}
NOW_TENSORS |= {"lives": "sticky_actions"}


def read_and_migrate(path: Path) -> dict:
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
    if "modules" in saved:
        saved = from_lone_script(saved)
    if saved["format_version"] == 1:
        saved = from_format_1(saved)
    return from_format_2(saved, path.parent) if saved["format_version"] == 2 else saved


def from_lone_script(old: dict) -> dict:
    config = json.loads(old["config"])
    args = {name: x for name, x in config.items() if name not in (*FUNCTIONS, "script_hash")}
    args |= {name: tuple(x) for name, x in args.items() if isinstance(x, list)}
    agent = {name: {"<state>": state} for name, state in old["modules"].items()} | {"global_step": old["global_step"]}
    new = {"format_version": 2, "args": args, "config": config | {"run_id": digest(config)[:8]}, "agent": agent}
    return old | new | {"functions": [], "histories": [], "progress": {"train_seconds": old["train_seconds"]}}


def from_format_1(old: dict) -> dict:
    args, model, progress = (
        {"critic_norm": False, "obs_encoding": "legacy"} | old["args"],
        old["model"],
        old["progress"],
    )
    if "init_log_std" in args:
        args.setdefault("action_limit", 1e18)
    if not args["norm_reward"]:  # it ignored any scale that --init-from had brought
        model |= {"return_normaliser.mean": torch.tensor(0.0), "return_normaliser.std": torch.tensor(1.0)}
    agent = {"model": {"<state>": model}, "global_step": old["global_step"]}
    agent["starting"] = torch.zeros(args["num_envs"], dtype=torch.bool)
    if "num_steps" in args:
        agent["running_return"] = torch.tensor(old["running_return"]).float()
    progress["recent"] = [(0, total) for total in progress["last_100_returns"]]
    *host_streams, cuda = old["rng"]
    new = {"format_version": 2, "args": args, "agent": agent, "rng": (*host_streams, {"cuda": cuda[0]} if cuda else {})}
    return old | new | {"functions": [name for name in ("env_fn", "model_fn") if old[f"has_{name}"]]}


def from_format_2(old: dict, folder: Path) -> dict:
    args, progress, step = UNSAID_ARGS | old["args"], old["progress"], old["global_step"]
    if args["obs_encoding"] == "legacy":
        args |= first_reading(old["spaces"][0])
    config = {name: "unknown" for name in old["functions"]} | old["config"] | args
    config |= {"device": old.get("device", args["device"]), "added_args": old.get("added_args") or []}
    config.setdefault("script", f"{config['exp_name']}.py")

    agent = {name: repacked(x, NOW_TENSORS.get(name) in args) for name, x in old["agent"].items()}
    agent |= {name: {OTHER: None} for name in old.get("unsaved", ())} | {"uses_masks": args["action_masks"]}
    row, unlogged = progress.get("last_row", {}), progress.get("unlogged", [])
    summary = {"global_step": step, "train_seconds": progress["train_seconds"], "eval_stderr": row.get("eval/stderr")}
    summary |= {"train_return": row.get("charts/episodic_return_100"), "eval_return": row.get("eval/return")}
    counts = {"seconds": progress["train_seconds"], "episodes": progress.get("episodes", 0)}
    counts |= {"rows": count_rows(folder, step), "summary": summary | {"warnings": [*old.get("warnings", {}).values()]}}
    returns = {"recent": [x[1] for x in progress.get("recent", [])], "unlogged": [x[1] for x in unlogged]}

    histories = [
        {"start": {"seed": seed, "options": None, "rng": first}, "events": actions, "outcome": outcome, "rng": last}
        for (seed, first), actions, outcome, last in old["histories"]
    ]
    sums = [dict(zip(args.get("log_info", ()), x[4], strict=False)) if len(x) > 4 else {} for x in unlogged]
    details = [(x[2], x[3] if len(x) > 3 else np.nan, own) for x, own in zip(unlogged, sums, strict=True)]
    extras = {
        "surroundings": {"histories": histories, "rng": old.get("rng")},
        "logs": {"unlogged": details, "steady": progress.get("steady_metrics", {})},
        "health": {"evidence": old.get("health"), "kinds": list(old.get("warnings", {}))},
        "evaluations": {"best": old.get("best", -np.inf)},
        "tracking": {"place": old.get("wandb") if (old.get("wandb") or {}).get("id") else {}},
    }
    kept = {key: old[key] for key in ("algorithm", "global_step", "optimizer", "learning_rate") if key in old}
    new = {"format_version": FORMAT_VERSION, "config": config, "agent": agent, "progress": counts | returns}
    return kept | new | {"spaces": [*map(respaced, old["spaces"])], "extras": extras, "is_migrated": True}


def first_reading(space: tuple) -> dict:
    """Format 1 took a whole observation for an image from 7 x 7 up, and only divided it by its bound."""
    shape = np.shape(space[1]) if space[0] == "Box" else ()
    side = max((min(pair) for pair in pairwise(shape)), default=0)
    is_image = side >= 7 and (space[3] in ("uint8", "bool") or len(shape) > 2)
    return {"obs_encoding": FIRST_IMAGE_RULE, "norm_obs": False} if is_image else {"obs_encoding": "flat"}


def respaced(space: tuple) -> dict:
    def array(x: list, dtype: str) -> dict:
        return {"<array>": torch.tensor(np.array(x, dtype))}

    match space:
        case "Box", low, high, dtype:
            return {"<space>": "Box", "low": array(low, dtype), "high": array(high, dtype), "dtype": dtype}
        case "Discrete", n, start, dtype:
            return {"<space>": "Discrete", "n": n, "start": start, "dtype": dtype}
        case "MultiDiscrete", sizes, start, dtype:
            return {"<space>": "MultiDiscrete", "nvec": sizes, "start": start, "dtype": dtype}
        case "MultiBinary", n, *_:
            return {"<space>": "MultiBinary", "n": n}
        case "Tuple", parts:
            return {"<space>": "Tuple", "spaces": [*map(respaced, parts)]}
    return {"<space>": "Dict", "spaces": {key: respaced(part) for key, part in space[1]}}


def repacked(x: object, as_tensors: bool) -> object:
    match x:
        case {"<state>": {"bit_generator": _} as state}:
            return {OTHER: "generator", "content": state}
        case {"<state>": _}:
            return x
        case {"<array>": array} if as_tensors:
            return array.float() if array.is_floating_point() else array
        case {"<batch>": arrays}:
            return {OTHER: "batch", "content": repacked(arrays, True)}
        case dict():
            return {key: repacked(value, as_tensors) for key, value in x.items()}
        case list() | tuple():
            return type(x)(repacked(item, as_tensors) for item in x)
    return x


def count_rows(folder: Path, step: int) -> int:
    count = 0
    with suppress(OSError, ValueError):  # a kill may have cut the last
        for line in (folder / "metrics.jsonl").read_bytes().splitlines():
            count += json.loads(line)["global_step"] <= step
    return count


def state_for(agent: Agent, saved: dict) -> dict:
    """The rest of the migration, which needs the new agent to look at."""
    state = dict(saved["agent"])
    for name, packed in saved["agent"].items():  # these were saved as a plain list and a plain dict
        current = getattr(agent, name, None)
        if isinstance(current, deque) and isinstance(packed, list):
            state[name] = {OTHER: "deque", "content": packed, "maxlen": current.maxlen}
        elif hasattr(current, "__missing__") and isinstance(packed, dict):
            state[name] = {OTHER: "defaults", "content": packed}
    if "optimizer" in saved and not saved.get("is_origin"):  # format 1's moments and rate go into torch's Adam
        moments, first_rate = zip(*saved["optimizer"].values(), strict=True), agent.args.learning_rate
        adam = {i: {"exp_avg": mean, "exp_avg_sq": square, "step": n} for i, (mean, square, n) in enumerate(moments)}
        agent.anneal(1 - saved["learning_rate"] / first_rate if first_rate else 0)
        state["optimizer"] = {"<state>": agent.optimizer.state_dict() | {"state": adam}}
    return state

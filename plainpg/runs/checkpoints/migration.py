"""Reads a checkpoint of any release, in the format that a script asks for. Nothing else knows of the earlier ones.

Format 1 had an Adam of its own. Format 2 held NumPy rollouts, and a script that ran alone then wrote only its modules.
Format 3 had one optimiser, and kept an env's attributes as plain values.
Format 4 gave SOAP's log std a group of its own, and a script that ran alone then saved no outputs to be known by.
"""

import copy
import json
import pickle
from collections import deque
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch

from ...envs.state.attributes import OWN
from ...envs.state.plain_data import Freezer
from ...errors import UserError, require
from ...observations.images import ANY_PAIR
from ...protocols import Agent
from ..format import FORMAT_VERSION, digest
from .packing import OTHER

FUNCTIONS = ("env_fn", "model_fn", "agent_fn", "eval_env_fn")
UNSAID_ARGS = {"norm_activation": "relu", "action_masks": False}  # what a run of format 1 or 2 did that does not say
UNSAID_IN_3: dict[str, dict] = {"ppo_continuous": {"optimizer": "adam"}, "ppo_discrete": {"min_adv_std": 0.0}}
# How the hash begins of each released script whose lone runs hold no outputs: those of formats 3 and 4. It is complete.
RELEASED = {
    "pg_reinforce.py": ["1229942f0349", "7c1f8d344e83", "97b2a757c103"],
    "pg_a2c.py": ["2827ad71caa0", "d9c20371994a", "2e39fb2ec23b"],
    "ppo_discrete.py": ["41b64a4bb532", "9e1a8e51e27e", "67c6e448e048"],
    "ppo_continuous.py": ["447355b2b565", "fa71c7906215", "01130de41288"],
}
# Today's four scripts, which compute what those did.
TODAYS = ("023b95e640ca", "51c2bd223eb5", "a6f66ab5c735", "d545d368072d")


class Saved(dict):
    """A checkpoint that knows where it was."""

    def __init__(self, content: dict, path: Path, written_as: int) -> None:
        super().__init__(content)
        self.path = path
        self.written_as = written_as  # the format

    def which_policy(self) -> str:
        """Nothing for a run's final one."""
        if self.path.name != "checkpoint.pt":
            return f"/{self.path.stem}"
        return "" if self.path.with_name("summary.json").exists() else f"/step-{self['global_step']}"


def migrate(path: Path, version: int) -> Saved:
    """`version` is the format that the script reads."""
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        saved = None
    except Exception as error:
        raise UserError(f"{path} is cut short, damaged or unreadable. Restore it from a copy.") from error
    is_ours = isinstance(saved, dict) and "algorithm" in saved and ("format_version" in saved or "modules" in saved)
    require(is_ours, f"{path} is not a plainpg checkpoint. Give a run of this script.")
    written_as = saved.get("format_version", 2)
    require(written_as <= min(version, FORMAT_VERSION), f"{path} has a newer format. Update plainpg and the script.")
    if "modules" in saved:
        saved = from_lone_script(saved)
    if saved["format_version"] == 1:
        saved = from_format_1(saved)
    if saved["format_version"] == 2:
        saved = from_format_2(saved, path.parent)
    if saved["format_version"] == 3:
        saved = from_format_3(saved)
    if saved["format_version"] == 4 and version > 4:  # a copy of 0.2.0 still reads and writes format 4
        saved = saved | {"format_version": 5}
    if saved["config"].get("obs_encoding") == "image, as format 1 chose its axes":
        saved["config"]["obs_encoding"] = ANY_PAIR
    return Saved(saved, path, written_as)


def is_heir(script: dict[str, str], saved: Saved) -> bool:
    """Whether a script may open a run that holds no outputs to check it by. An edit to one of ours would not show."""
    name = saved["config"]["script"]
    digest = saved["config"].get("script_hash", "")
    if digest == script["script_hash"]:
        return True
    released = tuple(RELEASED.get(f"{saved['algorithm']}.py", ()))
    if saved.written_as >= 4:
        return digest.startswith(released) and script["script_hash"].startswith((*released, *TODAYS))
    if saved.written_as < 3 or digest.startswith(released):
        return saved.written_as < 3 or script["script"] in (name, f"{saved['algorithm']}.py")
    return saved.written_as == 3 and name == script["script"] and name not in RELEASED  # its user has carried it over


def from_lone_script(old: dict) -> dict:
    config = json.loads(old["config"])
    args = {name: x for name, x in config.items() if name not in (*FUNCTIONS, "script_hash")}
    args |= {name: tuple(x) for name, x in args.items() if isinstance(x, list)}
    agent = {name: {"<state>": state} for name, state in old["modules"].items()} | {"global_step": old["global_step"]}
    new = {"format_version": 2, "args": args, "config": config | {"run_id": digest(config)[:8]}, "agent": agent}
    return old | new | {"functions": [], "histories": [], "progress": {"train_seconds": old["train_seconds"]}}


def from_format_1(old: dict) -> dict:
    args = {"critic_norm": False, "obs_encoding": "legacy"} | old["args"]
    model = old["model"]
    progress = old["progress"]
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
    args = UNSAID_ARGS | old["args"]
    progress = old["progress"]
    step = old["global_step"]
    if args["obs_encoding"] == "legacy":
        args |= first_reading(old["spaces"][0])
    config = {name: "unknown" for name in old["functions"]} | old["config"] | args
    config |= {"device": old.get("device", args["device"]), "added_args": old.get("added_args") or []}
    config.setdefault("script", f"{config['exp_name']}.py")

    agent = {name: repacked(x, False) for name, x in old["agent"].items()}
    agent |= {name: {OTHER: None} for name in old.get("unsaved", ())} | {"uses_masks": args["action_masks"]}
    row = progress.get("last_row", {})
    unlogged = progress.get("unlogged", [])
    summary = {"global_step": step, "train_seconds": progress["train_seconds"], "eval_stderr": row.get("eval/stderr")}
    summary |= {"train_return": row.get("charts/episodic_return_100"), "eval_return": row.get("eval/return")}
    counts = {"seconds": progress["train_seconds"], "episodes": progress.get("episodes", 0)}
    counts |= {"rows": count_rows(folder, step), "summary": summary | {"warnings": [*old.get("warnings", {}).values()]}}
    returns = {
        "recent": [total for _, total, *_ in progress.get("recent", [])],
        "unlogged": [total for _, total, *_ in unlogged],
    }

    histories = [
        {"start": {"seed": seed, "options": None, "rng": first}, "events": actions, "outcome": outcome, "rng": last}
        for (seed, first), actions, outcome, last in old["histories"]
    ]
    details = []
    for _, _, length, *later in unlogged:  # the success, and then the sums, came with later releases
        success = later[0] if later else np.nan
        sums = later[1] if len(later) > 1 else ()
        details.append((length, success, dict(zip(args.get("log_info", ()), sums, strict=False))))
    extras = {
        "surroundings": {"histories": histories, "rng": old.get("rng")},
        "logs": {"unlogged": details, "steady": progress.get("steady_metrics", {})},
        "health": {"evidence": old.get("health"), "kinds": list(old.get("warnings", {}))},
        "evaluations": {"best": old.get("best", -np.inf)},
        "tracking": {"place": old.get("wandb") if (old.get("wandb") or {}).get("id") else {}},
    }
    kept = {key: old[key] for key in ("algorithm", "global_step", "optimizer", "learning_rate") if key in old}
    new = {"format_version": 3, "config": config, "agent": agent, "progress": counts | returns}
    return kept | new | {"spaces": [*map(respaced, old["spaces"])], "extras": extras}


def from_format_3(old: dict) -> dict:
    config = {"typed": ()} | UNSAID_IN_3.get(old["algorithm"], {}) | old["config"]
    agent = dict(old["agent"])
    if "desired_kl" in config:  # the robot example's
        config.setdefault("anneal_kl", False)
    if "optimizers" in agent:  # the name was then free for a user's own
        agent["own_optimizers"] = agent.pop("optimizers")
    if "optimizer" in agent:
        groups = agent["optimizer"].get("<state>", {}).get("param_groups", ())
        for group in (x for x in groups if "annealed_lr" in x):  # annealing used the key that schedulers do
            group["full_lr"] = group.pop("initial_lr") if group["annealed_lr"] == group["lr"] else group["initial_lr"]
    progress = old["progress"] | {"to_evaluate": {}}
    return old | {"format_version": 4, "config": config, "agent": agent, "progress": progress}


def surroundings(state: dict, saved: Saved) -> dict:
    """The envs' attributes, once the script has unpacked them. Before format 4 they were plain values."""
    if saved.written_as >= 4:
        return state
    for history in state.get("histories", ()):
        history |= {key: frozen_layers(history.get(key, [])) for key in ("now", "before")}
        history |= {"events": list(map(frozen_event, history["events"])), "settings": {}}
    for _, added in state.get("added", ()):
        added.update({name: Freezer()(x, name) for name, x in added.items()})
    if "attributes" in state:
        state |= {"attributes": frozen_layers(state["attributes"]), "settings": {}}
    return state


def frozen_layers(layers: list[dict]) -> dict:
    """Those of a time limit are no longer among them."""
    freezer = Freezer()
    values: list[dict] = []
    for layer in (x for x in layers if "_elapsed_steps" not in x):
        frozen = {name: freezer(x, f"{len(values)}.{name}") for name, x in layer.items()}
        for name, x in layer.items():
            if name == OWN:
                frozen[name] = ("state", freezer(x, ""))
            elif isinstance(x, dict) and OWN in x:
                frozen[name] = ("state", freezer(x[OWN], ""))
        values.append(frozen)
    still = [path for path, x in freezer.objects.items() if torch.is_tensor(x)]
    return {"values": values, "still": still, "shared": []}


def frozen_event(event: object) -> object:
    match event:
        case {"<set>": (name, value)}:
            return {"<set>": (name, Freezer()(value, ""))}
    return event


def is_comparable(config: dict, name: str) -> bool:
    """Whether a saved run describes that function, or its env_kwargs, as a run of today would."""
    has_bare_secret = "<secret>" in str(config.get(name))
    is_described = "package_hash" in config and config.get("format_version", 0) >= 3
    return not has_bare_secret and (is_described or name not in config)


def first_reading(space: tuple) -> dict:
    """Format 1 took a whole observation for an image from 7 x 7 up, and only divided it by its bound."""
    shape = np.shape(space[1]) if space[0] == "Box" else ()
    side = max((min(pair) for pair in pairwise(shape)), default=0)
    is_image = side >= 7 and (space[3] in ("uint8", "bool") or len(shape) > 2)
    return {"obs_encoding": ANY_PAIR, "norm_obs": False} if is_image else {"obs_encoding": "flat"}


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


def in_todays_kind(packed: object, current: object) -> object:
    """Before format 3, a deque was saved as a list, a defaultdict as a dict, and a tensor was an array."""
    if isinstance(current, deque) and isinstance(packed, list):
        return {OTHER: "deque", "content": packed, "maxlen": current.maxlen}
    if hasattr(current, "__missing__") and isinstance(packed, dict):
        return {OTHER: "defaults", "content": packed}
    values = current.values() if isinstance(current, dict) else [current]
    return repacked(packed, as_tensors=True) if any(map(torch.is_tensor, values)) else packed


def state_for(agent: Agent, saved: Saved) -> dict:
    """The rest of the migration, which needs the new agent to look at."""
    state = dict(saved["agent"])
    if saved.written_as < 3:
        state = {name: in_todays_kind(x, getattr(agent, name, None)) for name, x in state.items()}
    if "optimizer" in saved:  # format 1's moments and rate go into torch's Adam
        moments = zip(*saved["optimizer"].values(), strict=True)
        own = agent.optimizers[0].state_dict()
        adam = {i: {"exp_avg": mean, "exp_avg_sq": square, "step": n} for i, (mean, square, n) in enumerate(moments)}
        state["optimizer"] = {"<state>": own | {"state": adam}}
    if "optimizer" in state:
        state["optimizers"] = [state.pop("optimizer"), *[{OTHER: None}] * (len(agent.optimizers) - 1)]
    if saved.written_as == 4 and saved["format_version"] > 4:
        state = {name: from_format_4(copy.deepcopy(x), getattr(agent, name, None), agent) for name, x in state.items()}
    return state


def from_format_4(packed: object, current: object, agent: Agent) -> object:
    """An attribute, with the log std's group taken out of any optimiser or scheduler that it holds."""
    match packed, current:
        case {"<state>": state}, torch.optim.Optimizer() as optimizer:
            join_std_group(state, optimizer, agent)
        case {"<state>": state}, torch.optim.lr_scheduler.LRScheduler() as scheduler:
            drop_std_rate(state, len(scheduler.optimizer.param_groups), agent)
        case list() as items, list() as objects:
            for item, x in zip(items, objects, strict=False):
                from_format_4(item, x, agent)
    return packed


def std_group_index(agent: Agent) -> int:
    return 1 if getattr(agent.args, "critic_learning_rate", None) is None else 2


def join_std_group(state: dict, optimizer: torch.optim.Optimizer, agent: Agent) -> None:
    """A group lists its parameters by number, so each std's number goes where that std now stands in its group."""
    groups = state["param_groups"]
    for group in groups:
        if "refresh_every" in group:
            group.setdefault("weight_decay", 0.0)
    if len(groups) != len(optimizer.param_groups) + 1:
        return
    numbers = iter(groups.pop(std_group_index(agent))["params"])
    for place, weight in enumerate(optimizer.param_groups[0]["params"]):
        if hasattr(weight, "soap_share"):
            groups[0]["params"].insert(place, next(numbers))


def drop_std_rate(state: dict, num_groups: int, agent: Agent) -> None:
    for name in ("base_lrs", "_last_lr", "min_lrs", "lr_lambdas", "max_lrs", "base_momentums", "max_momentums"):
        if len(state.get(name, ())) == num_groups + 1:
            del state[name][std_group_index(agent)]
    for inner in state.get("_schedulers", ()):
        drop_std_rate(inner, num_groups, agent)

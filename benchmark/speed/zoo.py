"""Reads the PPO settings that RL Baselines3 Zoo has tuned for an env, from the installed `rl_zoo3`."""

import importlib.util
from pathlib import Path
from typing import NamedTuple

import yaml
from torch import nn


class Tuned(NamedTuple):
    entry: str  # the Zoo's name for the env, which may be an earlier version; `default` if it has none
    budget: int  # the steps that the settings were tuned for
    num_envs: int
    normalise: bool
    options: dict  # for stable_baselines3.PPO


def read_entries() -> dict[str, dict]:
    package = importlib.util.find_spec("rl_zoo3")  # importing it would import its tools too
    if not (package and package.origin):
        raise ValueError("the tuned side needs RL Baselines3 Zoo: pip install rl_zoo3")
    return yaml.safe_load(Path(package.origin).with_name("hyperparams").joinpath("ppo.yml").read_text())


def tuned(env_id: str) -> Tuned:
    from stable_baselines3.common.utils import LinearSchedule

    entries = read_entries()
    name = env_id.rpartition("-v")[0]
    versions = sorted(entry for entry in entries if entry.rpartition("-v")[0] == name)
    entry = env_id if env_id in entries else versions[-1] if versions else "default"
    options = dict(entries[entry])
    del options["policy"]
    budget = options.pop("n_timesteps")
    num_envs = options.pop("n_envs", 1)
    normalise = options.pop("normalize", False)
    for key, value in options.items():
        if key == "policy_kwargs":  # the Zoo keeps these as Python, and evaluates them likewise
            options[key] = eval(value, {"nn": nn})
        elif str(value).startswith("lin_"):
            options[key] = LinearSchedule(float(value.removeprefix("lin_")), 0, 1)
    return Tuned(entry, int(budget), num_envs, normalise, options)

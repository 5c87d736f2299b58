"""Refuses arguments that are out of range, or that do not go together."""

import ast
import json
import math
from dataclasses import fields
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np

from ..console import say
from ..errors import UserError, flag, require
from ..protocols import Args
from ..runs.migration import FIRST_IMAGE_RULE
from .spellings import LITERAL

# By name, for whichever scripts have the field.
RANGES = {
    "gamma gae_lambda": (0, 1),
    "learning_rate critic_learning_rate vf_coef": (0, 1e6),
    "ent_coef": (-1e6, 1e6),
    "init_log_std": (-20, 20),
    "max_grad_norm action_limit": (1e-12, math.inf),
    "total_timesteps num_envs num_steps num_minibatches update_epochs num_workers max_episode_steps": (1, math.inf),
    "actor_layers critic_layers shared_layers": (1, math.inf),
    "clip_coef target_kl seed checkpoint_every log_every eval_every eval_episodes": (0, math.inf),
}
OUR_EPISODE_METRICS = {"return", "return_100", "return_max", "return_std", "length"}
SHORTEST_ROLLOUT = 8


def check_args(args: Args) -> None:
    make_plain(args)
    for names, (low, high) in RANGES.items():
        allowed = f"at least {low}" if high == math.inf else f"at least {low} and at most {high}"
        for name in names.split():
            inside = all(x is None or low <= x <= high for x in np.ravel(getattr(args, name, [])))
            require(inside, f"{flag(name)} must be {allowed}.")
    for field in fields(args):
        if get_origin(field.type) is Literal and getattr(args, field.name) != FIRST_IMAGE_RULE:
            choices = get_args(field.type)
            require(getattr(args, field.name) in choices, f"{flag(field.name)} must be one of {choices}.")
    require(args.evaluate or not args.render, "--render needs --evaluate DIR. To watch training, use --capture-video.")
    require(not (args.resume and args.evaluate), "Give --resume or --evaluate, not both.")
    for key in OUR_EPISODE_METRICS.intersection(args.log_info):
        raise UserError(f"--log-info {key} would overwrite charts/episodic_{key}. Rename the key in a wrapper.")
    are_kwargs = all(isinstance(kwargs, dict) for kwargs in args.eval_envs.values())
    require(are_kwargs, '--eval-envs takes env kwargs by name, such as \'{"heavy": {"g": 15}}\'.')
    if not (args.resume or args.evaluate):  # a saved run brings its own batch size
        check_budget(args)


def make_plain(args: Args) -> None:
    """Paths, NumPy numbers and lists become what config.json and a checkpoint can hold."""
    for field in fields(args):
        value = getattr(args, field.name)
        try:
            plain = (
                ast.literal_eval(value[LITERAL]) if isinstance(value, dict) and LITERAL in value else as_plain(value)
            )
            json.dumps(plain)
        except (TypeError, ValueError):
            raise UserError(f"{flag(field.name)} must be plain data. Pass anything else inside env_fn.") from None
        if get_origin(field.type) is tuple:
            plain = tuple(plain) if isinstance(plain, list | tuple) else (plain,)
        setattr(args, field.name, plain)


def as_plain(x: object) -> object:
    if isinstance(x, dict):
        return {as_plain(key): as_plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(as_plain, x))
    return x.item() if isinstance(x, np.generic) else str(x) if isinstance(x, Path) else x


def check_budget(args: Args) -> None:
    if not hasattr(args, "num_steps"):
        require(args.total_timesteps >= args.num_envs, "--total-timesteps must be at least --num-envs.")
        return
    affordable, default = int(args.total_timesteps // args.num_envs), getattr(type(args), "num_steps", None)
    if not hasattr(args, "num_minibatches") and SHORTEST_ROLLOUT <= affordable < args.num_steps == default:
        args.num_steps = affordable  # a quick trial of A2C, which would otherwise be refused
        say(f"--total-timesteps is too small for the default rollout, so --num-steps is {affordable}.")
    size = args.num_envs * args.num_steps
    batch = f"one batch, which is --num-envs x --num-steps = {size:,}"
    require(args.total_timesteps >= size, f"--total-timesteps must be at least {batch}.")
    most = max(size, getattr(type(args), "num_minibatches", 1))  # the default shrinks to fit
    require(getattr(args, "num_minibatches", 1) <= most, f"--num-minibatches must be at most {batch}.")

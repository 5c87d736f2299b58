"""The flags that need the package, and the checks of all."""

import ast
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar, Literal, Self, cast, get_args, get_origin

import numpy as np

from ..errors import UserError, flag, require
from ..observations.images import ANY_PAIR
from ..protocols import Args
from ..runs.tracking import in_a_sweep
from ..secrets import HIDDEN
from .completing import complete
from .spellings import LITERAL, respell

# By name, for whichever scripts have the field.
RANGES = {
    "gamma gae_lambda min_adv_std": (0, 1),
    "learning_rate critic_learning_rate std_rate vf_coef": (0, 1e6),
    "ent_coef": (-1e6, 1e6),
    "init_log_std": (-20, 20),
    "max_grad_norm action_limit": (1e-12, math.inf),
    "total_timesteps num_envs num_steps num_minibatches update_epochs num_workers max_episode_steps": (1, math.inf),
    "actor_layers critic_layers shared_layers": (1, math.inf),
    "clip_coef target_kl seed checkpoint_every log_every eval_every eval_episodes": (0, math.inf),
}
OUR_EPISODE_METRICS = {"return", "return_100", "return_max", "return_std", "length"}


@dataclass(kw_only=True)
class Flags:
    """The base of a script's `Args`."""

    env_wrappers: tuple[str, ...] = ()  # each like 'module:Name(size=4)', innermost first
    async_envs: bool = False  # share the envs with other processes
    num_workers: int | None = None  # how many; by default one for each spare core
    compile: bool = False  # compile the gradient step; needs a C++ compiler
    eval_envs: dict = field(default_factory=dict)  # also evaluate on: {"a": {"g": 15}, "b": {"env_id": ID}}
    capture_video: bool = False  # film an episode at each evaluation
    log_info: tuple[str, ...] = ()  # info keys to sum over each episode
    init_from: str | None = None  # start from this run's weights
    evaluate: str | None = None  # score this run, or its best.pt
    render: bool = False  # with --evaluate, show the episodes

    sees_every_group: ClassVar[bool] = False  # of a simulator's observations, and not only the actor's

    def __post_init__(self) -> None:
        check(cast(Args, self))

    @classmethod
    def respell(cls, words: list[str]) -> list[str]:
        return in_a_sweep(respell(words, cls))

    def may_change(self, name: str, before: object) -> bool:
        """At a resume. A secret was not saved, so `completed` judges that."""
        return name in ("compile", "async_envs", "num_workers") or HIDDEN in str(before)

    def completed(self, given: Self, saved: dict, read_checkpoint: Callable[[str], dict]) -> tuple[Self, dict]:
        """A copy with what a saved run and this machine decide, and the checkpoint to start from."""
        args, saved = complete(cast(Args, self), cast(Args, given), saved, read_checkpoint)
        return cast(Self, args), saved


def check(args: Args) -> None:
    make_plain(args)
    for names, (low, high) in RANGES.items():
        allowed = f"at least {low}" if high == math.inf else f"at least {low} and at most {high}"
        for name in names.split():
            inside = all(x is None or low <= x <= high for x in np.ravel(getattr(args, name, [])))
            require(inside, f"{flag(name)} must be {allowed}.")
    for x in fields(args):
        if get_origin(x.type) is Literal and getattr(args, x.name) != ANY_PAIR:
            require(getattr(args, x.name) in get_args(x.type), f"{flag(x.name)} must be one of {get_args(x.type)}.")
    require(args.evaluate or not args.render, "--render needs --evaluate DIR. To watch training, use --capture-video.")
    require(not (args.resume and args.evaluate), "Give --resume or --evaluate, not both.")
    for key in OUR_EPISODE_METRICS.intersection(args.log_info):
        raise UserError(f"--log-info {key} would overwrite charts/episodic_{key}. Rename the key in a wrapper.")
    are_kwargs = all(isinstance(kwargs, dict) for kwargs in args.eval_envs.values())
    example = """'{"heavy": {"g": 15}, "other": {"env_id": "Pendulum-v1"}}'"""
    require(are_kwargs, f"--eval-envs takes env kwargs, or an env_id, by name, such as {example}.")
    most = max(args.num_envs * getattr(args, "num_steps", math.inf), getattr(type(args), "num_minibatches", 1))
    fits = args.resume or args.evaluate or getattr(args, "num_minibatches", 1) <= most  # the default shrinks to fit
    require(fits, "--num-minibatches must be at most one batch, which is --num-envs x --num-steps.")


def make_plain(args: Args) -> None:
    """Paths, NumPy numbers and lists become what config.json and a checkpoint can hold."""
    for x in fields(args):
        value = getattr(args, x.name)
        try:
            is_literal = isinstance(value, dict) and LITERAL in value
            plain = ast.literal_eval(value[LITERAL]) if is_literal else as_plain(value)
            json.dumps(plain)
        except (TypeError, ValueError):
            raise UserError(f"{flag(x.name)} must be plain data. Pass anything else inside env_fn.") from None
        if get_origin(x.type) is tuple:
            plain = tuple(plain) if isinstance(plain, list | tuple) else (plain,)
        setattr(args, x.name, plain)


def as_plain(x: object) -> object:
    if isinstance(x, dict):
        return {as_plain(key): as_plain(value) for key, value in x.items()}
    if isinstance(x, list | tuple):
        return (list if isinstance(x, list) else tuple)(map(as_plain, x))
    if isinstance(x, np.generic):
        return x.item()
    return str(x) if isinstance(x, Path) else x

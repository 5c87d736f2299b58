"""Makes a run's envs through the script's `new_env`, explains what goes wrong, and applies --env-wrappers."""

import copy
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import cast

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ..errors import UserError, require
from ..observations.spaces import check_supported
from ..protocols import AnyEnv, Args, EnvFn, Envs, NewEnv
from ..secrets import values_in
from . import mujoco_warnings
from .batched.pool import registered_id
from .batched.simulators import as_known_kind
from .batched.vector import Rounds, VectorEnvs
from .state.replay import Recorder
from .workers.shares import Workers
from .wrappers import UNSAVED_STATISTICS, keeps_statistics, wrap

PETTINGZOO = "is a PettingZoo env. Train on it with examples/ppo_multi_agent.py, or plainpg.envs.from_pettingzoo."


def takes_args(env_fn: Callable) -> bool:
    x = inspect.signature(env_fn).parameters.get("args")
    return x is not None and x.default is x.empty and x.kind != x.VAR_POSITIONAL


def make_envs(kind: type[Envs], new_env: NewEnv, env_fn: EnvFn, args: Args, training: bool, seen: object) -> Envs:
    """`seen` is the observation space of the saved run, if there is one."""
    make = partial(make_one, kind, new_env, env_fn, args, training)
    first = make()
    if isinstance(first, VectorEnv):
        batched = Rounds if kind.whole_episodes or not training else VectorEnvs
        return cast(Envs, batched(first, kind, args, training, seen))
    if training and args.async_envs:
        return cast(Envs, Workers(kind, first, make, args))
    others = args.num_envs - 1 if training else 0
    envs = [first, *(make() for _ in range(others))]
    require_distinct(envs)
    return kind(cast(list[gym.Env], envs), args)


def require_distinct(envs: list[AnyEnv]) -> None:
    require(len({id(env.unwrapped) for env in envs}) == len(envs), "env_fn must make a new env at each call.")


def make_one(kind: type[Envs], new_env: NewEnv, env_fn: EnvFn, args: Args, training: bool) -> AnyEnv:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    with mujoco_warnings.mujoco_warning_once(), without_secrets(args):
        made = new_env(env_fn, args, training) if env_fn else make_by_id(lambda x: new_env(None, x, training), args)
    require(not hasattr(made, "possible_agents") or isinstance(made, gym.Env), f"{type(made).__name__} {PETTINGZOO}")
    env = as_known_kind(made)
    is_ready_made = made is env_fn
    wrappers = () if is_ready_made else args.env_wrappers
    if isinstance(env, VectorEnv):
        fix = "--env-wrappers, --async-envs or, from env_fn, --max-episode-steps. Apply them to its envs in env_fn."
        wants_workers = training and args.async_envs
        wants_limit = callable(env_fn) and args.max_episode_steps
        require(not (wrappers or wants_workers or wants_limit), f"A vector env cannot take {fix}")
    else:
        env = kind.prepare(env, args, training)
        for text in wrappers:
            env = wrap(env, text)
        check_supported(env.observation_space)
        env = Recorder(env, args)
    is_new = not args.resume and not is_ready_made and (wrappers or not training)
    require(not (is_new and keeps_statistics(env)), UNSAVED_STATISTICS)  # a run that has begun must still resume
    return env


@contextmanager
def without_secrets(args: Args) -> Iterator[None]:
    """Gymnasium quotes an env's kwargs in the message of a TypeError."""
    try:
        yield
    except Exception as error:
        each: BaseException | None = error
        while each:
            for secret in values_in(args.env_kwargs):
                each.args = tuple(x.replace(secret, "<secret>") if isinstance(x, str) else x for x in each.args)
            each = each.__context__
        raise


def make_by_id(make_env: Callable[[Args], AnyEnv], args: Args) -> AnyEnv:
    args = copy.deepcopy(args)
    is_native = getattr(args, "native_envs", False) and "render_mode" not in args.env_kwargs
    setattr(args, "native_envs", is_native)  # noqa: B010 (a copy may have deleted the flag)
    with explained(args):
        env = make_env(args)
        if is_native and "reward_clipping" in inspect.signature(type(env.unwrapped)).parameters:
            env.close()  # ALE's clips by default, which spoils its scores
            args.env_kwargs.setdefault("reward_clipping", False)
            env = make_env(args)
    return env


@contextmanager
def explained(args: Args) -> Iterator[None]:
    """Turns Gymnasium's failures to find or make --env-id into refusals. An env's own exceptions pass."""
    env_id = args.env_id
    _, is_pooled, task = env_id.partition(":envpool/")
    require(not (is_pooled and "/" in task), f"Write --env-id {env_id} as plainpg.envpool:{registered_id(task)}")
    package = re.split("[.:]", env_id)[0] if ":" in env_id else "gymnasium"
    found = package in sys.modules or (package and importlib.util.find_spec(package))
    require(found, f"--env-id {env_id}: no module `{package}`. Install it, or run from the folder it is in.")
    try:
        yield
    except gym.error.Error as error:
        require(not names_pettingzoo(env_id), f"--env-id {env_id} {PETTINGZOO}")
        if not isinstance(error, gym.error.NamespaceNotFound):  # its message names the near match, or what to install
            raise UserError(f"--env-id {env_id}: {error}") from error
        fix = "Install its package and name its module, as in ale_py:ALE/Pong-v5."
        if package != "gymnasium":
            fix = f"Importing {package} does not register it. Call its register function in a module of your own."
        raise UserError(f"--env-id {env_id} is not registered. {fix}") from error
    except TypeError as error:
        unknown = any(f"keyword argument '{key}'" in str(error) for key in args.env_kwargs)
        require(not unknown, f"--env-kwargs: {str(error).partition(' was raised from')[0]}")
        raise


def names_pettingzoo(env_id: str) -> bool:
    try:
        return hasattr(importlib.import_module(env_id.replace(":", ".")), "parallel_env")
    except (ImportError, TypeError, ValueError):
        return False

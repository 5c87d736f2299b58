"""Calls the script's `make_env` or the user's function, explains what goes wrong, and applies --env-wrappers."""

import copy
import importlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import gymnasium as gym
from gymnasium.vector import VectorEnv

from ..errors import UserError, require
from ..protocols import AnyEnv, Args
from .scores import with_tally
from .simulators import as_known_kind
from .spaces import check_supported
from .wrappers import UNSAVED_STATISTICS, keeps_statistics, wrap

PETTINGZOO = "is a PettingZoo env. Train on it with examples/ppo_multi_agent.py, or plainpg.envs.from_pettingzoo."
MOST_SEPARATE_ENVS = 65_536
DEFAULT_ENV_IDS = ("CartPole-v1", "HalfCheetah-v5")
mujoco_has_warned = False


class Prepared:
    """An env_fn whose envs `call_and_wrap` has already seen to."""

    def __call__(self) -> AnyEnv:
        raise NotImplementedError


def parameters(function: Callable) -> dict[str, inspect.Parameter]:
    try:
        return {x.name: x for x in inspect.signature(function).parameters.values() if x.kind != x.VAR_POSITIONAL}
    except ValueError:  # some built-ins have no signature
        return {}


def takes_args(env_fn: Callable) -> bool:
    """An env_fn with a required parameter named `args` is called as `make_env` is."""
    return "args" in parameters(env_fn) and parameters(env_fn)["args"].default is inspect.Parameter.empty


def call_and_wrap(env_fn: Callable | None, make_env: Callable, args: Args, training: bool) -> AnyEnv:
    if isinstance(env_fn, Prepared):
        return env_fn()
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    role = {"training": training} if "training" in parameters(env_fn or make_env) else {}
    with mujoco_warning_once():
        if env_fn:
            made = env_fn(args=copy.deepcopy(args), **role) if takes_args(env_fn) else env_fn(**role)
        else:
            made = make_by_id(lambda args: make_env(args, **role), copy.deepcopy(args))
    require(not hasattr(made, "possible_agents") or isinstance(made, gym.Env), f"{type(made).__name__} {PETTINGZOO}")
    env = as_known_kind(made)
    if training and env_fn and not takes_args(env_fn) and args.env_id in DEFAULT_ENV_IDS and not args.resume:
        args.env_id = getattr(env.spec, "id", type(getattr(made, "unwrapped", made)).__name__)  # not one it never saw

    limit = args.max_episode_steps if env_fn else None
    if isinstance(env, VectorEnv):
        fix = "--env-wrappers, --async-envs or, from env_fn, --max-episode-steps. Apply them to its envs in env_fn."
        require(not (limit or args.env_wrappers or args.async_envs), f"A vector env cannot take {fix}")
    else:
        fix = "Lower it, or use a vector env, as --native-envs does."
        require(args.num_envs <= MOST_SEPARATE_ENVS, f"--num-envs {args.num_envs:,} is too many separate envs. {fix}")
        if args.env_wrappers:
            env = with_tally(gym.wrappers.TimeLimit(env, limit) if limit else env)
        for text in args.env_wrappers:
            env = wrap(env, text)
        check_supported(env.observation_space)
    is_new = not args.resume and (args.env_wrappers or args.evaluate or (args.eval_episodes and not training))
    require(not (is_new and keeps_statistics(env)), UNSAVED_STATISTICS)  # a run that has begun must still resume
    return env


def make_by_id(make_env: Callable[[Args], AnyEnv], args: Args) -> AnyEnv:
    args.native_envs = args.native_envs and "render_mode" not in args.env_kwargs
    limit = args.env_kwargs.pop("max_episode_steps", None)
    args.max_episode_steps = args.max_episode_steps or limit  # type: ignore[assignment]
    if args.native_envs and args.max_episode_steps:
        args.env_kwargs["max_episode_steps"] = args.max_episode_steps
    with explained(args):
        env = make_env(args)
        if args.native_envs and "reward_clipping" in parameters(type(env.unwrapped)):
            env.close()  # ALE's clips by default, which spoils its scores
            args.env_kwargs.setdefault("reward_clipping", False)
            env = make_env(args)
    return env


@contextmanager
def mujoco_warning_once() -> Iterator[None]:
    """MuJoCo would repeat its warnings about a model for every copy of the env."""
    global mujoco_has_warned
    mujoco = importlib.import_module("mujoco") if mujoco_has_warned else None
    if mujoco:
        handler = mujoco.get_mju_user_warning()
        mujoco.set_mju_user_warning(lambda message: None)
    try:
        yield
    finally:
        mujoco_has_warned = "mujoco" in sys.modules
        if mujoco:
            mujoco.set_mju_user_warning(handler)


@contextmanager
def explained(args: Args) -> Iterator[None]:
    """Turns Gymnasium's failures to find or make --env-id into refusals. An env's own exceptions pass."""
    env_id = args.env_id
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
        require(
            not unknown, f"--env-kwargs: {str(error).partition(' was raised from')[0]}"
        )  # the rest may hold a secret
        raise


def names_pettingzoo(env_id: str) -> bool:
    try:
        return hasattr(importlib.import_module(env_id.replace(":", ".")), "parallel_env")
    except (ImportError, TypeError, ValueError):
        return False

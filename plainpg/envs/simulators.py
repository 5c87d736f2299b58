"""Simulators that hold their envs in tensors, as a Gymnasium vector env: Isaac Lab's, mjlab's and RSL-RL's VecEnv."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Protocol, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import Tensor

from ..errors import UserError, require
from ..protocols import AnyEnv, Metrics
from .pool import Pool, is_pool
from .spaces import map_arrays
from .wrappers import layers, time_limit

ACTOR_GROUPS = ("actor", "policy", "state")  # as mjlab, Isaac Lab and MuJoCo Playground name it
CRITIC_GROUPS = ("critic", "privileged_state")


class Foreign(Protocol):
    """What the families have in common. The rest is asked for by name."""

    num_envs: int

    def step(self, actions: Tensor) -> tuple: ...


def as_known_kind(env: object) -> AnyEnv:
    """A Gymnasium env or vector env as it is, and a simulator as a vector env."""
    inner = getattr(env, "unwrapped", env)
    if is_pool(inner):
        require(env is inner, "Give EnvPool's env without wrappers, because it is made again for each seed.")
        return Pool(cast(VectorEnv, env))
    if isinstance(env, VectorEnv):
        return env
    is_vec_env = all(hasattr(env, name) for name in ("num_envs", "num_actions", "get_observations"))
    if is_vec_env or (getattr(inner, "is_vector_env", False) and hasattr(inner, "single_action_space")):
        return Simulator(cast(Foreign, env), is_vec_env)
    name = type(inner).__name__
    if getattr(inner, "num_envs", 1) != 1 or (hasattr(env, "num_envs") and not isinstance(env, gym.Env)):
        kinds = "a Gymnasium VectorEnv (ManiSkillVectorEnv is one), an Isaac Lab or mjlab env, or an RSL-RL VecEnv"
        raise UserError(f"{name} is a batch of envs of no known kind. Wrap it as {kinds}.")
    if not isinstance(env, gym.Env):
        raise UserError(f"Expected a Gymnasium Env or VectorEnv, but got {name}.")
    return gym.Wrapper(env) if hasattr(env, "num_envs") else env  # a script tells a batch by that attribute


def as_groups(obs: object) -> Tensor | dict:
    """Plain dicts in place of TensorDicts."""
    if isinstance(obs, Tensor):
        return obs
    return {name: as_groups(x) for name, x in cast(Mapping, obs).items()}


def space_of(obs: Tensor | dict) -> Space:
    if isinstance(obs, dict):
        return spaces.Dict([(name, space_of(x)) for name, x in obs.items()])
    if obs.dtype == torch.uint8:
        return spaces.Box(0, 255, tuple(obs.shape[1:]), np.uint8)
    return spaces.Box(-np.inf, np.inf, tuple(obs.shape[1:]))


def entries_of(log: Mapping, prefix: str = "") -> Iterator[tuple[str, object]]:
    for key, x in log.items():
        yield from entries_of(x, f"{prefix}{key}/") if isinstance(x, Mapping) else [(f"{prefix}{key}", x)]


class Simulator(VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}

    def __init__(self, env: Foreign, is_vec_env: bool) -> None:
        self.simulator, self.is_vec_env = env, is_vec_env
        self.inner = inner = getattr(env, "unwrapped", env)
        self.num_envs, self.render_mode = (env if is_vec_env else inner).num_envs, getattr(env, "render_mode", None)
        self.metadata = getattr(inner, "metadata", {}) | self.metadata
        self.cfg, self.has_stepped = getattr(inner, "cfg", None), False
        self.logs: defaultdict[str, list] = defaultdict(list)  # what extras["log"] has held, by name
        self.last_log: tuple[Mapping, dict] = {}, {}  # and its entries

        own = None if is_vec_env else inner.single_action_space  # type: ignore[union-attr]
        if isinstance(own, Space):
            self.single_action_space = own
        else:  # mjlab has space classes of its own, and a VecEnv has none
            low, high = getattr(own, "low", -np.inf), getattr(own, "high", np.inf)
            shape = own.shape if own else (env.num_actions,)  # type: ignore[attr-defined]
            self.single_action_space = spaces.Box(np.full(shape, low, np.float32), np.full(shape, high, np.float32))
        self.single_observation_space = space_of(self.reset()[0])

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        env = self.simulator
        if not self.is_vec_env:
            return as_groups(env.reset(seed=seed)[0]), {}  # type: ignore[attr-defined]
        if seed is not None and hasattr(env, "seed") and callable(env.seed):
            env.seed(seed)
        if hasattr(env, "reset"):
            env.reset()
        elif self.has_stepped:  # RSL-RL asks for no reset, but every episode can be made to time out
            clock, limit = episode_clock(self)
            require(clock is not None, f"{type(env).__name__} needs a reset() or an episode_length_buf to start anew.")
            cast(Tensor, clock).fill_(limit)
            env.step(
                torch.zeros(self.num_envs, *self.single_action_space.shape or (), device=cast(Tensor, clock).device)
            )
        obs = env.get_observations()  # type: ignore[attr-defined]
        return as_groups(obs[0] if isinstance(obs, tuple) else obs), {}

    def step(self, actions: Tensor) -> tuple:  # type: ignore[override]
        self.has_stepped = True
        if self.is_vec_env:
            obs, reward, done, extras = self.simulator.step(actions)
            time_out = (
                extras["time_outs"].bool() & done.bool() if "time_outs" in extras else torch.zeros_like(done).bool()
            )
            terminated = done.bool() & ~time_out
        else:
            obs, reward, terminated, time_out, extras = self.simulator.step(actions)
            if getattr(self.cfg, "is_finite_horizon", False):  # its time limit is part of the task
                terminated, time_out = terminated | time_out, torch.zeros_like(time_out)
        self.note(extras.get("log") or extras.get("episode") or {})

        infos = {key: x for key, x in extras.items() if key not in ("log", "episode", "final_obs")}
        obs = as_groups(obs)
        if not self.is_vec_env and not getattr(self.cfg, "auto_reset", True):
            infos["final_obs"], reward = map_arrays(torch.clone, obs), reward.clone()
            terminated, time_out = terminated.clone(), time_out.clone()
            if len(rows := (terminated | time_out).nonzero().flatten()):
                obs = as_groups(self.simulator.reset(env_ids=rows)[0])  # type: ignore[attr-defined]
        elif extras.get("final_obs") is not None and getattr(self.cfg, "compute_final_obs", True):
            infos["final_obs"] = as_groups(extras["final_obs"])  # new only in the rows that have just ended
        return obs, reward, terminated, time_out, infos

    def note(self, log: Mapping) -> None:
        """A simulator that writes it only at resets leaves the same objects in it until the next."""
        (last, before), entries = self.last_log, dict(entries_of(log))
        self.last_log = log, entries
        for name, x in entries.items():
            if x is before.get(name) and (log is last or isinstance(x, Tensor)):
                continue
            if isinstance(x, Tensor) and x.numel():
                self.logs[name].append(x.detach().float().mean())
            elif isinstance(x, int | float | np.number | np.ndarray) and np.size(x):
                self.logs[name].append(float(np.mean(x)))

    def take_logs(self) -> Metrics:
        """The mean of each over the times that it was written since the last call."""
        logs, self.logs = self.logs, defaultdict(list)
        return {name if "/" in name else f"env/{name}": float(sum(x) / len(x)) for name, x in logs.items()}

    def render(self) -> tuple:
        return (self.simulator.render(),)  # type: ignore[attr-defined]

    def close_extras(self, **options: object) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


def episode_clock(env: VectorEnv) -> tuple[Tensor | None, int]:
    """The tensor in which a simulator counts each episode's steps, and the count at which it times out."""
    inner = env.unwrapped
    for holder in (inner.simulator, inner.inner) if isinstance(inner, Simulator) else ():
        if isinstance(clock := getattr(holder, "episode_length_buf", None), Tensor):
            return clock, int(torch.as_tensor(holder.max_episode_length).max())  # type: ignore[union-attr]
    clock = getattr(inner, "elapsed_steps", None)  # ManiSkill's, whose vector env holds the wrapped one as `_env`
    limit = next((time_limit(vars(x)["_env"]) for x in layers(env) if "_env" in vars(x)), None)
    return (clock, limit) if isinstance(clock, Tensor) and limit else (None, 0)


def actor_group(space: Space, is_simulator: bool) -> str | None:
    """The key of the group that the actor may see, where observations come in groups."""
    if not isinstance(space, spaces.Dict) or not (is_simulator or "critic" in space.keys()):  # noqa: SIM118
        return None
    names = [name for name in ACTOR_GROUPS if name in space.spaces]
    names += [name for name in space.spaces if len(space) == 1 and name not in CRITIC_GROUPS]
    require(
        names or not is_simulator, f"Of the groups {list(space)}, none is the actor's. Name it `actor` or `policy`."
    )
    others = [name for name in space.spaces if name not in (*names[:1], *CRITIC_GROUPS)]
    fix = "Name the actor's with the --actor-keys of examples/ppo_robot.py."
    require(not (names and others), f"The actor may need the groups {others} as well as `{''.join(names[:1])}`. {fix}")
    return names[0] if names else None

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

from ...errors import UserError, require
from ...observations.spaces import map_arrays
from ...protocols import AnyEnv, Metrics
from .pool import Pool, is_pool

ACTOR_GROUPS = ("actor", "policy", "state")  # as mjlab, Isaac Lab and MuJoCo Playground name it
CRITIC_GROUPS = ("critic", "privileged_state")


class Foreign(Protocol):
    """What the families have between them. Each has only some of it."""

    num_envs: int
    num_actions: int
    max_episode_length: int | Tensor
    single_action_space: Space

    def step(self, actions: Tensor) -> tuple: ...
    def reset(self, *, seed: int | None = None, env_ids: Tensor | None = None) -> tuple: ...
    def get_observations(self) -> object: ...
    def render(self) -> object: ...


def as_known_kind(env: object) -> AnyEnv:
    """A Gymnasium env or vector env as it is, and a simulator as a vector env."""
    inner = getattr(env, "unwrapped", env)
    if is_pool(inner):
        require(env is inner, "Give EnvPool's env without wrappers, because it is made again for each seed.")
        return Pool(cast(VectorEnv, env))
    if isinstance(env, VectorEnv):
        return env
    if all(hasattr(env, name) for name in ("num_envs", "num_actions", "get_observations")):
        return VecEnv(cast(Foreign, env))
    if getattr(inner, "is_vector_env", False) and hasattr(inner, "single_action_space"):
        return ManagedEnv(cast(Foreign, env))
    name = type(inner).__name__
    has_size = hasattr(env, "num_envs")
    if getattr(inner, "num_envs", 1) != 1 or (has_size and not isinstance(env, gym.Env)):
        kinds = "a Gymnasium VectorEnv (ManiSkillVectorEnv is one), an Isaac Lab or mjlab env, or an RSL-RL VecEnv"
        raise UserError(f"{name} is a batch of envs of no known kind. Wrap it as {kinds}.")
    if not isinstance(env, gym.Env):
        raise UserError(f"Expected a Gymnasium Env or VectorEnv, but got {name}.")
    return gym.Wrapper(env) if has_size else env  # a script tells a batch by that attribute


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
        if isinstance(x, Mapping):
            yield from entries_of(x, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", x


class Simulator(VectorEnv):
    """What the two families share: their log, their clock, and reading their spaces off a reset."""

    def __init__(self, env: Foreign, num_envs: int, action_space: Space) -> None:
        self.simulator = env
        self.inner = getattr(env, "unwrapped", env)
        self.num_envs = num_envs
        self.render_mode = getattr(env, "render_mode", None)
        self.metadata = getattr(self.inner, "metadata", {}) | {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.logs: defaultdict[str, list] = defaultdict(list)  # what extras["log"] has held, by name
        self.last_log: Mapping = {}
        self.last_entries: dict[str, object] = {}
        self.single_action_space = action_space
        self.single_observation_space = space_of(self.reset()[0])

    def episode_clock(self) -> tuple[Tensor | None, int]:
        """The tensor in which it counts each episode's steps, and the count at which it times out."""
        for holder in (self.simulator, self.inner):
            clock = getattr(holder, "episode_length_buf", None)
            if isinstance(clock, Tensor):
                return clock, int(torch.as_tensor(holder.max_episode_length).max())
        return None, 0

    def infos_from(self, extras: dict) -> dict:
        self.note(extras.get("log") or extras.get("episode") or {})
        infos = {key: x for key, x in extras.items() if key not in ("log", "episode", "final_obs")}
        if extras.get("final_obs") is not None and self.setting("compute_final_obs", True):
            infos["final_obs"] = as_groups(extras["final_obs"])  # new only in the rows that have just ended
        return infos

    def setting(self, name: str, default: bool) -> bool:
        return getattr(getattr(self.inner, "cfg", None), name, default)

    def note(self, log: Mapping) -> None:
        """A simulator that writes it only at resets leaves the same objects in it until the next."""
        entries = dict(entries_of(log))
        for name, x in entries.items():
            is_stale = x is self.last_entries.get(name) and (log is self.last_log or isinstance(x, Tensor))
            if is_stale:
                continue
            if isinstance(x, Tensor) and x.numel():
                self.logs[name].append(x.detach().float().mean())
            elif isinstance(x, int | float | np.number | np.ndarray) and np.size(x):
                self.logs[name].append(float(np.mean(x)))
        self.last_log = log
        self.last_entries = entries

    def take_logs(self) -> Metrics:
        """The mean of each over the times that it was written since the last call."""
        means = {}
        for name, values in self.logs.items():
            means[name if "/" in name else f"env/{name}"] = float(sum(values) / len(values))
        self.logs.clear()
        return means

    def render(self) -> tuple:
        return (self.simulator.render(),)

    def close_extras(self, **options: object) -> None:
        if hasattr(self.simulator, "close"):
            self.simulator.close()


class ManagedEnv(Simulator):
    """Isaac Lab's or mjlab's."""

    def __init__(self, env: Foreign) -> None:
        inner = getattr(env, "unwrapped", env)
        space = inner.single_action_space
        if not isinstance(space, Space):  # mjlab has space classes of its own
            low = np.full(space.shape, getattr(space, "low", -np.inf), np.float32)
            high = np.full(space.shape, getattr(space, "high", np.inf), np.float32)
            space = spaces.Box(low, high)
        super().__init__(env, inner.num_envs, space)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        obs, _ = self.simulator.reset(seed=seed)
        return as_groups(obs), {}

    def step(self, actions: Tensor) -> tuple:  # type: ignore[override]
        obs, reward, terminated, time_out, extras = self.simulator.step(actions)
        obs = as_groups(obs)
        infos = self.infos_from(extras)
        if self.setting("is_finite_horizon", False):  # its time limit is part of the task
            terminated = terminated | time_out
            time_out = torch.zeros_like(time_out)
        if not self.setting("auto_reset", True):
            infos["final_obs"] = map_arrays(torch.clone, obs)
            reward = reward.clone()  # a reset writes over all three
            terminated = terminated.clone()
            time_out = time_out.clone()
            rows = (terminated | time_out).nonzero().flatten()
            if len(rows):
                obs = as_groups(self.simulator.reset(env_ids=rows)[0])
        return obs, reward, terminated, time_out, infos


class VecEnv(Simulator):
    """RSL-RL's, which has no spaces, and need have no reset."""

    def __init__(self, env: Foreign) -> None:
        self.has_stepped = False
        super().__init__(env, env.num_envs, spaces.Box(-np.inf, np.inf, (env.num_actions,)))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        set_seed = getattr(self.simulator, "seed", None)
        if seed is not None and callable(set_seed):
            set_seed(seed)
        if hasattr(self.simulator, "reset"):
            self.simulator.reset()
        elif self.has_stepped:
            self.time_all_out()
        obs = self.simulator.get_observations()
        return as_groups(obs[0] if isinstance(obs, tuple) else obs), {}

    def time_all_out(self) -> None:
        clock, limit = self.episode_clock()
        if clock is None:
            raise UserError(f"{type(self.simulator).__name__} needs a reset() or an episode_length_buf to start anew.")
        clock.fill_(limit)
        self.simulator.step(torch.zeros(self.num_envs, self.simulator.num_actions, device=clock.device))

    def step(self, actions: Tensor) -> tuple:  # type: ignore[override]
        self.has_stepped = True
        obs, reward, done, extras = self.simulator.step(actions)
        done = done.bool()
        time_out = done & extras["time_outs"].bool() if "time_outs" in extras else torch.zeros_like(done)
        return as_groups(obs), reward, done & ~time_out, time_out, self.infos_from(extras)


def actor_group(space: Space, is_simulator: bool) -> str | None:
    """The key of the group that the actor may see, where observations come in groups."""
    if not isinstance(space, spaces.Dict) or not (is_simulator or "critic" in space.spaces):
        return None
    names = [name for name in ACTOR_GROUPS if name in space.spaces]
    if len(space) == 1:
        names += [name for name in space.spaces if name not in CRITIC_GROUPS]
    if not names:
        require(not is_simulator, f"Of the groups {list(space)}, none is the actor's. Name it `actor` or `policy`.")
        return None
    others = [name for name in space.spaces if name not in (names[0], *CRITIC_GROUPS)]
    fix = "Name the actor's with the --actor-keys of examples/ppo_robot.py."
    require(not others, f"The actor may need the groups {others} as well as `{names[0]}`. {fix}")
    return names[0]

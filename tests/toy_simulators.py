"""Stand-ins with the interfaces of the simulators that hold their envs in tensors, each after its library's source.

All play one task. The actor's group is [t], which counts an episode's steps, and the critic's is [t, secret]. Each step
pays 1, and an episode times out after `LIMIT`. As the real ones may, they write each step into the same buffers.
"""

from collections import UserDict
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import torch
from gymnasium.spaces import Box, Dict

LIMIT, SECRET = 5, 77.0


class Physics:
    made, max_episode_length, actor = 0, LIMIT, "actor"

    def __init__(self, num_envs=8, device="cpu", **cfg):
        Physics.made += 1
        self.num_envs, self.device, self.cfg = num_envs, device, SimpleNamespace(**cfg)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.state = torch.full((num_envs, 2), SECRET, device=device)
        self.state[:, 0] = 0
        self.extras, self.level = {}, 0

    def groups(self):
        return {self.actor: self.state[:, :1], "critic": self.state}

    def advance(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.state.device
        assert actions.shape == (self.num_envs, 1)
        self.state[:, 0] += 1
        self.episode_length_buf += 1
        self.extras["log"] = {"Episode_Reward/alive": torch.full((), 2.0, device=self.device), "deep": {"er": 3}}
        return torch.ones(self.num_envs, device=self.device), self.episode_length_buf >= LIMIT

    def restart(self, rows):
        self.state[:, 0].masked_fill_(rows, 0)
        self.episode_length_buf.masked_fill_(rows, 0)

    def restart_all(self):
        self.restart(torch.ones_like(self.episode_length_buf).bool())


class Mjlab(Physics):
    """mjlab.envs.ManagerBasedRlEnv: a plain class, with space classes of its own."""

    is_vector_env, metadata, render_mode = True, {"render_modes": [None, "rgb_array"]}, None
    single_action_space = SimpleNamespace(shape=(1,), dtype="float32", low=-np.inf, high=np.inf)
    unwrapped = property(lambda self: self)

    def reset(self, *, seed=None, env_ids=None, options=None):
        rows = torch.arange(self.num_envs, device=self.device)
        self.restart(rows >= 0 if env_ids is None else torch.isin(rows, env_ids))
        return self.groups(), self.extras

    def step(self, actions):
        reward, time_out = self.advance(actions)
        if getattr(self.cfg, "auto_reset", True):
            self.restart(time_out)
        return self.groups(), reward, torch.zeros_like(time_out), time_out, self.extras

    def close(self):
        pass


class Isaac(Physics, gym.Env):
    """isaaclab.envs.ManagerBasedRLEnv: a gym.Env whose `final_obs` stays in the extras until the next reset."""

    is_vector_env, actor = True, "policy"
    single_action_space = Box(-np.inf, np.inf, (1,))
    single_observation_space = Dict(policy=Box(-np.inf, np.inf, (1,)), critic=Box(-np.inf, np.inf, (2,)))

    def __init__(self, *given, **cfg):
        super().__init__(*given, **{"compute_final_obs": False} | cfg)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)

    def reset(self, seed=None, options=None):
        self.restart_all()
        return self.groups(), self.extras

    def step(self, actions):
        reward, time_out = self.advance(actions)
        if self.cfg.compute_final_obs and time_out.any():
            self.extras["final_obs"] = {name: x.clone() for name, x in self.groups().items()}
        self.restart(time_out)
        return self.groups(), reward, torch.zeros_like(time_out), time_out, self.extras


class VecEnv(Physics):
    """rsl_rl.env.VecEnv: no spaces and no reset. Its groups come in a TensorDict, which is a Mapping and no dict."""

    num_actions, actor = 1, "policy"

    def get_observations(self):
        return UserDict(self.groups())

    def step(self, actions):
        reward, time_out = self.advance(actions)
        self.restart(time_out)
        return self.get_observations(), reward, time_out.long(), self.extras | {"time_outs": time_out}


class Scene(Physics, gym.Env):
    """mani_skill.envs.sapien_env.BaseEnv. Its time limit is a wrapper's, and its spec has none."""

    elapsed_steps = property(lambda self: self.episode_length_buf)


class ManiSkill(gym.vector.VectorEnv):
    """mani_skill.vector.wrappers.gymnasium.ManiSkillVectorEnv, whose own `call` and `get_attr` do not work."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space, single_action_space = Box(-np.inf, np.inf, (1,)), Box(-1, 1, (1,))
    unwrapped = property(lambda self: self._env.unwrapped)

    def __init__(self, *given):
        self._env = gym.wrappers.TimeLimit(Scene(*given), LIMIT)
        self.num_envs = self.unwrapped.num_envs

    def call(self, name, *args, **kwargs):
        return getattr(self.env, name)(*args, **kwargs)

    def reset(self, *, seed=None, options=None):
        self.unwrapped.restart_all()
        return self.unwrapped.state[:, :1], {}

    def step(self, actions):
        scene = self.unwrapped
        reward, time_out = scene.advance(actions)
        infos = {"final_observation": scene.state[:, :1].clone(), "_final_observation": time_out}
        scene.restart(time_out)
        return scene.state[:, :1], reward, torch.zeros_like(time_out), time_out, infos


gym.register("Isaac-v0", Isaac, disable_env_checker=True)

"""Runs RSL-RL on our flags, given as --name=value: on a task of mjlab with mjlab's settings, or on `Drift`.

It evaluates as our scripts do, on the same seed, and writes a run directory like theirs.
"""

import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor

from benchmark.speed.runner import evaluation_seed, read_flags, write_run
from plainpg.envs.batched.simulators import VecEnv
from plainpg.envs.batched.vector import Rounds
from plainpg.protocols import Args, Envs
from plainpg.randomness import seed_globals

if TYPE_CHECKING:
    from rsl_rl.runners import OnPolicyRunner


class Drift:
    """A VecEnv of a legged robot's sizes that costs next to nothing, so that the learner is what is measured."""

    num_actions = 12
    max_episode_length = 1000

    def __init__(self, num_envs: int, device: str, groups: type = dict) -> None:
        self.num_envs = num_envs
        self.device = device
        self.groups = groups
        self.cfg = dict[str, object]()
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)
        self.state = torch.randn(num_envs, 4, self.num_actions, device=device)

    def get_observations(self) -> object:
        groups = {"actor": self.state.flatten(1), "critic": self.state.flatten(1)}
        return groups if self.groups is dict else self.groups(groups, batch_size=[self.num_envs])

    def step(self, actions: Tensor) -> tuple[object, Tensor, Tensor, dict]:
        self.state = 0.95 * self.state + 0.05 * actions[:, None]
        self.episode_length_buf += 1
        done = self.episode_length_buf >= self.max_episode_length
        self.episode_length_buf.masked_fill_(done, 0)
        return self.get_observations(), -self.state.square().mean((1, 2)), done, {"time_outs": done}


def on_drift(settings: dict) -> "OnPolicyRunner":
    """With the recipe of examples/ppo_robot.py, which is RSL-RL's own."""
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    model = {"class_name": "MLPModel", "activation": "elu", "obs_normalization": True}
    noise = {"distribution_cfg": {"class_name": "GaussianDistribution", "init_std": 1.0}}
    config = {
        "actor": model | noise | {"hidden_dims": settings["actor_layers"]},
        "critic": model | {"hidden_dims": settings["critic_layers"]},
        "algorithm": {"class_name": "PPO", "num_learning_epochs": 5, "num_mini_batches": 4, "rnd_cfg": None},
        "obs_groups": {"actor": ["actor"], "critic": ["critic"]},
        "num_steps_per_env": settings["num_steps"],
    }
    return OnPolicyRunner(Drift(settings["num_envs"], settings["device"], TensorDict), config, None, settings["device"])


def on_mjlab(settings: dict) -> "OnPolicyRunner":
    import mjlab.tasks  # noqa: F401
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_env_cfg, load_rl_cfg

    task = load_env_cfg(settings["env_id"])
    recipe = load_rl_cfg(settings["env_id"])
    task.scene.num_envs = settings["num_envs"]
    task.seed = settings["seed"]
    env = RslRlVecEnvWrapper(ManagerBasedRlEnv(task, settings["device"]), recipe.clip_actions)
    return MjlabOnPolicyRunner(env, asdict(recipe), None, settings["device"])


def evaluate(runner: "OnPolicyRunner", settings: dict) -> float:
    args = SimpleNamespace(log_info=(), max_episode_steps=None, sees_every_group=True)
    kind = cast(type[Envs], SimpleNamespace(whole_episodes=False, step_cap=10_000))
    envs = Rounds(VecEnv(runner.env), kind, cast(Args, args), False, None)
    policy = runner.get_inference_policy()
    with torch.inference_mode():
        envs.reset([evaluation_seed(settings["seed"])])
        while len(envs.ended) < settings["eval_episodes"]:
            envs.step(policy(envs.obs))
    return float(np.mean([episode["return"] for episode in envs.ended]))


def rsl_rl(settings: dict) -> dict:
    seed_globals(settings["seed"])
    runner = on_drift(settings) if settings["env_id"].endswith(":Drift") else on_mjlab(settings)
    size = settings["num_envs"] * runner.cfg["num_steps_per_env"]
    iterations = settings["total_timesteps"] // size
    start = time.perf_counter()
    runner.learn(iterations, init_at_random_ep_len=True)
    summary = {"global_step": iterations * size, "train_seconds": time.perf_counter() - start}
    return summary | ({"eval_return": evaluate(runner, settings)} if settings["eval_episodes"] else {})


def main(argv: list[str]) -> None:
    settings = read_flags(argv)
    write_run(Path(settings["run_dir"]), settings, rsl_rl)


if __name__ == "__main__":
    main(sys.argv[1:])

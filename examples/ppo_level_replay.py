"""Prioritized Level Replay (PLR): train more on the levels where the critic is most surprised.

A level is a seed of the env. The agent scores each by the mean size of the advantages in its last episode there, and
after each update tells the envs how likely each level is to be next. Evaluation plays levels that training never does.
Jiang, Grefenstette and Rocktäschel (2021), https://arxiv.org/abs/2010.03934

    python -m examples.ppo_level_replay --env-id minigrid:MiniGrid-SimpleCrossingS9N2-v0 \
        --env-wrappers minigrid.wrappers:ImgObsWrapper
"""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space

import ppo_discrete as ppo


@dataclass
class Args(ppo.Args):
    gamma: float = 0.99  # discount factor
    update_epochs: int = 4  # passes over each rollout
    eval_episodes: int = 100  # episodes in an evaluation, each on a held-out level
    eval_deterministic: bool = False  # in a maze, the most likely action alone often gets stuck
    num_levels: int = 200  # to train on
    prioritise: bool = True  # or else draw the levels uniformly
    temperature: float = 0.1  # the lower it is, the more the highest scores are favoured
    staleness_coef: float = 0.3  # the share of replays that go by how long ago a level was played

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(self.num_levels > 0 and self.temperature > 0, "--num-levels and --temperature must be above 0.")
        ppo.require(0 <= self.staleness_coef <= 1, "--staleness-coef must be at least 0 and at most 1.")


class Levels(gym.Wrapper):
    """Plays a level in each episode: for training, by `level_chances`; and otherwise one beyond the training levels."""

    def __init__(self, env: gym.Env, num_levels: int, training: bool) -> None:
        super().__init__(env)
        self.level_chances = np.full(num_levels, 1 / num_levels)
        self.is_training = training
        self.level = 0
        self.chooser = np.random.default_rng(0)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        self.chooser = self.chooser if seed is None else np.random.default_rng(seed)
        count = len(self.level_chances)
        trained = self.chooser.choice(count, p=self.level_chances)
        held_out = self.chooser.integers(count, 2**31)
        self.level = int(trained if self.is_training else held_out)
        return self.env.reset(seed=self.level, options=options)

    def step(self, action: object) -> tuple:
        *outcome, info = self.env.step(action)
        return *outcome, info | {"level": self.level}


def env_fn(args: Args, training: bool = True) -> gym.Env:
    ppo.require(not args.native_envs, "Each env needs a level of its own. Leave out --native-envs.")
    return Levels(gym.make(args.env_id, args.max_episode_steps, **args.env_kwargs), args.num_levels, training)


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        self.scores = np.zeros(args.num_levels)
        self.last_played = np.zeros(args.num_levels, int)  # the count of episodes then; 0 for a level not yet seen
        self.surprise = torch.zeros(2, args.num_envs, device=self.device)  # each episode's sum so far, and its steps

    def store(self, step: ppo.Batch, infos: ppo.Extra) -> None:
        step.level = ppo.read_info(infos, "level").long()
        super().store(step, infos)

    def conclude(self, steps: ppo.Batch, history: list[ppo.Parts]) -> dict[str, float]:
        sizes = (steps.target - steps.old_value).abs()
        terms = torch.stack([sizes, torch.ones_like(sizes)], 1)
        sums = ppo.running_sums(terms, (~steps.first).float(), self.surprise)  # an episode may span rollouts
        self.surprise = sums[-1]
        means = sums[:, 0] / sums[:, 1]
        for level, score in zip(steps.level[steps.done].cpu().tolist(), means[steps.done].cpu().tolist(), strict=True):
            self.scores[level] = score
            self.last_played[level] = self.last_played.max() + 1
        if self.args.prioritise:
            self.envs.set_attr("level_chances", self.chances())
        return super().conclude(steps, history) | {"charts/levels_seen": int(np.count_nonzero(self.last_played))}

    def chances(self) -> np.ndarray:
        """A level is replayed as often as the share of levels seen. Otherwise an unseen one is tried."""
        seen = self.last_played > 0
        args = self.args
        ranks = np.empty(args.num_levels)
        ranks[np.argsort(np.where(seen, -self.scores, np.inf), kind="stable")] = np.arange(1, args.num_levels + 1)
        by_score = shares(seen * ranks ** (-1 / args.temperature))
        by_staleness = shares(seen * (self.last_played.max() + 1 - self.last_played))
        replay = (1 - args.staleness_coef) * by_score + args.staleness_coef * by_staleness
        return seen.mean() * replay + ~seen / args.num_levels


def shares(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum() if weights.any() else weights


if __name__ == "__main__":
    ppo.main(args_type=Args, env_fn=env_fn, agent_fn=Agent)

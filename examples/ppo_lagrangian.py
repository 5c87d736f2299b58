"""PPO-Lagrangian: maximise the return while an episode's expected cost stays within a limit.

A second critic values info["cost"]. The policy follows the reward's advantage less a multiple of the cost's, and the
multiplier rises while episodes cost too much and falls while they do not.
Ray et al. (2019), https://cdn.openai.com/safexp-short.pdf
A proportional term damps the swings: Stooke et al. (2020), https://arxiv.org/abs/2007.03964

    python -m examples.ppo_lagrangian --env-id HalfCheetah-v5 --cost-limit 25 --log-info cost \
        --env-wrappers 'examples.ppo_lagrangian:SpeedLimit(3.2096)'
"""

import copy
from dataclasses import dataclass
from typing import Literal, SupportsFloat

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space
from torch import Tensor

import ppo_continuous as ppo


@dataclass
class Args(ppo.Args):
    optimizer: Literal["soap", "adam"] = "adam"  # the multiplier's rates were tuned with this, and with the next six
    learning_rate: float = 4e-4  # the optimiser's step size
    update_epochs: int = 10  # passes over each rollout
    gamma: float = 0.99  # discount factor
    gae_lambda: float = 0.95  # 0 gives one-step advantages, 1 gives n-step ones
    init_log_std: float = -0.8  # the Gaussian's first log std, where the action bounds are -1 and 1
    norm_activation: Literal["tanh", "relu"] = "relu"  # follows each LayerNorm
    eval_deterministic: bool = False  # the limit binds the sampled actions, so evaluate those
    eval_episodes: int = 50  # episodes in an evaluation; their costs vary too much for ten to judge a policy
    cost_limit: float = 25.0  # the most that an episode may cost, on average
    cost_target: float = 1.0  # aim at this share of the limit; less leaves a margin, and solves a stricter problem
    multiplier_rate: float = 0.15  # how fast the multiplier follows the excess cost
    multiplier_gain: float = 1.0  # how much the latest excess adds to it at once, which damps the swings

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("cost-limit", "cost-target", "multiplier-rate", "multiplier-gain"):
            value = getattr(self, name.replace("-", "_"))
            ppo.require(0 <= value < np.inf, f"--{name} must be finite, and at least 0.")


class SpeedLimit(gym.Wrapper):
    """Gives a MuJoCo runner a cost of 1 on each step faster than `limit`."""

    def __init__(self, env: gym.Env, limit: float) -> None:
        super().__init__(env)
        self.limit = limit

    def step(self, action: np.ndarray) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        return obs, reward, terminated, truncated, info | {"cost": float(info["x_velocity"] > self.limit)}


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        self.cost_critic = self.learn(copy.deepcopy(self.model.critic), args.critic_learning_rate)
        self.cost_normaliser = ppo.Normaliser(()).to(self.device)
        self.integral = 0.0  # of the excess cost
        self.multiplier = 0.0
        self.spent = torch.zeros((), device=self.device)  # by each env, in its episode so far
        self.episode_costs: list[float] = []  # of the episodes that ended since the last update
        self.episodic_cost: float | None = None

    def store(self, step: ppo.Batch, infos: ppo.Extra) -> None:
        step.cost = ppo.read_info(infos, "cost").where(step.live, 0)
        super().store(step, infos)

    def count_costs(self, steps: ppo.Batch) -> None:
        ppo.require(steps.cost.isfinite().all(), 'The env must give a finite info["cost"] at every step.')
        start = self.spent if self.spent.shape == steps.cost[0].shape else None
        spent = ppo.running_sums(steps.cost, (~steps.first).float(), start)
        self.episode_costs += spent[steps.done & steps.live].cpu().tolist()
        self.spent = spent[-1]

    def steer(self, cost: float) -> None:
        """Only when episodes have ended, or with long ones the same excess would be summed again and again."""
        args = self.args
        excess = (cost - args.cost_target * args.cost_limit) / (args.cost_limit or 1)  # so one rate suits any cost
        excess = min(1.0, excess)
        self.integral = max(0.0, self.integral + args.multiplier_rate * excess)
        self.multiplier = max(0.0, self.integral + args.multiplier_gain * excess)

    def update(self) -> dict[str, float]:
        if self.rollout:
            kept = [ppo.Batch(cost=x.cost, first=x.first, done=x.done, live=x.live) for x in self.rollout]
            self.count_costs(ppo.stack(kept).map(self.tensor))
        if self.episode_costs:
            self.episodic_cost = float(np.mean(self.episode_costs))
            self.episode_costs = []
            self.steer(self.episodic_cost)
        metrics = super().update() | {"charts/multiplier": self.multiplier}
        return metrics if self.episodic_cost is None else metrics | {"charts/episodic_cost": self.episodic_cost}

    def rewards(self, steps: ppo.Batch) -> Tensor:
        """Also scales the costs, by the size of their discounted sums within the rollout."""
        zeros = torch.zeros_like(steps.cost)
        sums = ppo.compute_gae(self.as_rewards(steps), zeros, zeros, self.args.gamma, 1)
        self.cost_normaliser.update(sums[steps.live])
        steps.cost = steps.cost / self.cost_normaliser.rms()
        return super().rewards(steps)

    def as_rewards(self, steps: ppo.Batch) -> ppo.Batch:
        return ppo.Batch(reward=steps.cost, terminated=steps.terminated, done=steps.done)

    def cost_values(self, batch: ppo.Batch) -> Tensor:
        return self.cost_critic(self.model.features(batch.obs).detach()).flatten()

    def estimate(self, steps: ppo.Batch, value: Tensor) -> None:
        super().estimate(steps, value)
        cost_value = self.scan(self.cost_values, steps)
        next_value = self.next_values(steps, cost_value, self.cost_values)
        costs = self.as_rewards(steps)
        advantage = ppo.compute_gae(costs, cost_value, next_value, self.args.gamma, self.args.gae_lambda)
        steps.cost_target = cost_value + advantage
        if self.args.norm_adv:
            advantage = ppo.standardise(advantage, steps.live)
        steps.advantage = (steps.advantage - self.multiplier * advantage) / (1 + self.multiplier)

    def loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        loss, parts = super().loss(batch)
        parts["losses/cost_value_loss"] = 0.5 * (self.cost_values(batch) - batch.cost_target).square().mean()
        return loss + self.args.vf_coef * parts["losses/cost_value_loss"], parts


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

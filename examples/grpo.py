"""Group Relative Policy Optimization (GRPO), for Discrete and Box actions. The recipe for resets to chosen seeds.

There is no critic. The envs of a group begin from one seed, so their returns differ by what the policy did and not by
the luck of the start. Each step of an episode gets that episode's return, standardised within its group, as its
advantage, and PPO's clipping allows several gradient steps. There is no reference policy to keep near.
Shao et al. (2024), https://arxiv.org/abs/2402.03300

    python -m examples.grpo --env-id CartPole-v1 --total-timesteps 2e5
"""

from dataclasses import dataclass

import torch
from gymnasium import Space
from torch import Tensor

import pg_reinforce as reinforce


@dataclass
class Args(reinforce.Args):
    num_envs: int = 8  # envs stepped side by side; each plays one episode for an update
    group_size: int = 4  # episodes that begin from one seed
    gamma: float = 1.0  # discounts an episode's return, from its start
    baseline: bool = False  # the group is the baseline
    norm_reward: bool = False  # the group's std is the scale
    max_grad_norm: float | None = 0.5  # scale the gradient down to this norm
    update_epochs: int = 8  # gradient steps on each batch of episodes
    clip_coef: float = 0.2  # how far the probability ratio may move from 1 and still gain

    def __post_init__(self) -> None:
        super().__post_init__()
        reinforce.require(self.group_size > 1, "--group-size must be at least 2, or there is nothing to compare with.")
        reinforce.require(not self.baseline, "GRPO has no critic. Leave out --baseline.")


def group_advantages(returns: Tensor, size: int) -> Tensor:
    """(N,), from each env's return. Neighbours are a group. One whose returns are all equal teaches nothing."""
    groups = returns.reshape(-1, size)
    std, mean = torch.std_mean(groups, 1, correction=0, keepdim=True)
    return torch.where(std > 1e-6 * mean.abs(), (groups - mean) / std, 0).flatten()


class Agent(reinforce.Agent):
    args: Args

    def __init__(
        self, observation_space: Space, action_space: Space, args: Args, model: reinforce.ActorCritic | None = None
    ):
        reinforce.require(args.num_envs % args.group_size == 0, "--num-envs must be a multiple of --group-size.")
        super().__init__(observation_space, action_space, args, model)
        self.model.critic.requires_grad_(False)

    def before_rollout(self) -> None:
        """The seeds follow from the step, so a resumed run draws the same."""
        groups = [i // self.args.group_size for i in range(self.envs.num_envs)]
        self.envs.reset([reinforce.derive_seed(self.args.seed, f"group {x} at {self.global_step}") for x in groups])

    def estimate(self, steps: reinforce.Batch) -> None:
        super().estimate(steps)
        advantage = group_advantages(steps.target[0], self.args.group_size)  # all episodes begin at the first step
        steps.advantage = advantage.expand_as(steps.target)
        steps.weight = (1 / steps.live.sum(0) / len(advantage)).expand_as(steps.target)  # each episode counts alike
        steps.old_log_prob = self.scan(lambda batch: self.policy(batch, training=True).log_prob(batch.action), steps)

    def update(self) -> reinforce.Metrics:
        steps = self.take_steps()
        batch = steps[steps.live]
        metrics = self.conclude(steps, [self.gradient_step(batch) for _ in range(self.args.update_epochs)])
        metrics.pop("losses/explained_variance", None)
        return metrics

    def loss(self, batch: reinforce.Batch) -> tuple[Tensor, reinforce.Parts]:
        policy = self.policy(batch, training=True)
        log_ratio = policy.log_prob(batch.action) - batch.old_log_prob
        ratio = log_ratio.exp()
        clipped_ratio = ratio.clamp(1 - self.args.clip_coef, 1 + self.args.clip_coef)
        policy_loss = -(batch.weight * torch.min(ratio * batch.advantage, clipped_ratio * batch.advantage)).sum()
        entropy = policy.entropy().mean()
        parts = {"losses/policy_loss": policy_loss, "losses/entropy": entropy}
        parts["losses/approx_kl"] = (ratio - 1 - log_ratio).mean()
        return policy_loss - self.args.ent_coef * entropy, parts


if __name__ == "__main__":
    reinforce.main(args_type=Args, agent_fn=Agent)

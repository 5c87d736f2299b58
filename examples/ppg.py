"""Phasic Policy Gradient (PPG), for discrete actions. The recipe for a second phase, over a buffer that is saved.

A value loss teaches good features, but in PPO it also disturbs the policy that shares them. So in PPG's first phase,
which is PPO, the critic's gradient stops at the features. Every few updates an auxiliary phase then fits a value head
on the policy's own layers to all the rollouts since the last one, while a KL term holds the policy as it was.
Cobbe et al. (2021), https://arxiv.org/abs/2009.04416. This is their variant with one network.

    python -m examples.ppg --env-id CartPole-v1
"""

import math
from dataclasses import dataclass
from typing import cast

import torch
from gymnasium import Space
from torch import Tensor, nn

import ppo_discrete as ppo


@dataclass
class Args(ppo.Args):
    update_epochs: int = 1  # passes over each rollout; the auxiliary phase is where samples are reused
    phase_updates: int = 16  # updates of PPO before each auxiliary phase
    aux_epochs: int = 6  # passes over their rollouts in that phase
    aux_batch_size: int = 256  # samples in each of its gradient steps
    clone_coef: float = 1.0  # weight of the KL that holds the policy in that phase

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(self.phase_updates > 0, "--phase-updates must be at least 1.")
        ppo.require(self.aux_epochs >= 0, "--aux-epochs must be at least 0.")
        ppo.require(self.aux_batch_size > 0, "--aux-batch-size must be at least 1.")
        ppo.require(0 <= self.clone_coef < math.inf, "--clone-coef must be finite, and at least 0.")


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        width = cast(nn.Linear, self.model.actor[-1]).in_features
        self.aux_head = self.learn(ppo.layer_init(nn.Linear(width, 1), gain=0.1))
        self.aux_head.requires_grad_(False)  # but in its own phase
        self.buffer: list[dict[str, Tensor]] = []  # as any attribute is, it is saved

    def forward(self, batch: ppo.Batch) -> tuple[ppo.Policy, Tensor]:
        policy, value, _ = self.outputs(batch)
        return policy, value

    def outputs(self, batch: ppo.Batch) -> tuple[ppo.Policy, Tensor, Tensor]:
        """The policy, the critic's value, and the actor's last hidden layer."""
        features = self.model.features(batch.obs)
        value = self.model.critic(features.detach()).flatten()
        *hidden_layers, output_layer = self.model.actor
        for layer in hidden_layers:
            features = layer(features)
        policy = self.model.head(output_layer(features))
        return ppo.masked(policy, batch), value, features

    def conclude(self, steps: ppo.Batch, history: list[ppo.Parts]) -> ppo.Metrics:
        kept = [name for name in ("obs", "target", "allowed") if hasattr(steps, name)]
        self.buffer.append({name: getattr(steps, name)[steps.live] for name in kept})
        metrics = super().conclude(steps, history)  # first, so that the phase sees the normaliser that will act
        if len(self.buffer) >= self.args.phase_updates:
            metrics |= self.auxiliary_phase()
        return metrics

    def auxiliary_phase(self) -> ppo.Metrics:
        samples = ppo.Batch(**{name: torch.cat([x[name] for x in self.buffer]) for name in self.buffer[0]})
        self.buffer = []
        rows = torch.arange(len(samples.obs), device=self.device)
        with torch.no_grad():
            pieces = rows.split(self.args.aux_batch_size)
            samples.old_logits = torch.cat([self.forward(samples[piece])[0].logits for piece in pieces])

        self.aux_head.requires_grad_(True)
        history = []
        for _ in range(self.args.aux_epochs):
            order = torch.randperm(len(rows), device=self.device)
            history = [self.gradient_step(samples[part]) for part in order.split(self.args.aux_batch_size)]
        self.aux_head.requires_grad_(False)

        metrics = {name.replace("losses/", "aux/"): x for name, x in ppo.average(history).items()}  # of the last epoch
        ppo.require(math.isfinite(sum(metrics.values())), f"NaN or infinite auxiliary loss at step {self.global_step}.")
        return metrics

    def loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        return self.auxiliary_loss(batch) if hasattr(batch, "old_logits") else super().loss(batch)

    def auxiliary_loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        policy, value, hidden = self.outputs(batch)
        head_loss = 0.5 * (self.aux_head(hidden).flatten() - batch.target).square().mean()
        value_loss = 0.5 * (value - batch.target).square().mean()
        kl = ppo.Categorical(batch.old_logits).kl(policy).mean()
        loss = head_loss + value_loss + self.args.clone_coef * kl
        return loss, {"losses/head_loss": head_loss, "losses/value_loss": value_loss, "losses/kl": kl}


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

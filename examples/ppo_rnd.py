"""PPO with random network distillation (RND), for envs whose reward is too sparse to stumble on.

A predictor learns to imitate a fixed random network on the observations that the agent has seen. Its error is large
on new ones, and is paid as a bonus. The bonus enters only what is learnt from: logged returns are the env's.
Burda et al. (2018), https://arxiv.org/abs/1810.12894. Unlike there, one critic values reward and bonus together.

    python -m examples.ppo_rnd --env-id minigrid:MiniGrid-KeyCorridorS3R3-v0 --no-eval-deterministic \
        --env-wrappers minigrid.wrappers:ImgObsWrapper --total-timesteps 7.5e5
"""

import math
from dataclasses import dataclass

import torch
from gymnasium import Space
from torch import Tensor, nn

import ppo_discrete as ppo


@dataclass
class Args(ppo.Args):
    gamma: float = 0.99  # discount factor
    update_epochs: int = 4  # passes over each rollout
    bonus_coef: float = 0.002  # what a step of typical novelty is paid, in the env's reward units

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(0 <= self.bonus_coef < math.inf, "--bonus-coef must be finite, and at least 0.")


def embedding(widths: list[int]) -> nn.Module:
    return nn.Sequential(nn.Flatten(), *ppo.mlp(widths, "relu"), ppo.layer_init(nn.Linear(widths[-1], 64)))


class Agent(ppo.Agent):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        size = math.prod(self.encode.shape)
        self.target = embedding([size, 128]).requires_grad_(False).to(self.device)
        self.predictor = self.learn(embedding([size, 128, 128]))
        # A random network cannot adapt to the scale of its input, so that is standardised, even for an image.
        self.input_normaliser = ppo.Normaliser(self.encode.shape, self.encode.dtype == torch.double).to(self.device)
        self.novelty_normaliser = ppo.Normaliser(()).to(self.device)
        self.bonus = 0.0

    def novelty(self, batch: ppo.Batch) -> Tensor:
        x = self.input_normaliser(batch.next_obs).clamp(-5, 5)
        return (self.predictor(x) - self.target(x)).square().mean(1)

    def rewards(self, steps: ppo.Batch) -> Tensor:
        self.input_normaliser.update(steps.next_obs[steps.live])
        novelty = self.scan(self.novelty, steps)
        self.novelty_normaliser.update(novelty[steps.live])
        bonus = self.args.bonus_coef * novelty / self.novelty_normaliser.rms()
        self.bonus = float(bonus[steps.live].mean())
        steps.reward = steps.reward + bonus
        return super().rewards(steps)

    def loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        loss, parts = super().loss(batch)
        parts["losses/predictor_loss"] = self.novelty(batch).mean()
        return loss + parts["losses/predictor_loss"], parts

    def update(self) -> dict[str, float]:
        return super().update() | {"charts/bonus": self.bonus}


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

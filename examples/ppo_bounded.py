"""PPO with a policy that cannot leave the action bounds: a squashed Gaussian or a Beta. The recipe for a distribution.

A plain Gaussian is clipped, so the env takes one action for all the samples beyond a bound. A new distribution is a
class with `sample`, `mode`, `log_prob`, `entropy` and `kl`, and a head that makes one from the actor's output.
Haarnoja et al. (2018), https://arxiv.org/abs/1801.01290; Chou et al. (2017), https://proceedings.mlr.press/v70/chou17a

    python -m examples.ppo_bounded --env-id Pendulum-v1 --distribution beta --total-timesteps 3e5
"""

import math
from dataclasses import dataclass
from typing import Literal, cast

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor
from torch.nn.functional import softplus

import ppo_continuous as ppo

NODES, WEIGHTS = torch.tensor(np.array(np.polynomial.hermite_e.hermegauss(64)), dtype=torch.float32)
EDGE = 1e-6  # a Beta's density is 0 at a bound, so an action counts as at least this far inside


@dataclass
class Args(ppo.Args):
    env_id: str = "Pendulum-v1"  # a Gymnasium id; module:Id imports your module first
    distribution: Literal["tanh", "beta"] = "tanh"  # both have a width that depends on the state


def log_slope(u: Tensor) -> Tensor:
    """log(1 - tanh(u)²), in a form that stays finite where tanh rounds to 1."""
    return 2 * (math.log(2) - u - softplus(-2 * u))


class Squashed(ppo.Gaussian):
    """tanh of a Gaussian. An action is kept as it was before the tanh, which near a bound could not be undone.

    The tanh is one to one, so the KL is the Gaussian's.
    """

    def log_prob(self, action: Tensor) -> Tensor:
        return super().log_prob(action) - log_slope(action).sum(-1)

    def entropy(self) -> Tensor:
        """It has no closed form, so the mean of the slope is taken by Gauss-Hermite quadrature."""
        u = self.mean[..., None] + self.log_std.exp()[..., None] * NODES.to(self.mean)
        return super().entropy() + (log_slope(u) @ WEIGHTS.to(u)).sum(-1) / math.sqrt(2 * math.pi)


class Beta:
    """On [-1, 1]. Both parameters are above 1, so it has one peak."""

    def __init__(self, alpha: Tensor, beta: Tensor) -> None:
        self.alpha = alpha
        self.beta = beta
        self.unit = torch.distributions.Beta(alpha, beta, validate_args=False)  # on [0, 1]

    @property
    def log_std(self) -> Tensor:
        return (2 * self.unit.stddev).log()  # for the logs

    def sample(self) -> Tensor:
        return 2 * self.unit.sample() - 1

    def mode(self) -> Tensor:
        return (self.alpha - self.beta) / (self.alpha + self.beta - 2).clamp(min=EDGE)

    def log_prob(self, action: Tensor) -> Tensor:
        x = ((action + 1) / 2).clamp(EDGE, 1 - EDGE)
        return (self.unit.log_prob(x) - math.log(2)).sum(-1)

    def entropy(self) -> Tensor:
        return (self.unit.entropy() + math.log(2)).sum(-1)

    def kl(self, other: "Beta") -> Tensor:
        return torch.distributions.kl_divergence(self.unit, other.unit).sum(-1)


class Head(ppo.GaussianHead):
    """The actor gives two numbers for each dimension. The script's head maps [-1, 1] onto the env's bounds."""

    def __init__(self, space: Space, args: Args) -> None:
        ppo.require(isinstance(space, spaces.Box), f"This example takes Box actions, not {type(space).__name__}.")
        box = cast(spaces.Box, space)
        is_bounded = np.abs([box.low, box.high], dtype=float).max() < args.action_limit
        ppo.require(is_bounded, "These policies need a bound on each side of each action. Use ppo_continuous.py.")
        super().__init__(box, args)
        del self.log_std
        self.num_inputs *= 2
        self.is_beta = args.distribution == "beta"
        self.init_log_std = args.init_log_std

    def forward(self, output: Tensor) -> ppo.Gaussian:
        first, second = output.chunk(2, -1)
        if self.is_beta:
            return cast(ppo.Gaussian, Beta(1 + softplus(first), 1 + softplus(second)))
        return Squashed(first, (self.init_log_std + second).clamp(-5, 1))

    def to_env(self, action: Tensor) -> Tensor:
        return super().to_env(action if self.is_beta else action.tanh())


class Agent(ppo.Agent):
    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        if model is None:
            model = ppo.ActorCritic(observation_space, action_space, args, Head(action_space, args))
        super().__init__(observation_space, action_space, args, model)


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

"""PPO for Dict and Tuple actions with Discrete and Box parts, such as a direction and a force.

Each part has a distribution of its own. They are independent, so their log-probabilities add, as do their entropies.
The agent stores an action as one flat vector, and the env gets it in the shape of its space.

    python -m examples.ppo_mixed_actions --env-id Pendulum-v1 --total-timesteps 2e5 \
        --env-wrappers examples.ppo_mixed_actions:Signed
"""

import math
from dataclasses import dataclass
from typing import cast

import gymnasium as gym
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

import ppo_continuous as ppo
from plainpg.toolkit import assemble, leaves
from ppo_discrete import make_head as make_choices


@dataclass
class Args(ppo.Args):
    env_id: str = "Pendulum-v1"  # a Gymnasium id; module:Id imports your module first


class Signed(gym.wrappers.TransformAction):
    """Splits Pendulum's torque into a direction and a force."""

    def __init__(self, env: gym.Env) -> None:
        space = spaces.Dict(direction=spaces.Discrete(2), force=spaces.Box(0, 2, (1,)))
        super().__init__(env, lambda action: action["force"] if action["direction"] else -action["force"], space)


class Choice:
    """A categorical policy whose actions are (B, 1), to sit beside a Gaussian's (B, A)."""

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        self.distribution = torch.distributions.Categorical(logits=logits, validate_args=False)

    def sample(self) -> Tensor:
        return self.distribution.sample()[:, None]

    def mode(self) -> Tensor:
        return self.distribution.mode[:, None]

    def log_prob(self, action: Tensor) -> Tensor:
        return self.distribution.log_prob(action.flatten())

    def entropy(self) -> Tensor:
        return self.distribution.entropy()

    def kl(self, other: "Choice") -> Tensor:
        return (self.distribution.probs * (self.distribution.logits - other.distribution.logits)).sum(-1)

    def only(self, allowed: Tensor) -> "Choice":
        return Choice(self.logits.where(allowed[:, 0].to(self.logits.device), -1e9))


class ChoiceHead(nn.Module):
    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__()
        self.shape = ()
        self.start = int(space.start)
        self.num_inputs = int(space.n)
        self.options = torch.ones(1, self.num_inputs, dtype=torch.bool)

    def forward(self, logits: Tensor) -> Choice:
        return Choice(logits)

    def to_env(self, action: Tensor) -> Tensor:
        return action[:, 0].long() + self.start


@dataclass
class Product:
    parts: list[Choice | ppo.Gaussian]
    widths: list[int]  # of each part's action

    def sample(self) -> Tensor:
        return torch.cat([part.sample().float() for part in self.parts], 1)

    def mode(self) -> Tensor:
        return torch.cat([part.mode().float() for part in self.parts], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        pairs = zip(self.parts, action.split(self.widths, 1), strict=True)
        return torch.stack([part.log_prob(x) for part, x in pairs]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self.parts]).sum(0)

    def kl(self, other: "Product") -> Tensor:
        pairs: list = list(zip(self.parts, other.parts, strict=True))
        return torch.stack([own.kl(theirs) for own, theirs in pairs]).sum(0)

    @property
    def log_std(self) -> Tensor:
        stds = [part.log_std for part in self.parts if isinstance(part, ppo.Gaussian)]
        if not stds:
            raise AttributeError("log_std")
        return torch.cat(stds)


class Actions(dict):
    """A batch for each part of the space. A simulator gets them nested as it is, and other envs one action each."""

    def __init__(self, space: Space, parts: list[Tensor]) -> None:
        super().__init__(enumerate(parts))
        self.space = space

    def to(self, device: torch.device) -> object:
        return assemble(self.space, (x.to(device) for x in self.values()))

    def numpy(self, force: bool) -> list:
        rows = zip(*(x.numpy(force=force) for x in self.values()), strict=True)
        return [assemble(self.space, iter(row)) for row in rows]


class ProductHead(nn.Module):
    """Gives each part's head its share of the actor's output."""

    def __init__(self, space: Space, args: ppo.Args) -> None:
        super().__init__()
        self.space = space
        self.parts = [make_head(part, args, is_part=True) for _, part in leaves(space)]
        self.heads = nn.ModuleList(self.parts)
        self.shares = [head.num_inputs for head in self.parts]
        self.widths = [math.prod(head.shape) for head in self.parts]
        self.num_inputs = sum(self.shares)

    def forward(self, output: Tensor) -> Product:
        return Product([head(x) for head, x in zip(self.parts, output.split(self.shares, 1), strict=True)], self.widths)

    def to_env(self, action: Tensor) -> Actions:
        pairs = zip(self.parts, action.split(self.widths, 1), strict=True)
        return Actions(self.space, [head.to_env(x) for head, x in pairs])

    @property
    def options(self) -> Tensor:
        raise ppo.UserError("An action mask cannot be laid over mixed actions. Give --no-action-masks.")


def make_head(space: Space, args: ppo.Args, is_part: bool = False) -> ppo.Head:
    """For Discrete, Box, or any nesting of them, and for the Multi spaces alone. The other examples share it."""
    if isinstance(space, spaces.MultiDiscrete | spaces.MultiBinary) and not is_part:
        return cast(ppo.Head, make_choices(space, args))  # type: ignore[arg-type]
    if isinstance(space, spaces.Box):
        return ppo.GaussianHead(space, args)
    if isinstance(space, spaces.Discrete):
        return cast(ppo.Head, ChoiceHead(space))
    is_nested = isinstance(space, spaces.Dict | spaces.Tuple)
    ppo.require(is_nested, f"{type(space).__name__} actions are not taken here. Make them a Tuple of Discrete parts.")
    return cast(ppo.Head, ProductHead(space, args))


class Agent(ppo.Agent):
    def __init__(
        self, observation_space: Space, action_space: Space, args: ppo.Args, model: ppo.ActorCritic | None = None
    ):
        if model is None:
            model = ppo.ActorCritic(observation_space, action_space, args, make_head(action_space, args))
        super().__init__(observation_space, action_space, args, model)


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

"""PPO with attention over a window of the episode's past. Takes Discrete, Box and mixed actions.

The memory is the last observations themselves, and each step keeps the one that it acted on. So the update computes
just what acting did, on any shuffle of the steps, and neither another episode nor the future can reach a step.
The layers have their norms first, as in Parisotto et al. (2020), https://arxiv.org/abs/1910.06764

    python -m examples.ppo_transformer --env-id CartPole-v1 --total-timesteps 1e5 \
        --env-wrappers 'examples.ppo_recurrent:Keep(0, 2)'

A loaded agent remembers from one `predict` to the next: pass `first=True` at the start of each episode.
"""

from dataclasses import dataclass

import torch
from gymnasium import Space
from torch import Tensor, nn

import ppo_continuous as ppo
from examples.ppo_mixed_actions import make_head
from examples.ppo_recurrent import Remembering


@dataclass
class Args(ppo.Args):
    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports your module first
    learning_rate: float = 2e-3  # the optimiser's step size
    num_envs: int = 16  # envs stepped side by side
    num_steps: int = 64  # steps of each env in a rollout
    gamma: float = 0.98  # discount factor
    num_minibatches: int = 4  # gradient steps in an epoch
    recompute_advantages: bool = False  # with the newer critic, before each epoch
    actor_layers: tuple[int, ...] = (64,)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (64,)  # widths of the critic's hidden layers
    window: int = 16  # observations that a step attends to, with its own
    width: int = 32  # of each token
    depth: int = 1  # layers of attention
    heads: int = 4  # in each layer

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(min(self.window - 1, self.depth, self.heads) > 0, "Give --window 2, --depth 1, --heads 1, or more.")
        sizes = self.depth * self.width**2 + self.window**2
        ppo.require(self.depth <= 1000 and sizes <= 1e9, "Too large. Lower --depth, --width or --window.")
        ppo.require(self.width > 0 and self.width % self.heads == 0, "--width must be a multiple of --heads.")


class Layer(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, width)
        self.key_and_value = nn.Linear(width, 2 * width)
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)
        )

    def forward(self, tokens: Tensor, visible: Tensor) -> Tensor:
        """From W tokens, (B, W, width), the last Q anew. `visible` is (B, Q, W): which each of those may see."""
        count = visible.shape[1]
        normed = self.norm(tokens)
        parts = self.query(normed[:, -count:]), *self.key_and_value(normed).chunk(2, -1)
        query, key, value = (x.unflatten(-1, (self.heads, -1)).transpose(1, 2) for x in parts)
        scores = query @ key.transpose(2, 3) / query.shape[-1] ** 0.5
        read = scores.masked_fill(~visible[:, None], -1e9).softmax(-1) @ value
        tokens = tokens[:, -count:] + self.mix(read.transpose(1, 2).flatten(2))
        return tokens + self.mlp(tokens)


class Model(ppo.ActorCritic):
    """window -> normaliser -> trunk -> layers -> (actor, critic)

    A memory has a slot for each earlier observation, oldest first, and in each a 1 that says that it is filled.
    """

    def __init__(self, observation_space: Space, action_space: Space, args: Args) -> None:
        super().__init__(observation_space, action_space, args, make_head(action_space, args))
        shape: tuple[int, ...] = ppo.make_encoder(observation_space, args).shape
        size, *sides = shape
        ppo.require(not sides, "A window of images is too large to keep for each step. Give --obs-encoding flat.")
        self.slots = (args.window - 1, size + 1)
        self.memory_width = (args.window - 1) * (size + 1)
        self.embed = nn.Linear(self.num_features, args.width)
        self.places = nn.Parameter(torch.randn(args.window, args.width))  # one for each distance into the past
        self.layers = nn.ModuleList(Layer(args.width, args.heads) for _ in range(args.depth))
        self.earlier = nn.Buffer(torch.ones(args.window, args.window, dtype=torch.bool).tril(), persistent=False)
        self.make_outputs(args.width, args)

    def unroll(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """One step, from (1, B, D) observations and their memories: the outputs, and the next memories."""
        slot = nn.functional.pad(obs[0].float(), (0, 1), value=1)
        window = torch.cat([memory.unflatten(1, self.slots), slot[:, None]], 1)
        features = self.features(window[..., :-1].flatten(0, 1))
        tokens = self.embed(features).unflatten(0, (-1, window.shape[1])) + self.places
        visible = self.earlier & (window[:, None, :, -1] > 0)
        *inner, last = self.layers
        for layer in inner:
            tokens = layer(tokens, visible)
        return last(tokens, visible[:, -1:]).transpose(0, 1), window[:, 1:].flatten(1)

    def value(self, obs: Tensor) -> Tensor:
        """At an episode's start."""
        outputs, _ = self.unroll(obs[None], obs.new_zeros(len(obs), self.memory_width).float())
        return self.critic(outputs[0]).flatten()


class Agent(Remembering):
    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: Model | None = None):
        if model is None:
            model = Model(observation_space, action_space, args)
        super().__init__(observation_space, action_space, args, model)


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

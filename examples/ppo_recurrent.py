"""PPO with an LSTM, for envs whose observations do not show the whole state. Takes Discrete, Box and mixed actions.

The LSTM's state is stored with each step. The update cuts the rollout into sequences that never cross an episode's
start, and unrolls each from its stored state.
Kapturowski et al. (2019), https://openreview.net/forum?id=r1lyTjAqYX

    python -m examples.ppo_recurrent --env-id CartPole-v1 --total-timesteps 1e5 \
        --env-wrappers 'examples.ppo_recurrent:Keep(0, 2)'

A loaded agent remembers from one `predict` to the next: pass `first=True` at the start of each episode.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, cast

import gymnasium as gym
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

import ppo_continuous as ppo
from examples.ppo_mixed_actions import make_head


@dataclass
class Args(ppo.Args):
    env_id: str = "CartPole-v1"  # a Gymnasium id; module:Id imports your module first
    learning_rate: float = 2e-3  # the optimiser's step size
    num_envs: int = 8  # envs stepped side by side
    num_steps: int = 64  # steps of each env in a rollout
    gamma: float = 0.98  # discount factor
    gae_lambda: float = 0.9  # 0 gives one-step advantages, 1 gives n-step returns minus the value
    num_minibatches: int = 4  # gradient steps in an epoch
    recompute_advantages: bool = False  # estimate them again, with the newer critic, before each epoch
    vf_coef: float = 3.0  # weight of the value loss, which is what teaches the LSTM most
    init_log_std: float = -0.5  # the Gaussian's first log std, where the action bounds are -1 and 1
    actor_layers: tuple[int, ...] = (64,)  # widths of the actor's hidden layers
    critic_layers: tuple[int, ...] = (64,)  # widths of the critic's hidden layers
    norm_activation: Literal["tanh", "relu"] = "relu"  # follows LayerNorm in the critic
    memory_size: int = 64  # width of the LSTM, which feeds both
    sequence_length: int = 16  # the most steps that a gradient flows back through

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(min(self.memory_size, self.sequence_length) > 0, "--memory-size and --sequence-length must be > 0.")


class Keep(gym.wrappers.TransformObservation):
    """Shows only some entries of a vector. Keep(0, 2) hides CartPole's velocities, and Keep(0, 1) Pendulum's."""

    def __init__(self, env: gym.Env, *entries: int) -> None:
        kept = list(entries)
        space = cast(spaces.Box, env.observation_space)
        super().__init__(env, lambda obs: obs[kept], spaces.Box(space.low[kept], space.high[kept], dtype=space.dtype))


class Model(ppo.ActorCritic):
    """observation -> normaliser -> trunk -> LSTM -> (actor, critic). A memory is the LSTM's (h, c), side by side."""

    def __init__(self, observation_space: Space, action_space: Space, args: Args) -> None:
        super().__init__(observation_space, action_space, args, make_head(action_space, args))
        self.size = args.memory_size
        self.memory_width = 2 * self.size
        self.embed = nn.Sequential(*ppo.mlp([self.num_features, self.size], "relu"))
        self.lstm = nn.LSTM(self.size, self.size)
        self.make_outputs(self.size, args)

    def unroll(self, obs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """From (L, S, ...) observations of S sequences and their first memories, the outputs and the last memories."""
        inputs = self.embed(self.features(obs.flatten(0, 1))).unflatten(0, obs.shape[:2])
        outputs, state = self.lstm(inputs, tuple(x.contiguous() for x in memory[None].chunk(2, -1)))
        return outputs, torch.cat(state, -1)[0]

    def value(self, obs: Tensor) -> Tensor:
        """At an episode's start."""
        return self.critic(self.unroll(obs[None], obs.new_zeros(len(obs), self.memory_width).float())[0][0]).flatten()


class Remembering(ppo.Agent):
    """For any model that can `unroll`. Each step keeps the memory that it began with, so the update can repeat it."""

    model: Model

    def __init__(self, observation_space: Space, action_space: Space, args: ppo.Args, model: ppo.ActorCritic | None):
        super().__init__(observation_space, action_space, args, model)
        self.memories = {training: torch.zeros(0, 0, device=self.device) for training in (True, False)}

    def memory(self, training: bool, num_envs: int) -> Tensor:
        memory = self.memories[training]
        return memory if len(memory) == num_envs else memory.new_zeros(num_envs, self.model.memory_width)

    def policy(self, step: ppo.Batch, training: bool) -> ppo.Policy:
        """Evaluation has a memory of its own, so that it leaves the training episodes alone."""
        step.memory = self.memory(training, len(step.obs)).masked_fill(self.tensor(step.first)[:, None], 0)
        outputs, step.next_memory = self.model.unroll(self.tensor(step.obs)[None], step.memory)
        self.memories[training] = step.next_memory
        return ppo.masked(self.model.head(self.model.actor(outputs[0])), step)

    def forward(self, batch: ppo.Batch) -> tuple[ppo.Policy, Tensor]:
        """Minibatches bring the outputs of whole sequences. Any other sample takes one step from its own memory."""
        output = batch.output if hasattr(batch, "output") else self.model.unroll(batch.obs[None], batch.memory)[0][0]
        return ppo.masked(self.model.head(self.model.actor(output)), batch), self.model.critic(output).flatten()

    def values(self, batch: ppo.Batch) -> Tensor:
        return self.forward(batch)[1]

    def next_values(self, steps: ppo.Batch, value: Tensor, critic: Callable[[ppo.Batch], Tensor]) -> Tensor:
        """`next_memory` is from before any reset, so a time limit bootstraps with the ended episode's memory."""
        return self.scan(critic, ppo.Batch(obs=steps.next_obs, memory=steps.next_memory))

    def value(self, obs: object) -> float:
        """The value of `obs` after all that `predict` has seen of the episode, in the env's reward units."""
        with torch.no_grad(), self.eval_mode():
            batch = ppo.Batch(obs=self.tensor(self.encode([obs])), memory=self.memory(False, 1))
            return (self.values(batch) * self.model.return_normaliser.rms()).item()


class Agent(Remembering):
    args: Args

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: Model | None = None):
        if model is None:
            model = Model(observation_space, action_space, args)
        super().__init__(observation_space, action_space, args, model)

    def minibatches(self, samples: ppo.Batch, steps: ppo.Batch) -> Iterator[ppo.Batch]:
        """Batches of (L, S, ...) whole sequences. The shorter ones are padded with steps that are not `live`."""
        rows = sequences(steps, self.args.sequence_length)
        order = self.tensor(torch.randperm(rows.shape[1]))
        for part in order.tensor_split(min(self.args.num_minibatches, len(order))):
            batch = samples[rows[:, part].clamp(min=0)]
            batch.live = rows[:, part] >= 0
            yield batch

    def loss(self, batch: ppo.Batch) -> tuple[Tensor, ppo.Parts]:
        batch.output, _ = self.model.unroll(batch.obs, batch.memory[0])
        return super().loss(batch[batch.live.nonzero(as_tuple=True)])


def sequences(steps: ppo.Batch, longest: int) -> Tensor:
    """(L, S): the rows, among the T * N samples, of S runs of live steps within one episode each. -1 is padding."""
    t = torch.arange(len(steps.live), device=steps.live.device)[:, None]
    age = t - (t * steps.first).cummax(0).values  # since the episode's or the rollout's start
    env, time = steps.live.T.nonzero().unbind(1)  # env by env, so that each sequence's steps are neighbours
    position = age[time, env] % longest
    which = (position == 0).cumsum(0) - 1
    rows = t.new_full((int(position.max()) + 1, int(which[-1]) + 1), -1)
    rows[position, which] = time * steps.live.shape[1] + env
    return rows


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

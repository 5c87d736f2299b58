"""PPO with a privileged critic: it sees all of a Dict observation, and the actor only the parts in --actor-keys.

A simulator knows more than a robot's sensors will. The critic is needed only in training, so it may use that, and
give better advantages. The normaliser treats each input apart, so nothing leaks to the actor through it.
Pinto et al. (2017), https://arxiv.org/abs/1710.06542

    python -m examples.ppo_privileged --env-id Pendulum-v1 --actor-keys sensors --total-timesteps 1e5 \
        --env-wrappers 'examples.ppo_privileged:Noisy(0.3)'
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

import ppo_continuous as ppo
from examples.ppo_mixed_actions import make_head
from plainpg.toolkit import parts_of


@dataclass
class Args(ppo.Args):
    env_id: str = "Pendulum-v1"  # a Gymnasium id; module:Id imports your module first
    actor_keys: tuple[str, ...] = ()  # the parts of the Dict observation that the actor sees
    sees_every_group: ClassVar[bool] = True  # of a simulator, where a script sees only the actor's


class Noisy(gym.ObservationWrapper):
    """Gives a bounded Box as `state`, and as `sensors` with noise whose std is this share of each upper bound."""

    def __init__(self, env: gym.Env, share: float) -> None:
        super().__init__(env)
        state = cast(spaces.Box, env.observation_space)
        self.std = share * state.high
        self.observation_space = spaces.Dict(sensors=spaces.Box(-np.inf, np.inf, state.shape), state=state)

    def observation(self, observation: np.ndarray) -> dict[str, np.ndarray]:
        return {"sensors": self.np_random.normal(observation, self.std).astype(np.float32), "state": observation}


class Select(nn.Module):
    def __init__(self, columns: list[int]) -> None:
        super().__init__()
        self.columns = nn.Buffer(torch.tensor(columns), persistent=False)
        self.span = slice(columns[0], columns[-1] + 1) if columns[-1] - columns[0] < len(columns) else None

    def forward(self, features: Tensor) -> Tensor:
        return features[:, self.span or self.columns]  # neighbours need no copy


class Model(ppo.ActorCritic):
    """Each image has a CNN of its own, so the actor can be given just the features of its own parts."""

    def __init__(self, observation_space: Space, action_space: Space, args: Args) -> None:
        keys = list(observation_space) if isinstance(observation_space, spaces.Dict) else []
        ppo.require(keys, f"A privileged critic needs Dict observations, not {type(observation_space).__name__}.")
        is_subset = args.actor_keys and set(args.actor_keys) <= set(keys)
        ppo.require(is_subset, f"--actor-keys must name some of {keys}, not {list(args.actor_keys)}.")
        ppo.require(not args.shared_layers, "--shared-layers would show the actor everything. Leave it out.")

        super().__init__(observation_space, action_space, args, make_head(action_space, args))
        columns = self.columns(observation_space, args, args.actor_keys)
        all_seeing = self.critic
        self.make_outputs(len(columns), args)
        self.actor.insert(0, Select(columns))
        self.critic = all_seeing

    def columns(self, space: Space, args: Args, keys: Sequence[str]) -> list[int]:
        """Which of the trunk's features come from these keys."""
        owners = [part.keys[0] for part in parts_of(ppo.make_encoder(space, args)) for _ in range(part.num_features)]
        return [i for i, key in enumerate(owners) if key in keys]


class Agent(ppo.Agent):
    args: Args
    observation_space: spaces.Dict

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: Model | None = None) -> None:
        if model is None:
            model = Model(observation_space, action_space, args)
        super().__init__(observation_space, action_space, args, model)

    def new_step(self, obs: ppo.Rows, masks: ppo.Extra) -> ppo.Batch:
        return super().new_step([self.filled(one) for one in obs] if isinstance(obs, list) else obs, masks)

    def filled(self, obs: dict) -> dict:
        """The critic's parts cannot move the action, so any value will do for one that is missing."""
        missing = [key for key in self.observation_space if key not in obs]
        ppo.require(set(missing).isdisjoint(self.args.actor_keys), "One of --actor-keys is missing.")
        return obs | {key: self.observation_space[key].sample() for key in missing}


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

"""MAPPO: several agents share a policy that sees only their own observations, and a critic that sees the whole game.

To one agent, the others are part of the env, and make its returns noisy. A critic that sees them too can explain that
noise away. It is needed only in training, so each agent still acts on what it sees itself.
Yu et al. (2022), https://arxiv.org/abs/2103.01955. As they advise, the critic gets the agent's own observation too.

    python -m examples.mappo --env-id mpe2.simple_spread_v4
"""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import cast

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

import ppo_discrete as ppo
from examples import ppo_multi_agent, ppo_privileged


@dataclass
class Args(ppo_multi_agent.Args):
    actor_keys: tuple[str, ...] = ("own",)  # what the actor sees, of an agent's `own` observation and the `state`

    def __post_init__(self) -> None:
        super().__post_init__()
        ppo.require(self.actor_keys == ("own",), "In MAPPO the actor sees only `own`. Leave out --actor-keys.")


class WithState(BaseParallelWrapper):
    """Adds the game's `state()` to each agent's observation, or where it has none, all the agents' observations."""

    def __init__(self, game: ParallelEnv) -> None:
        super().__init__(game)
        obs, _ = game.reset(seed=0)  # to see the state's size
        try:
            game.state()
            self.has_state = True
        except (NotImplementedError, AttributeError):
            self.has_state = False
        state = spaces.Box(-np.inf, np.inf, self.whole(obs).shape)
        self.spaces = {
            name: spaces.Dict(own=game.observation_space(name), state=state) for name in self.possible_agents
        }

    def observation_space(self, agent: Hashable) -> Space:
        return self.spaces[agent]

    def whole(self, obs: dict) -> np.ndarray:
        if self.has_state:
            return np.array(self.env.state(), np.float32)
        parts: list = []
        for name in self.possible_agents:
            space = self.env.observation_space(name)
            parts.append(spaces.flatten(space, obs[name]) if name in obs else np.zeros(spaces.flatdim(space)))
        return np.concatenate(parts, dtype=np.float32)

    def add_state(self, obs: dict, infos: dict) -> tuple[dict, dict]:
        state = self.whole(obs)
        infos = dict(infos)
        for name, own in obs.items():
            if isinstance(own, dict) and "action_mask" in own:  # beneath `own`, it would not be found
                infos[name] = {"action_mask": own["action_mask"]} | infos.get(name, {})
        return {name: {"own": own, "state": state} for name, own in obs.items()}, infos

    def reset(self, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        return self.add_state(*self.env.reset(seed=seed, options=options))

    def step(self, actions: dict) -> tuple:
        obs, rewards, terminations, truncations, infos = self.env.step(actions)
        obs, infos = self.add_state(obs, infos)
        return obs, rewards, terminations, truncations, infos


def env_fn(args: Args) -> VectorEnv:
    return ppo_multi_agent.env_fn(args, WithState)


class Agent(ppo.Agent):
    observation_space: spaces.Dict

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        if model is None:  # its actor gets only the features of `own`
            privileged = ppo_privileged.Model(observation_space, action_space, cast(ppo_privileged.Args, args))
            model = cast(ppo.ActorCritic, privileged)
        super().__init__(observation_space, action_space, args, model)

    def new_step(self, obs: ppo.Rows, masks: ppo.Extra) -> ppo.Batch:
        """`predict` needs only {"own": observation}."""
        if isinstance(obs, list):
            blank = np.zeros(self.observation_space["state"].shape or ())
            obs = [{"state": blank} | one for one in obs]
        return super().new_step(obs, masks)


if __name__ == "__main__":
    ppo.main(args_type=Args, env_fn=env_fn, agent_fn=Agent)

"""PettingZoo's parallel envs as one vector env, so that all their agents share a policy."""

from collections.abc import Callable, Hashable, Mapping
from typing import Protocol

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from ...errors import require
from ...observations.spaces import as_batch


class ParallelEnv(Protocol):
    possible_agents: list[Hashable]
    agents: list[Hashable]  # those that act at the next step
    metadata: dict

    def observation_space(self, agent: Hashable) -> Space: ...
    def action_space(self, agent: Hashable) -> Space: ...
    def reset(self, seed: int | None = None) -> tuple[dict, dict]: ...
    def step(self, actions: Mapping[Hashable, object]) -> tuple[dict, dict, dict, dict, dict]: ...
    def render(self) -> np.ndarray: ...
    def close(self) -> None: ...


def from_pettingzoo(make_parallel_env: Callable[[], ParallelEnv], copies: int = 1) -> VectorEnv:
    """A vector env with a row for each agent of each copy, copy by copy. Each row's episode is one agent's life."""
    require(copies >= 1, "from_pettingzoo needs at least one copy.")
    return AgentRows([make_parallel_env() for _ in range(copies)])


class AgentRows(VectorEnv):
    """An agent that has left keeps its last observation, and is not `acting`: its row is not learnt from or counted.

    Once all of a copy's agents have left, the next step resets it. Infos are a list, with a dict for each row.
    """

    def __init__(self, games: list[ParallelEnv]) -> None:
        game = games[0]
        require(not hasattr(game, "agent_iter"), "from_pettingzoo takes a parallel env. Use the module's parallel_env.")
        require(len(set(map(id, games))) == len(games), "make_parallel_env must make a new env at each call.")
        self.games = games
        self.names = list(game.possible_agents)
        self.num_envs = len(games) * len(self.names)
        self.single_observation_space = shared_space(game.observation_space, self.names, "observation")
        self.single_action_space = shared_space(game.action_space, self.names, "action")
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.metadata = game.metadata | {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.render_mode = getattr(game, "render_mode", None)
        space = self.single_observation_space
        blank = spaces.unflatten(space, np.ones(spaces.flatdim(space)))  # for an agent that has yet to join
        self.latest = [blank] * self.num_envs
        self.acting = np.zeros(self.num_envs, bool)  # whose next action counts

    def rows(self, copy: int) -> dict[Hashable, int]:
        return {name: copy * len(self.names) + i for i, name in enumerate(self.names)}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        infos: list[dict] = []
        for copy, game in enumerate(self.games):
            infos += self.note(copy, *game.reset(seed=None if seed is None else seed + copy))
        return as_batch(self.single_observation_space, self.latest), infos

    def step(self, actions: np.ndarray) -> tuple:
        chosen = list(iterate(self.action_space, actions))
        infos = []
        reward = np.zeros(self.num_envs)
        terminated = np.zeros(self.num_envs, bool)
        truncated = np.zeros(self.num_envs, bool)
        for copy, game in enumerate(self.games):
            acting = {name: row for name, row in self.rows(copy).items() if self.acting[row]}
            if not acting:
                infos += self.note(copy, *game.reset())
                continue
            obs, rewards, terminations, truncations, info = game.step({x: chosen[row] for x, row in acting.items()})
            infos += self.note(copy, obs, info)
            for name, row in acting.items():
                reward[row] = rewards.get(name, 0)
                truncated[row] = truncations.get(name, False)
                has_left_unsaid = not (self.acting[row] or truncated[row])
                terminated[row] = terminations.get(name, False) or has_left_unsaid
            self.acting &= ~(terminated | truncated)
        return as_batch(self.single_observation_space, self.latest), reward, terminated, truncated, infos

    def note(self, copy: int, obs: dict, infos: dict) -> list[dict]:
        """Keep what a copy's agents see, and give their infos."""
        for name, row in self.rows(copy).items():
            self.latest[row] = obs.get(name, self.latest[row])
            self.acting[row] = name in self.games[copy].agents
        return [infos.get(name, {}) for name in self.names]

    def render(self) -> tuple:
        return (self.games[0].render(),)

    def close_extras(self, **options: object) -> None:
        for game in self.games:
            game.close()


def shared_space(space_of: Callable[[Hashable], Space], names: list[Hashable], kind: str) -> Space:
    first = space_of(names[0])
    for name in names[1:]:
        differ = f"{names[0]} has the {kind} space {first}, but {name} has {space_of(name)}"
        require(space_of(name) == first, f"{differ}. One policy needs equal spaces: pad them, as SuperSuit can.")
    return first

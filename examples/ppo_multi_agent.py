"""PPO for several agents that share one policy, each acting on its own observation and learning from its own reward.

Each agent of a PettingZoo parallel env is a row of a vector env, so the algorithm needs no change. A step is one
agent's step, and a return is one agent's. An agent that has left is not `live`, and teaches nothing.
de Witt et al. (2020) call this independent PPO, https://arxiv.org/abs/2011.09533

    python -m examples.ppo_multi_agent --env-id mpe2.simple_spread_v4 --total-timesteps 3e5
"""

import importlib
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass

from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv

import ppo_discrete as ppo
from examples.ppo_mixed_actions import make_head
from plainpg.envs import from_pettingzoo


@dataclass
class Args(ppo.Args):
    env_id: str = "mpe2.simple_spread_v4"  # a module with a `parallel_env`, which gets --env-kwargs
    num_envs: int = 48  # agents stepped side by side, rounded up to whole games
    num_steps: int = 50  # steps of each agent in a rollout
    gamma: float = 0.95  # discount factor
    eval_episodes: int = 96  # agents' episodes in an evaluation
    init_log_std: float = -0.8  # for Box actions: the Gaussian's first log std, where the bounds are -1 and 1
    action_limit: float = 1e5  # action bounds of this size or more stand for none


def env_fn(args: Args, wrap: Callable = lambda game: game) -> VectorEnv:
    try:
        parallel_env = importlib.import_module(args.env_id.replace(":", ".")).parallel_env
    except (ImportError, AttributeError, ValueError) as error:
        fix = "It must be a module with a parallel_env, such as mpe2.simple_spread_v4."
        raise ppo.UserError(f"--env-id {args.env_id}: {error}. {fix}") from error
    with closing(parallel_env(**args.env_kwargs)) as game:
        copies = math.ceil(args.num_envs / len(game.possible_agents))
    return from_pettingzoo(lambda: wrap(parallel_env(**args.env_kwargs)), copies)


class Agent(ppo.Agent):
    """The script's, with a head for the Box and mixed actions that it lacks."""

    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        if isinstance(action_space, spaces.Box | spaces.Dict | spaces.Tuple) and model is None:
            head = make_head(action_space, args)  # type: ignore[arg-type]
            model = ppo.ActorCritic(observation_space, action_space, args, head)  # type: ignore[arg-type]
        super().__init__(observation_space, action_space, args, model)


if __name__ == "__main__":
    ppo.main(args_type=Args, env_fn=env_fn, agent_fn=Agent)

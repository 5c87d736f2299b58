"""PPO for discrete actions, with the SOAP optimiser of ppo_continuous.py in Adam's place.

Vyas et al. (2024), https://arxiv.org/abs/2409.11321

    python -m examples.ppo_soap --env-id LunarLander-v3
"""

from dataclasses import dataclass

from gymnasium import Space

import ppo_discrete as ppo
from ppo_continuous import Soap


@dataclass
class Args(ppo.Args):
    learning_rate: float = 1.4e-3  # the optimiser's step size
    update_epochs: int = 4  # passes over each rollout


class Agent(ppo.Agent):
    def __init__(self, observation_space: Space, action_space: Space, args: Args, model: ppo.ActorCritic | None = None):
        super().__init__(observation_space, action_space, args, model)
        self.optimizer = Soap(self.groups())


if __name__ == "__main__":
    ppo.main(args_type=Args, agent_fn=Agent)

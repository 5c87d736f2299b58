"""Random network distillation."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import episodes, metrics, read_json
from pytest import approx

from examples import ppo_rnd


class Chain(gym.Env):
    """Pays 1 at the end of a chain of 14, where any wrong one of three actions ends the episode."""

    observation_space, action_space = Discrete(15), Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.at = 0
        return 0, {}

    def step(self, action):
        right = action == self.at**2 % 5 % 3
        self.at += int(right)
        return self.at, float(self.at == 14), not right or self.at == 14, False, {}


@pytest.mark.slow
def test_rnd_reaches_the_end_of_a_chain_that_ppo_does_not():
    for bonus_coef, expected in ((0.01, 1), (0, 0)):
        options = {"total_timesteps": 12_000, "num_envs": 16, "update_epochs": 4, "run_dir": str(expected)}
        train(ppo_rnd, Chain, bonus_coef=bonus_coef, **options)
        assert read_json(f"{expected}/summary.json")["eval_return"] == expected
    assert {total for _, total, _ in episodes("1")} == {0, 1}  # no bonus is logged


def test_rnds_bonus_is_normalised():
    class Loud(ppo_rnd.Agent):
        def novelty(self, batch):
            return 1000 * super().novelty(batch)

    for name, agent_fn in (("quiet", ppo_rnd.Agent), ("loud", Loud)):
        train(ppo_rnd, agent_fn=agent_fn, run_dir=name, total_timesteps=32, bonus_coef=1)
    assert 0.3 < metrics("quiet")[0]["charts/bonus"] == approx(metrics("loud")[0]["charts/bonus"], rel=1e-4)


def test_the_bonus_is_for_the_observation_that_a_step_leads_to():
    agent = ppo_rnd.Agent(Box(-9, 9, (1,)), Discrete(2), ppo_rnd.Args(bonus_coef=2, norm_reward=False))
    agent.predictor.forward, agent.target.forward = (lambda x: x), torch.zeros_like
    # The successors have mean 0 and variance 2, so the errors are 0.5, 0.5 and 2, whose root mean square is 1.5 ** 0.5.
    steps = ppo_rnd.ppo.Batch(obs=torch.tensor([[[2.0], [0], [0]]]), next_obs=torch.tensor([[[1.0], [1], [-2]]]))
    steps.reward, steps.live = torch.tensor([[10.0, 0, 0]]), torch.ones(1, 3).bool()
    assert agent.rewards(steps)[0].numpy() == approx([10, 0, 0] + 2 * np.array([0.5, 0.5, 2]) / 1.5**0.5)


def test_the_predictor_learns_and_the_target_does_not():
    agent = train(ppo_rnd, Chain, total_timesteps=320, log_every=1)
    first, *_, last = (row["losses/predictor_loss"] for row in metrics())
    assert last < first / 2 and all(p.grad is None for p in agent.target.parameters())

"""PPO-Lagrangian."""

from dataclasses import fields

import numpy as np
import pytest
import torch
from example_helpers import train
from helpers import episodes, metrics, read_json, weights
from pytest import approx
from toy_envs import Priced

import ppo_continuous
from examples import ppo_lagrangian


@pytest.mark.slow
def test_the_lagrangian_agent_spends_up_to_its_limit_and_ignores_a_slack_one():
    options = {"total_timesteps": 16_000, "num_envs": 16, "num_steps": 10, "learning_rate": 3e-3, "gamma": 0.5}
    train(ppo_lagrangian, Priced, cost_limit=5, run_dir="tight", **options)
    late_cost = np.mean([total for step, total, _ in episodes("tight") if step > 8000])  # an action costs what it pays
    assert late_cost == approx(5, rel=0.1) and read_json("tight/summary.json")["train_return"] == approx(5, rel=0.1)
    assert metrics("tight")[-1]["charts/episodic_cost"] == approx(np.mean([x[1] for x in episodes("tight")[-16:]]))
    train(ppo_lagrangian, Priced, cost_limit=100, **options | {"total_timesteps": 4000})
    assert read_json("run/summary.json")["train_return"] > 9 and metrics()[-1]["charts/multiplier"] == 0


def test_the_lagrangian_agent_needs_a_cost():
    with pytest.raises(ValueError, match=r'info\["cost"\]'):
        train(ppo_lagrangian, env_id="Pendulum-v1")


def test_with_a_slack_limit_the_actor_and_the_critic_are_plain_ppos():
    args = train(ppo_lagrangian, Priced, cost_limit=100).args
    options = {x.name: getattr(args, x.name) for x in fields(ppo_continuous.Args)} | {"run_dir": "plain"}
    ppo_continuous.train(ppo_continuous.Args(**options), Priced)
    assert weights("run") == weights("plain")


def test_the_costs_advantage_by_hand():
    args = ppo_lagrangian.Args(gamma=0.5, gae_lambda=1, norm_adv=False, norm_obs=False)
    agent = ppo_lagrangian.Agent(Priced.observation_space, Priced.action_space, args)
    agent.cost_critic.forward, agent.model.critic.forward, agent.multiplier = (lambda x: x), torch.zeros_like, 3
    # Two steps of two envs. Each observation is its own cost value. The first env is cut, and the second terminates.
    steps = ppo_continuous.Batch(
        obs=torch.tensor([[[2.0], [2]], [[4], [4]]]), next_obs=torch.tensor([[[4.0], [4]], [[8], [8]]])
    )
    steps.done, steps.terminated = torch.tensor([[[0, 0], [1, 1]], [[0, 0], [0, 1]]]).bool()
    steps.reward, steps.cost, steps.live = torch.full((2, 2), 8.0), torch.ones(2, 2), torch.ones(2, 2).bool()
    agent.estimate(steps, torch.zeros(2, 2))
    assert steps.cost_target.tolist() == [[1 + 0.5 * 5, 1 + 0.5 * 1], [1 + 0.5 * 8, 1]]
    assert steps.advantage.tolist() == [[(12 - 3 * 1.5) / 4, (12 + 3 * 0.5) / 4], [(8 - 3 * 1) / 4, (8 + 3 * 3) / 4]]


def test_the_multiplier_by_hand():
    args = ppo_lagrangian.Args(cost_limit=10, cost_target=0.5, multiplier_rate=0.1, multiplier_gain=2)
    agent, found = ppo_lagrangian.Agent(Priced.observation_space, Priced.action_space, args), []
    for costs in ([0], [6, 10], [], [100], [4.9]):  # the excess is -0.5, 0.3, unknown, at most 1, and -0.01
        agent.episode_costs = costs
        found.append(agent.update()["charts/multiplier"])
    assert found == approx([0, 0.03 + 0.6, 0.03 + 0.6, 0.13 + 2, 0.129 - 0.02])


def test_costs_are_scaled_by_their_own_discounted_sums():
    agent = ppo_lagrangian.Agent(
        Priced.observation_space, Priced.action_space, ppo_lagrangian.Args(gamma=0.5, norm_reward=False)
    )
    never = torch.zeros(2, 1).bool()
    steps = ppo_continuous.Batch(
        cost=torch.tensor([[6.0], [2]]), reward=torch.ones(2, 1), terminated=never, done=never, live=~never
    )
    assert agent.rewards(steps).tolist() == [[1], [1]]
    assert steps.cost[:, 0].numpy() == approx(np.array([6, 2]) / np.sqrt((7**2 + 2**2) / 2))

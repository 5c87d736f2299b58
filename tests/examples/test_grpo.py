"""GRPO."""

from functools import partial

import gymnasium as gym
import pytest
import torch
from example_helpers import train
from helpers import episodes, read_json, warnings
from pytest import approx
from toy_envs import Patience

from examples import grpo


def test_an_episode_is_scored_against_its_own_group():
    found = grpo.group_advantages(torch.tensor([1.0, 3, 500, 100, 7, 7, 0, 0]), 2)
    assert found.tolist() == [-1, 1, 1, -1, 0, 0, 0, 0]


@pytest.mark.parametrize("vector", [False, True])
def test_each_group_begins_from_one_start_of_its_own_and_no_critic_learns(vector):
    seen = []
    env_fn = partial(gym.make_vec, "CartPole-v1", 4, "sync") if vector else None
    agent = train(grpo, env_fn, on_iteration=lambda x, _: seen.append(x.latest), num_envs=4, total_timesteps=300)
    starts = torch.cat([steps.obs[0] for steps in seen])
    assert len(seen) > 1 and starts[::2].equal(starts[1::2]) and len(starts.unique(dim=0)) == len(starts) / 2
    lengths = seen[0].live.sum(0).float()
    assert seen[0].advantage[0, 0] == (lengths[0] - lengths[1]).sign() and seen[0].weight[seen[0].live].sum() == approx(
        1
    )
    assert sum(length for *_, length in episodes()) == episodes()[-1][0] == agent.global_step
    assert all(p.grad is None for p in agent.model.critic.parameters())


def test_it_waits_for_the_larger_reward():
    train(grpo, Patience, num_envs=8, group_size=4, total_timesteps=2000, learning_rate=0.01)
    assert read_json("run/summary.json")["eval_return"] == 2


@pytest.mark.slow
def test_it_learns_cartpole_with_its_defaults():
    grpo.reinforce.main("--total-timesteps 4e4 --run-dir run".split(), grpo.Args, agent_fn=grpo.Agent)
    assert read_json("run/summary.json")["eval_return"] > 300 and warnings() == []

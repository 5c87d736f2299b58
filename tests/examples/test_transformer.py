"""Attention over the episode's past."""

import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import read_json
from toy_envs import Recall

from examples import ppo_transformer as example


def played(obs, ends, depth):
    """The log-probabilities and values that the update finds for one env's steps, and the former as it acted."""
    acted = []

    class Agent(example.Agent):
        def policy(self, step, training):
            acted.append(policy := super().policy(step, training))
            return policy

    torch.manual_seed(0)
    agent = Agent(Box(-9, 9, (2,)), Box(-1, 1, (1,)), example.Args(window=4, depth=depth, norm_reward=False))
    torch.nn.init.normal_(agent.model.actor[-1].weight)
    for t, x in enumerate(obs):
        agent.act(x[None])
        agent.observe([0], x[None], [t in ends], [False])
    steps = agent.take_steps()
    while_acting = torch.stack([policy.log_prob(action) for policy, action in zip(acted, steps.action, strict=True)])
    torch.testing.assert_close(steps.old_log_prob, while_acting, atol=1e-5, rtol=1e-5)
    return steps.old_value[:, 0]


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(("changed", "reached"), [(1, [1, 2]), (3, [3, 4, 5, 6]), (8, [8, 9])])
def test_an_observation_reaches_only_later_steps_of_its_episode_within_the_window(depth, changed, reached):
    obs = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
    before = played(obs, [2], depth)
    obs[changed] += 3
    assert (played(obs, [2], depth) != before).nonzero().flatten().tolist() == reached


@pytest.mark.parametrize("actions", [Discrete(3, start=-1), Box(-1, 1, (1,))])
def test_it_remembers_a_cue(actions):
    train(example, lambda: Recall(actions), total_timesteps=4000, num_envs=16, eval_episodes=20, window=4)
    assert read_json("run/summary.json")["eval_return"] == 1


@pytest.mark.parametrize("name", ["depth", "width", "window"])
def test_a_size_that_no_machine_could_build_is_refused_at_once(name):
    with pytest.raises(ValueError, match=f"--{name}"):
        example.Args(**{name: 100_000_000})

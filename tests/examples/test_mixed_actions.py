"""Dict and Tuple actions."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from helpers import read_json
from pytest import approx
from torch.distributions import Categorical, Normal

from examples import export, ppo_mixed_actions, ppo_recurrent

SPACE = Dict(gear=Discrete(3, start=-1), pedals=Tuple([Box(10, 20, (2,)), Discrete(2)]))


class Drive(gym.Env):
    """One step. The gear should be the cue, the pedals 15 + 3 x the cue, and the switch on. The best return is 0."""

    observation_space, action_space = Box(-1, 1, (1,)), SPACE

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = self.np_random.choice([-1, 1])
        return np.float32([self.cue]), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        pedals, switch = action["pedals"]
        miss = int(action["gear"] != self.cue) + abs(pedals - 15 - 3 * self.cue).mean() / 3 + (1 - switch)
        return np.zeros(1, np.float32), -float(miss), True, False, {}


def test_the_log_probability_and_the_entropy_are_torchs():
    torch.manual_seed(0)
    head = ppo_mixed_actions.make_head(SPACE, ppo_mixed_actions.Args(init_log_std=-0.3))
    output = torch.randn(6, 3 + 2 + 2)
    policy = head(output)
    action = policy.sample()
    gear, pedals, switch = (
        Categorical(logits=output[:, :3]),
        Normal(output[:, 3:5], np.exp(-0.3)),
        Categorical(logits=output[:, 5:]),
    )
    log_prob = gear.log_prob(action[:, 0]) + pedals.log_prob(action[:, 1:3]).sum(1) + switch.log_prob(action[:, 3])
    torch.testing.assert_close(policy.log_prob(action), log_prob)
    torch.testing.assert_close(policy.entropy(), gear.entropy() + pedals.entropy().sum(1) + switch.entropy())
    (first,) = head.to_env(torch.tensor([[2, -0.2, 7, 1]])).numpy(force=True)
    assert (first["gear"], first["pedals"][0].tolist(), first["pedals"][1]) == (1, [14, 20], 1)


@pytest.mark.slow
def test_every_part_is_learnt_and_exported():
    options = {"total_timesteps": 3200, "num_envs": 32, "num_steps": 2, "learning_rate": 3e-3, "init_log_std": -0.8}
    agent = train(ppo_mixed_actions, Drive, **options)
    assert read_json("run/summary.json")["eval_return"] > -0.3
    export.main(["run", "policy.pt2"])
    actions = torch.export.load("policy.pt2").module()(torch.tensor([[-1.0], [1], [1]]))
    assert actions["gear"].tolist() == [-1, 1, 1] and actions["pedals"][1].tolist() == [1, 1, 1]
    assert actions["pedals"][0][0].numpy() == approx(agent.predict([-1])["pedals"][0])


@pytest.mark.parametrize("example", [ppo_mixed_actions, ppo_recurrent])
@pytest.mark.parametrize("kind", ["async", "vector"])
@pytest.mark.slow
def test_workers_and_vector_envs_get_actions_in_their_space(example, kind):
    env_fn = partial(gym.vector.SyncVectorEnv, [Drive] * 2) if kind == "vector" else Drive
    assert SPACE.contains(train(example, env_fn, async_envs=kind == "async").predict([1]))


def test_another_kind_of_part_is_refused_by_name():
    with pytest.raises(ValueError, match="MultiBinary actions"):
        ppo_mixed_actions.make_head(Tuple([MultiBinary(2)]), ppo_mixed_actions.Args())

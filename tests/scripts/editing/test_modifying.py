"""Changing the algorithm: optimisers, added state, the seams, and what a run says made it."""

import copy
from functools import partial

import gymnasium as gym
import pytest
import torch
from helpers import (
    ONE_STATE,
    actions_for,
    count,
    make_agent,
    metrics,
    read_json,
    small,
    weights,
)
from pytest import approx
from toy_envs import Count


def test_a_copy_of_an_agent_trains_the_copy(script):
    agent = make_agent(script)
    for t in range(4):
        agent.act([[t]])
        agent.observe([t], [[t + 1]], [t == 3], [False])
    before, twin = copy.deepcopy(agent.model.state_dict()), copy.deepcopy(agent)
    twin.update()
    torch.testing.assert_close(agent.model.state_dict(), before, atol=0, rtol=0)
    assert not torch.equal(twin.model.actor[0].weight, before["actor.0.weight"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["separate", "async", *(mode.value for mode in gym.vector.AutoresetMode)])
def test_each_steps_info_reaches_the_loss(script, kind):
    class Costly(Count):
        def step(self, action):
            return *super().step(action)[:4], {"cost": self.t + 0.5}

    seen = []

    class Agent(script.Agent):
        def store(self, step, infos):
            step.cost = script.read_info(infos, "cost")
            assert step.cost.shape == (2,)
            super().store(step, infos)

        def loss(self, batch):
            seen.extend(zip(batch.obs[:, 0].tolist(), batch.cost.tolist(), strict=True))
            return super().loss(batch)

    one = partial(Costly, 3, actions_for(script))
    env_fn = one if kind in ("separate", "async") else lambda: gym.vector.SyncVectorEnv([one] * 2, autoreset_mode=kind)
    script.train(small(script, async_envs=kind == "async", max_episode_steps=None), env_fn, agent_fn=Agent)
    assert set(seen) == {(0, 1.5), (1, 2.5), (2, 3.5)}


@pytest.mark.slow
def test_a_term_added_to_the_reward_is_learnt_and_not_logged(script):
    class Agent(script.Agent):
        def rewards(self, steps):
            steps.reward = steps.reward + 4
            return super().rewards(steps)

    args = small(script, total_timesteps=1500, num_envs=8, num_steps=2, learning_rate=0.02, **ONE_STATE)
    assert script.train(args, count(script, 1), agent_fn=Agent).value([0]) == approx(5, rel=0.03)
    assert read_json("run/summary.json")["train_return"] == 1


def test_on_iteration_sees_the_return_sets_the_rate_and_adds_a_metric(script):
    seen = []

    def callback(agent, row):
        seen.append((row["charts/episodic_return"], row["charts/learning_rate"]))
        if agent.global_step == 64:
            row["mine"], agent.learning_rate = 7, 0.123

    script.train(small(script, learning_rate=0.4), count(script, 16), on_iteration=callback)
    assert seen == [(16, 0.4), (16, approx(0.3)), (16, 0.123), (16, 0.123)]
    assert [(row["global_step"], row.get("mine")) for row in metrics()] == [(64, 7), (128, None)]


@pytest.mark.parametrize("by_hand", [False, True])
@pytest.mark.parametrize("critic_rate", [None, 0.01])
def test_an_added_network_trains_and_is_clipped_apart_from_the_model(script, by_hand, critic_rate):
    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            self.second = copy.deepcopy(self.model.critic)
            if by_hand:
                self.optimizer.add_param_group({"params": self.second.parameters(), "lr": 0.03})
            else:
                assert self.learn(self.second, lr=0.03) is self.second

        def loss(self, batch):
            loss, parts = super().loss(batch)
            return loss + (self.second(batch.obs) - 1000).square().mean(), parts

    options = {"max_grad_norm": 0.05, "critic_learning_rate": critic_rate, "anneal_lr": False}
    script.train(small(script, run_dir="plain", **options))
    agent = script.train(small(script, **options), agent_fn=Agent)
    assert weights("run") == weights("plain") and agent.optimizer.param_groups[-1]["lr"] == 0.03
    assert torch.nn.utils.get_total_norm([p.grad for p in agent.second.parameters()]) == approx(0.05)
    assert script.load("run", agent_fn=Agent).second[-1].bias == agent.second[-1].bias > 0.05


def test_the_parts_of_a_loss_may_be_numbers_and_may_come_and_go(script):
    class Agent(script.Agent):
        calls = 0

        def loss(self, batch):
            loss, parts = super().loss(batch)
            self.calls += 1
            return loss, parts | {"beta": 0.25, "count": 3} | ({"odd": 7.0} if self.calls % 2 else {})

    script.train(small(script, total_timesteps=32), count(script, 16), agent_fn=Agent)
    assert [metrics()[0][name] for name in ("beta", "count", "odd")] == [0.25, 3, 7]

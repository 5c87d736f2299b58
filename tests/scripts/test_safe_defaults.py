"""Inputs on which a default could give a wrong number."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import actions_for, count, make_agent, metrics, read_json, settings, small, without_package
from pytest import approx
from torch import nn
from toy_envs import Cue

import ppo_continuous
from benchmark import compare


class Corridor(gym.Env):
    """Sutton and Barto's example 13.1. All three states look alike, and the second swaps left and right."""

    observation_space, action_space = Discrete(1), Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = 0
        return 0, {}

    def step(self, action):
        self.at = max(0, self.at + (1 if action != (self.at == 1) else -1))
        return 0, -1.0, self.at == 3, False, {}


@pytest.mark.slow
def test_a_policy_whose_likeliest_action_is_stuck_is_also_scored_by_sampling(discrete, tables_only):
    discrete.train(small(discrete, max_episode_steps=200, eval_episodes=40, learning_rate=0), Corridor)
    summary = read_json("run/summary.json")
    assert summary["eval_return"] == -200 and summary["eval_return_sampled"] == approx(-12, abs=4)  # at even odds
    assert metrics()[-1]["eval/return_sampled"] == summary["eval_return_sampled"]
    for name in ("eval/return_sampled", "eval_return_sampled"):
        assert compare.main(["run", "--out", "out", "--metric", name]) == 0
        assert pd.read_csv("out/results.csv")["mean"].item() == approx(summary["eval_return_sampled"])


class Freak(Cue):
    """One observation or reward, long after the task is solved, is far beyond the rest."""

    def __init__(self, clock, actions, obs=None, reward=None):
        super().__init__(Box(-np.inf, np.inf, (1,)), np.float32([[-1], [1]]), actions, [0, 1])
        self.clock, self.obs, self.reward = clock, obs, reward

    def reset(self, **options):
        obs, info = super().reset(**options)
        self.is_now = next(self.clock) == 3000
        return np.float32([self.obs]) if self.is_now and self.obs else obs, info

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, self.reward if self.is_now and self.reward else reward, *rest


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "freak"),
    [
        ("ppo_discrete", {"obs": 1e5}),
        ("ppo_continuous", {"obs": 1e20}),
        ("pg_reinforce", {"obs": 1e20}),
        ("pg_a2c", {"reward": -1e7}),
    ],
    indirect=["script"],
)
def test_a_solved_task_stays_solved_after_one_freak_value(script, freak):
    args = small(script, total_timesteps=4480, num_envs=32, num_steps=2, learning_rate=0.01, eval_episodes=20)
    script.train(args, partial(Freak, iter(range(10**6)), actions_for(script), **freak))
    summary = read_json("run/summary.json")
    assert summary["eval_return"] > -0.15 and summary["eval_return_sampled"] > -0.25  # chance is -0.5


def with_an_encoder(script):
    def model_fn(*given):
        model = script.ActorCritic(*given)
        model.trunk = nn.Sequential(nn.BatchNorm1d(model.num_features), nn.Dropout(0.5)).eval().requires_grad_(False)
        return model

    return model_fn


@pytest.mark.slow
def test_a_frozen_encoder_is_left_in_eval_mode_and_does_not_drift(script):
    agent = script.train(small(script, eval_every=1), model_fn=with_an_encoder(script))
    norm = agent.model.trunk[0]
    assert not norm.training and norm.num_batches_tracked == 0 and not norm.running_mean.any() and agent.model.training


def test_predict_is_repeatable_and_moves_nothing_with_dropout_and_batch_statistics(script):
    def model_fn(*given):
        model = script.ActorCritic(*given)
        model.actor.insert(1, nn.Sequential(nn.BatchNorm1d(16), nn.Dropout(0.9)))
        return model

    script.train(small(script), count(script), model_fn)
    agent = script.load("run", model_fn)
    before = copy.deepcopy(agent.model.state_dict())
    assert len({agent.predict([2]).item() for _ in range(30)}) == 1
    agent.predict_batch(np.float32([[0], [50]]))
    torch.testing.assert_close(agent.model.state_dict(), before, atol=0, rtol=0)


@pytest.mark.slow
def test_evaluate_refuses_an_env_with_other_action_bounds():
    agent = ppo_continuous.train(
        small(ppo_continuous), lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1)
    )
    with pytest.raises(ppo_continuous.UserError, match="bounds"):
        ppo_continuous.evaluate(agent, gym.make("Pendulum-v1"), 1, 0)


@pytest.mark.parametrize("alone", [False, True])
def test_a_run_on_the_cpu_touches_no_gpu(script, alone, monkeypatch):
    options, script = settings(script), without_package(script) if alone else script
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    for name in ("get_rng_state", "set_rng_state", "manual_seed_all", "_lazy_init"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, **__: pytest.fail("it touched a GPU"))
    script.train(script.Args(**options))
    assert script.load("run").global_step > 0


@pytest.mark.parametrize("device", ["mps", "mps:0"])
def test_nothing_is_in_double_precision_on_apples_gpus(continuous, device):
    args = make_agent(continuous).args
    args.device = device
    model = continuous.ActorCritic(Box(-1, 1, (2,), np.float64), Box(-1, 1, (1,), np.float64), args)
    assert torch.float64 not in {x.dtype for x in model.buffers()}


def test_act_answers_in_kind(script):
    agent = make_agent(script)
    for obs, kind in (([[0.0]], np.ndarray), (np.zeros((1, 1)), np.ndarray), (torch.zeros(1, 1), torch.Tensor)):
        assert isinstance(agent.act(obs), kind)
        agent.observe([1], obs, [True], [False])
    assert all(isinstance(x, torch.Tensor) for step in agent.rollout for x in vars(step).values())

"""Observations, rewards and bounds of odd scales are learnt from."""

from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformReward
from helpers import actions_for, reading, scores, small
from pytest import approx
from toy_envs import Cue

import ppo_discrete


def table(cue):
    x = np.arange(210, dtype=np.float32).reshape(7, 10, 3) + 300
    x[3, 4, 1] += 100 * cue
    return x


def grid(cue):
    x = np.ones((9, 9, 3), np.uint8)
    x[2, 5, 0] += cue
    return x


CUES = {
    "tiny": (Box(-1, 1, (1,)), np.float32([[0], [1e-6]])),
    "far from zero": (Box(0, 2e9, (1,), np.float64), np.array([[1.7e9], [1.7e9 + 10]])),
    "far from zero, in a dict": (Dict(t=Box(0, 2e9, (), np.int64)), [{"t": 1_700_000_000 + x} for x in (0, 10)]),
    "table": (Box(-np.inf, np.inf, (7, 10, 3)), [table(0), table(1)]),
    "codes": (Box(0, 255, (9, 9, 3), np.uint8), [grid(0), grid(1)]),
}


def cue_args(script, **changes):
    return small(script, total_timesteps=2560, num_envs=32, num_steps=1, learning_rate=0.005, **changes)


@pytest.mark.slow
@pytest.mark.parametrize("kind", CUES)
def test_odd_observations_are_learnt_from(script, kind):
    script.train(cue_args(script), partial(Cue, *CUES[kind], actions_for(script), [0, 1]))
    assert [np.ravel(script.load("run").predict(x))[0] for x in CUES[kind][1]] == approx([0, 1], abs=0.3)


@pytest.mark.slow
def test_a_tiny_reward_is_learnt_from_and_printed(script, capsys):
    def env_fn():
        return TransformReward(Cue(Discrete(2), [0, 1], actions_for(script), [0, 1]), lambda x: (x + 1) * 1e-8)

    script.train(cue_args(script), env_fn)
    assert scores()[1] > 0.8e-8 and f"return {scores()[1]:.3g}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("bound", [1e6, 1e10])
def test_huge_action_bounds_stand_for_none(continuous, bound, capsys):
    continuous.train(cue_args(continuous), partial(Cue, Discrete(2), [0, 1], Box(-bound, bound, (1,)), [0, 1]))
    assert scores()[1] > -0.3 and "1 unbounded" in capsys.readouterr().out and "1 unbounded" in reading()


@pytest.mark.slow
def test_minigrid_is_learnt():
    pytest.importorskip("minigrid")
    env = ["--env-id", "minigrid:MiniGrid-Empty-Random-6x6-v0", "--env-wrappers", "minigrid.wrappers:ImgObsWrapper"]
    ppo_discrete.main([*env, "--total-timesteps", "3e4", "--run-dir", "run"])
    assert scores()[1] > 0.9


@pytest.mark.slow
def test_sensors_that_read_zero_in_training_may_read_rounding_in_evaluation(script):
    def env_fn(noise):
        cues = [np.float32([cue, *[noise, -noise] * 4]) for cue in (0, 1)]
        return Cue(Box(-1, 1, (9,)), cues, actions_for(script), [0, 1])

    agent = script.train(cue_args(script), partial(env_fn, 0))
    exact, noisy = (script.evaluate(agent, env_fn(noise), 10, 0) for noise in (0, 1e-9))
    assert noisy == approx(exact, abs=1e-5) and np.mean(exact) > -0.3

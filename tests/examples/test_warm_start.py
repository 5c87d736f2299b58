"""Starting from demonstrations."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import metrics, read_json
from pytest import approx
from toy_envs import Cue

from examples import ppo_warm_start

CUES = [np.float32([100]), np.float32([101])]
TASKS = {"box": (Box(10, 20, (1,)), [12, 17]), "discrete": (Discrete(3, start=-1), [1, -1])}


def warm(kind, **changes):
    space, answers = TASKS[kind]
    np.savez("cues.npz", observations=CUES * 8, actions=answers * 8, rewards=np.zeros(16))
    env_fn = partial(Cue, Box(0, 200, (1,)), CUES, space, answers)
    return train(ppo_warm_start, env_fn, demos="cues.npz", clone_steps=300, eval_every=1, **changes)


@pytest.mark.parametrize("kind", TASKS)
def test_at_a_rate_of_zero_the_return_is_the_clones_and_a_saved_agent_needs_no_file(kind):
    agent = warm(kind, learning_rate=0)
    assert (agent.model.obs_normaliser.mean.item(), agent.model.obs_normaliser.std.item()) == (100.5, 0.5)
    assert len({row["eval/return"] for row in metrics()}) == 1
    Path("cues.npz").unlink()
    loaded = ppo_warm_start.ppo.load("run", agent_fn=ppo_warm_start.Agent)
    assert np.ravel([loaded.predict(cue) for cue in CUES]) == approx(TASKS[kind][1], abs=0.05)


def test_the_critic_learns_alone_first():
    warm("box", warmup_updates=2, total_timesteps=128)
    assert [row["losses/approx_kl"] > 1e-9 for row in metrics()] == [False, False, True, True]
    assert metrics()[1]["losses/value_loss"] < metrics()[0]["losses/value_loss"]
    assert metrics()[1]["charts/policy_std"] == approx(np.exp(-0.7)) and read_json("run/summary.json")["warnings"] == []


@pytest.mark.slow
def test_with_the_usual_rate_the_return_does_not_dip():
    env, rng, observations = gym.make("CartPole-v1"), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(2000):  # an expert, pushed about so that it shows how to recover
        observations.append(obs)
        obs, _, fell, timed_out, _ = env.step(int(obs @ [0.1, 0.5, 10, 2] + rng.normal() > 0))
        obs = env.reset()[0] if fell or timed_out else obs
    np.savez("expert.npz", observations=observations, actions=np.array(observations) @ [0.1, 0.5, 10, 2] > 0)
    args = ppo_warm_start.Args(
        total_timesteps=16_384,
        env_id="CartPole-v1",
        demos="expert.npz",
        clone_steps=500,
        eval_every=1,
        eval_episodes=2,
        run_dir="run",
    )
    ppo_warm_start.ppo.train(args, agent_fn=ppo_warm_start.Agent)
    assert [row["eval/return"] for row in metrics()] == [500] * 8


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"obs": np.eye(4), "actions": [0] * 4}, r"no array `observations`, only \['obs', 'actions'\]"),
        ({"observations": np.eye(3), "actions": [0] * 3}, r"`observations` .* shape \(3, 3\), but needs \(3, 4\)"),
        ({"observations": np.eye(4), "actions": [0] * 3}, "`actions` .* shape"),
        ({"observations": np.eye(4) * np.nan, "actions": [0] * 4}, "`observations` .* NaN"),
        ({"observations": np.eye(4) / 10, "actions": [0, 1, 2, 0.5]}, r"`actions` .* Discrete\(2\)"),
        ({"observations": np.eye(4) * 1e3, "actions": [0] * 4}, "far outside"),
        (None, "not an .npz file"),
    ],
)
def test_a_bad_file_is_refused_by_name_before_anything_is_written(arrays, message):
    np.savez("bad.npz", **arrays) if arrays else Path("bad.npz").write_text("1,2")
    with pytest.raises(ppo_warm_start.ppo.UserError, match=message):
        train(ppo_warm_start, demos="bad.npz")
    assert not Path("run").exists()


def test_starting_from_a_warm_started_run_does_not_clone_again():
    first = warm("box", warmup_updates=0, learning_rate=0.03)
    then = warm("box", init_from="run", run_dir="then", learning_rate=0)
    assert [then.predict(cue) for cue in CUES] == [first.predict(cue) for cue in CUES]


def test_an_array_that_is_not_needed_may_be_of_any_kind():
    np.savez("more.npz", observations=np.eye(4) / 10, actions=[0, 1, 1, 0], infos=np.array([{}] * 4))
    assert train(ppo_warm_start, demos="more.npz").has_cloned

"""Evaluation and workers leave training alone."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    actions_for,
    count,
    episodes,
    make_agent,
    open_envs,
    read_json,
    settings,
    small,
    weights,
    without_package,
)
from toy_envs import Count, Noisy

from benchmark.logs.find import find_runs
from benchmark.report.groups import group_runs


@pytest.mark.slow
def test_evaluation_and_async_envs_leave_training_as_it_was(script):
    for name, changes in {"a": {"eval_episodes": 0}, "b": {"eval_every": 1}, "c": {"async_envs": True}}.items():
        script.train(small(script, run_dir=name, num_envs=4, num_workers=3, **changes))
    script.train(small(script, run_dir="d", num_envs=4, seed=2))
    assert weights("a") == weights("b") == weights("c") != weights("d")
    assert episodes("a") == episodes("b") == episodes("c")


def test_evaluation_leaves_the_global_generators_alone(script):
    def env_fn():
        return Noisy(gym.make(small(script).env_id))

    def sample(agent, row):
        script.evaluate(agent, env_fn(), episodes=1, seed=3, deterministic=False)

    script.train(small(script, run_dir="a"), env_fn)
    script.train(small(script, run_dir="b"), env_fn, on_iteration=sample)
    assert weights("a") == weights("b")


def test_evaluation_leaves_batch_statistics_alone(script):
    def model_fn(*given):
        model = script.ActorCritic(*given)
        model.actor.insert(1, torch.nn.BatchNorm1d(16))
        return model

    for name, every in (("a", 0), ("b", 1)):
        script.train(small(script, run_dir=name, eval_every=every), model_fn=model_fn)
    assert weights("a") == weights("b")


@pytest.mark.parametrize("async_envs", [False, True])
@pytest.mark.slow
def test_no_two_envs_share_a_stream(script, async_envs):
    class Global(Count):
        def observe(self):
            return np.random.random(1).astype(np.float32)

    starts = []
    for seed in (1, 2):
        for env_fn in (lambda: gym.make("CartPole-v1"), lambda: Global(1, actions_for(script))):
            with ExitStack() as cleanup:
                agent = make_agent(script, seed=seed, num_envs=4, async_envs=async_envs)
                starts += [obs.tobytes() for obs in open_envs(script, agent, env_fn, cleanup).obs]
    assert len(set(starts)) == 16


def test_every_row_of_a_vector_env_plays_equally_often(script):
    env_fns = [partial(Count, 1 + i // 10, actions_for(script), reward=1 if i < 10 else -0.5) for i in range(20)]
    script.train(small(script, total_timesteps=320, eval_episodes=10), partial(gym.vector.SyncVectorEnv, env_fns))
    assert read_json("run/summary.json")["eval_return"] == 0


class Deadline(gym.wrappers.TimeLimit):
    """Importing RL Zoo puts such a subclass in TimeLimit's place."""


@pytest.mark.parametrize("limit", [gym.wrappers.TimeLimit, Deadline])
@pytest.mark.parametrize("alone", [False, True])
def test_a_time_limit_above_the_cap_is_kept(script, alone, limit, monkeypatch):
    either = without_package(script) if alone else script
    monkeypatch.setattr(either.Envs, "step_cap", 10)
    either.train(either.Args(**settings(script)), lambda: limit(Count(99, actions_for(script)), 12))
    assert read_json("run/summary.json")["eval_return"] == 12


@pytest.mark.parametrize("argv", ['--env-kwargs {"n":1}', '--eval-envs {"a":{"n":1}}', "--env-id Acrobot-v1"])
def test_evaluate_refuses_what_an_env_fn_would_ignore(script, argv):
    script.train(small(script), count(script))
    with pytest.raises(SystemExit, match=f"env_fn ignores {argv.split()[0]}"):
        script.main(["--evaluate", "run", *argv.split()], env_fn=count(script))


def counting(args):
    return Count(action_space=gym.spaces.Discrete(2), **args.env_kwargs)


def test_evaluate_merges_env_kwargs_and_what_was_trained_on_is_part_of_the_setting(script):
    for seed, reward in enumerate([1, 3, 3]):
        script.train(small(script, env_kwargs={"n": 5, "reward": reward}, seed=seed, run_dir=str(seed)), counting)
        script.main(f'--evaluate {seed} --env-kwargs {{"reward":2}} --run-dir kept/{seed}'.split(), env_fn=counting)
    groups = group_runs(find_runs([Path("kept")], []), [])
    assert [group.scores.tolist() for group in groups] == [[10], [10, 10]]


def test_a_named_env_has_its_own_time_limit(script):
    named = {"long": {"max_episode_steps": 9}}
    script.train(small(script, env_id="MountainCar-v0", max_episode_steps=4, eval_envs=named))
    assert [read_json("run/summary.json")[key] for key in ("eval_return", "eval_long_return")] == [-4, -9]


@pytest.mark.slow
def test_an_env_that_draws_as_it_is_made_is_the_same_in_workers(script):
    def env_fn():
        return Count(3, actions_for(script), reward=np.random.random())

    for name in ("one", "many"):
        script.train(small(script, num_envs=4, async_envs=name == "many", num_workers=2, run_dir=name), env_fn)
    assert episodes("one") == episodes("many") and len({total for _, total, _ in episodes("one")}) == 4

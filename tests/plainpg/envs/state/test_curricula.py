"""Reaching the envs, keeping what they learn, and evaluating on others."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from helpers import episodes, flags, metrics, read_json, settings, small, stop_at, warnings, weights, without_package
from pytest import approx
from toy_envs import Count, Noisy

import ppo_continuous
from benchmark import compare


class Levelled(Count):
    """Pays its level, which rises every four episodes, and its bonus."""

    def __init__(self):
        super().__init__(3, Discrete(2))
        self.resets, self.bonus = 0, 0

    def reset(self, **options):
        self.resets += 1
        return super().reset(**options)

    def step(self, action):
        self.reward = float(self.resets // 4 + self.bonus)
        return super().step(action)

    def plus(self, x, times=1):
        return (self.bonus + x) * times


def wrapped():
    return gym.wrappers.TimeLimit(gym.wrappers.ClipReward(Levelled(), -99, 99), 9)


@pytest.mark.parametrize("kind", ["alone", "package", "workers", "sync", "async"])
@pytest.mark.slow
def test_call_get_attr_and_set_attr_reach_the_users_env(script, kind):
    def on_iteration(agent, row):
        envs = agent.envs
        envs.set_attr("bonus", 7)
        seen.append(tuple(envs.get_attr("bonus")))
        envs.set_attr("bonus", [10, 20])
        seen.append(tuple(envs.call("plus", 1, times=2)))

    seen, options = [], settings(script, total_timesteps=64) | ({"async_envs": True} if kind == "workers" else {})
    vector = {"sync": SyncVectorEnv, "async": AsyncVectorEnv}.get(kind)
    script = without_package(script) if kind == "alone" else script
    agent = script.train(
        script.Args(**options), partial(vector, [wrapped] * 2) if vector else wrapped, None, on_iteration
    )
    assert seen == [(7, 7), (22, 42)] * 2 and metrics(agent.run_dir)[-1]["charts/episodic_return"] > 20


class Shelf:
    def __init__(self):
        self.items = 0


class Hoarding(Levelled):
    """Its count is in an object of its own, which only `state_dict` tells of."""

    def __init__(self):
        self.shelf = Shelf()
        super().__init__()

    resets = property(lambda self: self.shelf.items, lambda self, x: setattr(self.shelf, "items", x))

    def state_dict(self):
        return {"items": self.shelf.items}

    def load_state_dict(self, state):
        self.shelf.items = state["items"]


def raise_the_bonus(agent, row):
    if agent.global_step == 32:
        agent.envs.set_attr("bonus", [10, 20])
    if agent.run_dir.name == "run":
        stop_at(64)(agent, row)


@pytest.mark.parametrize(("env_fn", "workers"), [(wrapped, False), (wrapped, True), (Hoarding, False)])
@pytest.mark.slow
def test_what_an_env_has_learnt_goes_on_after_a_resume(script, env_fn, workers):
    script.train(small(script, run_dir="unbroken"), env_fn, on_iteration=raise_the_bonus)
    with pytest.raises(SystemExit):
        script.train(small(script, async_envs=workers), env_fn, on_iteration=raise_the_bonus)
    script.train(script.Args(resume="run"), env_fn)
    assert episodes() == episodes("unbroken") and weights() == weights("unbroken")
    assert episodes()[-1][1] == 3 * (21 // 4 + 20) and not any("exact" in x for x in warnings())


@pytest.mark.parametrize("env_fn", [lambda: Noisy(Levelled()), partial(SyncVectorEnv, [Levelled] * 2)])
def test_it_goes_on_even_where_the_episode_in_progress_cannot(script, env_fn):
    with pytest.raises(SystemExit):
        script.train(small(script), env_fn, on_iteration=raise_the_bonus)
    before = episodes()
    script.train(script.Args(resume="run"), env_fn)
    assert min(x[1] for x in episodes()[len(before) :]) >= 3 * (10 + 2) and any("not exact" in x for x in warnings())


def test_an_env_fn_may_ask_what_its_env_is_for(script):
    script.train(small(script), lambda training: Count(3 if training else 5, Discrete(2)))
    assert read_json("run/summary.json")["eval_return"] == 5 and {x[1] for x in episodes()} == {3}


def test_a_dict_of_evaluation_envs_is_logged_by_name_and_leaves_training_alone(script):
    def paying(n):
        return lambda: Noisy(Count(n, Discrete(2)))

    script.train(small(script, run_dir="plain"), paying(3))
    script.train(small(script, eval_every=64), paying(3), eval_env_fn={"short": paying(1), "long": paying(8)})
    assert [[row[f"eval/{x}return"] for x in ("", "short/", "long/")] for row in metrics()] == [[3, 1, 8]] * 2
    assert weights() == weights("plain")


@pytest.mark.slow
def test_named_env_kwargs_and_kept_evaluations_agree_and_are_tabulated(tables_only):
    for seed in (1, 2):
        ppo_continuous.main(flags(ppo_continuous, seed=seed, run_dir=f"runs/{seed}", eval_envs='{"heavy": {"g": 15}}'))
        for g in (10, 15):
            kwargs = json.dumps({"g": g})
            ppo_continuous.main(
                ["--evaluate", f"runs/{seed}", "--env-kwargs", kwargs, "--run-dir", f"gravity/{g}/{seed}"]
            )
    usual, heavy = (
        np.mean([metrics(f"runs/{seed}")[-1][x] for seed in (1, 2)]) for x in ("eval/return", "eval/heavy/return")
    )
    assert compare.main(["runs", "--out", "out", "--metric", "eval/heavy/return"]) == 0
    assert pd.read_csv("out/results.csv")["mean"].item() == approx(heavy) != approx(usual)
    assert compare.main(["gravity", "--out", "out"]) == 0
    table = pd.read_csv("out/results.csv")
    assert table["mean"].tolist() == approx([usual, heavy]) and table["seeds"].tolist() == [2, 2]


def test_an_evaluation_env_that_cannot_be_made_is_refused_before_training():
    with pytest.raises(SystemExit, match="gravitas"):
        ppo_continuous.main(flags(ppo_continuous, eval_envs='{"heavy": {"gravitas": 15}}'))
    assert not Path("run").exists()

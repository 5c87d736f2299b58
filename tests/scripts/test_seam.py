"""A copy of a script works beside every later package."""

import re
import shutil
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import ROOT, edited, episodes, flags, import_copy, read_json, settings, stop_at, weights
from pytest import approx

import plainpg
import ppo_continuous
from plainpg import additions
from plainpg.runs.checkpoints import migration

FROZEN = ROOT / "tests/fixtures/script-0.2.0"
NAMES = "Flags UserError supervise envs encoder read_info compiled Extras evaluate migrate restore pack unpack".split()
NAMES += ["traced"]


@pytest.fixture
def frozen():
    return import_copy("frozen", (FROZEN / "ppo_continuous.txt").read_text())


def test_a_script_calls_nothing_but_the_frozen_names(script):
    text = Path(script.__file__).read_text()
    assert set(re.findall(r"additions\.(\w+)", text)) <= set(NAMES) <= set(additions.__all__)
    assert re.findall(r"from (plainpg\S*) import", text) == ["plainpg", "plainpg.additions"]


@pytest.mark.parametrize("changes", [{}, {"async_envs": True, "num_workers": 1}])
@pytest.mark.slow
def test_the_script_of_0_2_0_trains_resumes_and_evaluates(frozen, changes):
    frozen.train(frozen.Args(**settings(ppo_continuous, run_dir="unbroken", **changes)))
    with pytest.raises(SystemExit):
        frozen.train(frozen.Args(**settings(ppo_continuous, **changes)), on_iteration=stop_at(2))
    frozen.main(["--resume", "run"])
    assert weights() == weights("unbroken") and episodes() == episodes("unbroken")
    frozen.main(["--evaluate", "run", "--run-dir", "scored"])
    assert read_json("scored/summary.json")["eval_return"] == read_json("run/summary.json")["eval_return"]


def test_the_script_of_0_2_0_takes_a_vector_env_and_another_runs_weights(frozen):
    frozen.main(flags(ppo_continuous, run_dir="first", env_id="Pendulum-v1"))
    args = frozen.Args(**settings(ppo_continuous, init_from="first", learning_rate=0, max_episode_steps=None))
    frozen.train(args, lambda: gym.make_vec("Pendulum-v1", 2, max_episode_steps=5))
    assert weights()["actor.0.weight"] == weights("first")["actor.0.weight"] and episodes()


@pytest.mark.parametrize("name", ["with-package", "alone"])
def test_a_run_of_0_2_0_acts_as_it_did_and_resumes(name):
    shutil.copytree(ROOT / "tests/fixtures/format-4" / name, "run")
    expected, agent = read_json("run/expected.json"), ppo_continuous.load("run")
    assert agent.value(expected["obs"]) == approx(expected["value"], rel=1e-4)
    assert agent.predict(expected["obs"]) == approx(expected["action"], rel=1e-4)
    ppo_continuous.main(["--resume", "run"])
    assert read_json("run/summary.json")["global_step"] > agent.global_step


def test_each_script_may_open_the_lone_runs_that_hold_no_outputs(script):
    assert script.SCRIPT["script_hash"][:12] in migration.TODAYS, "put the new hash in place of the old"


def test_an_edit_does_not_open_a_lone_run_of_the_released_script():
    copy = import_copy("mine", edited(ppo_continuous, '"tanh": nn.Tanh', '"tanh": nn.Softsign'))
    copy.SCRIPT["script"] = "ppo_continuous.py"
    with pytest.raises(plainpg.UserError, match="Another script trained this run"):
        copy.load(ROOT / "tests/fixtures/format-4/alone")


@pytest.mark.parametrize("first_call", ["respell", "check_args", "read_and_migrate"])
def test_a_script_from_before_0_2_0_is_told_what_to_do(first_call):
    with pytest.raises(plainpg.UserError, match="Keep the package of that release.*git merge-file"):
        getattr(plainpg, first_call)

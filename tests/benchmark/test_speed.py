"""That benchmark.speed compares like with like. No test here depends on how long anything takes."""

import importlib.util
import math
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import parse, python

from benchmark.results import suite
from benchmark.speed import command as speed
from benchmark.speed import peers, runner, works


@pytest.mark.parametrize("name", ["ppo-cartpole", "ppo-cheetah", "wide-cheetah", "a2c-cartpole", "ppo-pixels"])
def test_both_sides_get_the_same_work(name):
    pytest.importorskip("stable_baselines3")
    work = speed.WORKS[name]
    script, settings = importlib.import_module(work.script), work.settings | {"seed": 1, "device": "cpu"}
    args = parse(script, works.command("ours", work.script, settings)[2:])
    env = script.make_env(args)
    ours, theirs = (
        script.Agent(env.observation_space, env.action_space, args),
        peers.make_sb3(settings | {"algorithm": work.script}),
    )
    assert (theirs.n_envs, theirs.n_steps, theirs.normalize_advantage) == (args.num_envs, args.num_steps, args.norm_adv)
    assert sorted(p.numel() for p in ours.model.parameters()) == sorted(p.numel() for p in theirs.policy.parameters())
    assert isinstance(theirs.policy.optimizer, torch.optim.Adam)
    assert (theirs.get_vec_normalize_env() is not None) == args.norm_obs == args.norm_reward
    assert isinstance(ours.optimizer, torch.optim.Adam) and runner.evaluation_seed(7) == script.derive_seed(
        7, "evaluation"
    )
    if work.script.startswith("ppo"):
        assert (theirs.batch_size * args.num_minibatches, theirs.n_epochs) == (args.batch_size, args.update_epochs)


@pytest.mark.slow
@pytest.mark.parametrize("side", ["ours", "sb3"])
def test_a_measurement_has_its_figures(side):
    if side == "sb3":
        pytest.importorskip("stable_baselines3")
    result = speed.measure(side, "pg_a2c", speed.WORKS["a2c-cartpole"].settings | {"total_timesteps": 80, "seed": 1})
    assert all(0 < result[key] < math.inf for key in ("steps/s", "peak MiB"))


@pytest.fixture
def stand_in(monkeypatch):
    """A side that holds so many MiB, and then sleeps so many seconds."""
    code = """import json, sys, time
held = b"x" * (int(sys.argv[1]) << 20)
time.sleep(int(sys.argv[2]))
open(sys.argv[3] + "/summary.json", "w").write(json.dumps({"global_step": 1, "train_seconds": 1}))"""
    monkeypatch.setattr(works, "command", lambda _, __, x: [sys.executable, "-c", code, *x["does"], x["run_dir"]])


def test_the_peak_memory_is_the_sides_own_and_not_the_benchmarks(stand_in):
    assert 50 < works.measure("ours", "", {"does": ["50", "0"]})["peak MiB"] < 100  # this process has torch in it


def test_a_side_that_runs_out_of_time_is_an_error(stand_in):
    with pytest.raises(ValueError, match="(?s)ours failed on Slow-v0.*timed out"):
        works.measure("ours", "", {"does": ["0", "60"], "env_id": "Slow-v0"}, 1)


def test_sb3_is_evaluated_on_observations_normalised_as_in_its_training(monkeypatch):
    sb3 = pytest.importorskip("stable_baselines3")
    seen, predict = [], sb3.A2C.predict
    monkeypatch.setattr(sb3.A2C, "predict", lambda self, obs, **kw: (seen.append(obs), predict(self, obs, **kw))[1])
    settings = {"env_id": "MountainCar-v0", "seed": 1, "norm_obs": True, "total_timesteps": 200}
    peers.stable_baselines(settings | {"algorithm": "pg_a2c", "run_dir": ".", "eval_episodes": 1})
    assert max(abs(obs[1]) for obs in seen) > 0.07  # the most that a raw velocity can be


@pytest.mark.slow
def test_a_failing_side_is_an_error_not_a_figure():
    with pytest.raises(ValueError, match="ours failed on Absent-v0"):
        speed.measure("ours", "pg_a2c", {"env_id": "Absent-v0"})


def test_ratios_are_taken_within_each_turn(monkeypatch, capsys):
    rates = iter([100, 300, 200, 400, 400, 1600])  # SB3 and ours, three times
    others = {"compile s": 0, "peak MiB": 2}
    monkeypatch.setattr(speed, "measure", lambda *_: {"steps/s": next(rates)} | others)
    monkeypatch.setattr(speed.importlib.util, "find_spec", lambda name: True)
    assert speed.main(["--parts", "a2c-cartpole"]) == 0
    assert "| ours | 400 (300 to 1,600) | 0 | 2 | 3.00 (2.00 to 4.00) |" in capsys.readouterr().out


def test_the_zoos_settings_reach_its_ppo():
    """The figures are those of Hopper-v4 in the Zoo's hyperparams/ppo.yml."""
    pytest.importorskip("stable_baselines3")
    ppo = peers.make_tuned({"env_id": "Hopper-v5", "seed": 1, "device": "cpu"})
    assert (ppo.n_envs, ppo.n_steps, ppo.batch_size, ppo.n_epochs, ppo.gae_lambda) == (1, 512, 32, 5, 0.99)
    assert ppo.gamma == ppo.get_vec_normalize_env().gamma == 0.999
    assert ppo.policy.log_std.tolist() == [-2] * 3 and ppo.policy.action_net.in_features == 256
    assert ppo.policy.activation_fn is torch.nn.ReLU


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("rl_zoo3"), reason="needs rl_zoo3")
def test_the_zoos_side_plays_the_episodes_of_the_zoos_own_trainer():
    """Three rollouts, so that two follow an update. Importing the Zoo here would patch Gymnasium for later tests."""
    theirs = "--algo ppo --env Hopper-v4 --seed 5 -n 1536 --eval-freq -1 --device cpu --log-folder zoo"
    python("-m", "rl_zoo3.train", *theirs.split())
    ours = "--zoo=true --env-id=Hopper-v4 --seed=5 --total-timesteps=1536 --eval-episodes=0 --device=cpu --run-dir=ours"
    python(peers.__file__, *ours.split())
    (monitor,) = Path("zoo").glob("ppo/*/0.monitor.csv")
    expected = pd.read_csv(monitor, skiprows=1)
    found = pd.read_csv("ours/episodes.csv")
    assert found["global_step"].max() > 1024
    assert found["return"].tolist() == pytest.approx(expected["r"].tolist(), abs=1e-5)


def test_the_suite_knows_where_the_zoo_has_tuned_nothing_and_where_for_our_budget():
    pytest.importorskip("stable_baselines3")
    from benchmark.speed.zoo import tuned

    found = {env_id: tuned(env_id) for env_id in suite.LONG + suite.CONTINUOUS + suite.DISCRETE}
    assert [env_id for env_id, zoo in found.items() if not zoo.options and zoo.num_envs == 1] == suite.UNTUNED
    same_budget = [env_id for env_id, zoo in found.items() if zoo.options and zoo.budget == suite.budget(env_id)]
    assert same_budget == suite.SAME_BUDGET

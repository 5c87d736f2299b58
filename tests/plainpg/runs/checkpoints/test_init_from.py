"""Starting a new run from the weights of another."""

from functools import partial
from pathlib import Path

import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.wrappers import TransformReward
from helpers import (
    RAW,
    checkpoint,
    count,
    episodes,
    flags,
    model_state,
    read_json,
    settings,
    small,
    with_reinforce,
)
from pytest import approx
from toy_envs import Count, Cue

import pg_a2c
import ppo_continuous
from benchmark.logs import find
from benchmark.report.groups import group_runs
from examples import ppo_lagrangian, ppo_recurrent


@pytest.mark.slow
@with_reinforce
def test_init_from_without_reward_scaling_gives_values_in_the_envs_units(script):
    options = settings(script, total_timesteps=1500, num_envs=8, num_steps=2, learning_rate=0.02)
    script.train(script.Args(**options), count(script, 1, reward=10))
    args = script.Args(**options | RAW | {"norm_obs": True, "init_from": "run", "run_dir": "new"})
    assert script.train(args, count(script, 1, reward=10)).value([0]) == approx(10, rel=0.03)


def test_init_from_refuses_other_action_bounds(continuous):
    continuous.train(small(continuous), partial(Count, 3, Box(-1, 1, (1,))))
    with pytest.raises(ValueError, match="bounds"):
        continuous.train(small(continuous, init_from="run", run_dir="new"), partial(Count, 3, Box(-2, 2, (1,))))
    assert not Path("new").exists()


def test_init_from_says_what_differs_and_its_seeds_are_one_setting(script, capsys):
    for seed in (1, 2):
        script.main(flags(script, gamma=0.5, activation="relu", seed=seed, run_dir=f"first/{seed}"))
        script.main(flags(script, init_from=f"first/{seed}", seed=seed, run_dir=f"then/{seed}"))
    assert capsys.readouterr().out.count(f"--gamma {script.Args.gamma} (was 0.5)") == 2
    assert read_json("then/1/config.json")["activation"] == "relu"
    groups = group_runs(find.find_runs([Path()], []), [])
    assert [len(group.runs) for group in groups] == [2, 2]


def test_init_from_starts_a_new_run_with_the_old_weights(script):
    script.main(flags(script))
    script.main(flags(script, init_from="run", run_dir="new", learning_rate=0, seed=2))
    old, new = checkpoint("run"), checkpoint("new")
    assert torch.equal(model_state("run")["actor.0.weight"], model_state("new")["actor.0.weight"])
    assert model_state("new")["obs_normaliser.count"] == old["global_step"] + new["global_step"]
    assert new["global_step"] == 128 and 0 < episodes("new")[0][0] < 128  # it counts from zero


@pytest.mark.slow
def test_a_policy_trained_on_large_rewards_relearns_a_task_that_pays_little():
    def env_fn(pay, answers):
        return lambda: TransformReward(Cue(Discrete(2), [0, 1], Discrete(2), answers), lambda x: pay * (x + 1))

    args = partial(pg_a2c.Args, total_timesteps=12_000, num_envs=16, num_steps=4)
    pg_a2c.train(args(run_dir="run", total_timesteps=1000), env_fn(1000, [0, 1]))
    agent = pg_a2c.train(args(run_dir="new", init_from="run"), env_fn(1, [1, 0]))
    assert read_json("new/summary.json")["eval_return"] == 1 and agent.model.return_normaliser.rms() <= 1


def test_added_networks_and_their_arguments_carry_over_and_the_rest_is_named(capsys):
    first = train(ppo_lagrangian)
    then = train(ppo_lagrangian, init_from="run", run_dir="then", learning_rate=0)
    torch.testing.assert_close(then.cost_critic.state_dict(), first.cost_critic.state_dict())
    assert "multiplier" in capsys.readouterr().out.partition("and so not")[2].splitlines()[0]
    train(ppo_recurrent, memory_size=5, run_dir="small")
    assert train(ppo_recurrent, init_from="small", run_dir="next").args.memory_size == 5


def test_a_first_std_that_is_given_replaces_the_saved_one():
    ppo_continuous.train(small(ppo_continuous))
    ppo_continuous.main(flags(ppo_continuous, init_from="run", run_dir="new", init_log_std=0, learning_rate=0))
    assert model_state("new")["head.log_std"].tolist() == [0]


def test_an_env_whose_keys_come_in_another_order_is_refused(script):
    def env_fn(keys):
        space = Dict([(key, Box(0, 1, (1,))) for key in keys])
        return partial(Cue, space, [space.sample()] * 2, Discrete(2), [0, 1])

    script.train(small(script), env_fn("ab"))
    with pytest.raises(ValueError, match="spaces"):
        script.train(small(script, init_from="run", run_dir="new"), env_fn("ba"))

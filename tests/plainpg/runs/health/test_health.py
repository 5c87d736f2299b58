"""Each warning, from a planted cause; and none from a run that is well."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import (
    checkpoint,
    count,
    edited,
    episodes,
    every_script,
    import_copy,
    settings,
    small,
    stop_at,
    warnings,
    weights,
)
from torch import nn
from toy_envs import Count

import ppo_continuous
import ppo_discrete
from benchmark import compare


def warned(text, run="run"):
    return sum(text in warning for warning in warnings(run)) == 1


def changing(script, change):
    class Agent(script.Agent):
        def __init__(self, *given):
            super().__init__(*given)
            change(self)

    return Agent


def replace_actor(agent):
    agent.model.actor = copy.deepcopy(agent.model.actor)


def add_an_idle_network(agent):
    agent.idle = agent.learn(nn.Linear(1, 1))


@every_script
@pytest.mark.parametrize(
    ("change", "name"),
    [
        (replace_actor, "agent.model.actor,"),
        (lambda agent: setattr(agent, "heads", [nn.Linear(1, 1)]), "agent.heads.0.,"),
    ],
)
def test_a_network_that_no_optimiser_holds_stops_the_run_and_is_named(script, change, name):
    with pytest.raises(script.UserError, match=f"No optimiser holds {name}"):
        script.train(small(script), agent_fn=changing(script, change))


@every_script
def test_a_network_that_the_loss_leaves_out_is_named_once(script, capsys):
    script.train(small(script), agent_fn=changing(script, add_an_idle_network))
    assert warned(text := "No gradient reaches agent.idle.") and capsys.readouterr().out.count(text) == 1


@every_script
def test_shapes_that_broadcast_in_the_loss_are_named(script):
    sick = import_copy("sick", edited(script, "* batch.advantage", "* batch.advantage[:, None]"))
    sick.train(sick.Args(**settings(script)))
    assert warned("broadcast")


def test_a_frozen_network_is_no_fault(script):
    frozen = changing(script, lambda agent: setattr(agent, "target", nn.Linear(1, 1).requires_grad_(False)))
    script.train(small(script), agent_fn=frozen)
    assert warnings() == []


@every_script
def test_acting_and_learning_that_differ(script):
    class Agent(script.Agent):
        def policy(self, step, training):
            policy = super().policy(step, training)
            (policy.mean if script is ppo_continuous else policy.logits)[..., 0] += 3
            return policy

    script.train(small(script, total_timesteps=32), agent_fn=Agent)
    assert warned("Acting and learning use different distributions")


class Runaway(Count):
    def observe(self):
        return np.float32([1.02**self.steps_taken])


class Blind(Count):
    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.np_random.normal(), *rest


DISCRETE = gym.spaces.Discrete(2)
SICK = {
    "entropy has collapsed": (ppo_discrete, None, {"ent_coef": -5, "learning_rate": 0.1}),
    "collapsed to a std": (ppo_continuous, None, {"init_log_std": -6}),
    "moved the policy by a KL": (ppo_discrete, None, {"learning_rate": 1.0, "update_epochs": 6}),
    "critic explains nothing": (ppo_discrete, partial(Blind, 1, DISCRETE), {}),
    "reward never varies": (ppo_discrete, partial(Count, 5, DISCRETE, reward=0), {}),
    "No episode has ended": (ppo_discrete, partial(Count, np.inf, DISCRETE), {"eval_episodes": 0}),
    "at the normaliser's clip": (
        ppo_discrete,
        partial(Runaway, 5, DISCRETE),
        {"num_steps": 256, "total_timesteps": 2048},
    ),
    "actions are at their bounds": (ppo_continuous, None, {"init_log_std": 4}),
}


@pytest.mark.parametrize("text", SICK)
def test_a_symptom_is_named_once_and_kept(text, capsys):
    script, env_fn, changes = SICK[text]
    script.train(small(script, **{"total_timesteps": 640} | changes), env_fn)
    assert warned(text) and capsys.readouterr().out.count(text) == 1


@pytest.mark.slow
def test_a_warning_is_not_repeated_on_resume_and_compare_shows_it(script, capsys, tables_only):
    agent_fn = changing(script, add_an_idle_network)
    with pytest.raises(SystemExit):
        script.train(small(script), agent_fn=agent_fn, on_iteration=stop_at(1))
    script.train(script.Args(resume="run"), agent_fn=agent_fn)
    assert warned("No gradient") and capsys.readouterr().out.count("No gradient") == 1
    assert compare.main(["run", "--out", "out"]) == 0 and "run warned: No gradient" in capsys.readouterr().out


@every_script
def test_the_checks_change_nothing(script, monkeypatch):
    def model_fn(*given):
        model = script.ActorCritic(*given)
        model.critic.insert(1, nn.Dropout(0.1))
        model.actor.insert(1, nn.BatchNorm1d(16))
        return model

    script.train(small(script, total_timesteps=320), model_fn=model_fn)
    for method in ("start", "record"):
        monkeypatch.setattr(f"plainpg.runs.health.Health.{method}", lambda *_: None)
    script.train(small(script, total_timesteps=320, run_dir="unchecked"), model_fn=model_fn)
    assert weights() == weights("unchecked") and episodes() == episodes("unchecked")


@pytest.mark.slow
@every_script
def test_a_run_that_learns_is_quiet_and_shows_its_vital_signs(script, capsys):
    quick = {"env_id": "InvertedPendulum-v5"} if script is ppo_continuous else {}
    script.train(script.Args(total_timesteps=21_000, run_dir="run", eval_episodes=0, **quick))
    returns, line = [total for _, total, _ in episodes()], capsys.readouterr().out.splitlines()[-1]
    assert warnings() == [] and np.mean(returns[-20:]) > 2 * np.mean(returns[:20])
    assert "entropy" in line and "explained variance" in line and ("KL" in line) == script.__name__.startswith("ppo")


@pytest.mark.parametrize("switching", [False, True])
def test_a_mean_that_has_run_off_is_stuck_and_one_that_switches_between_the_bounds_is_not(switching):
    def model_fn(*given):
        model = ppo_continuous.ActorCritic(*given)
        model.actor = nn.Linear(1, 1).requires_grad_(False)
        model.actor.weight[:], model.actor.bias[:] = (20, -10) if switching else (0, 10)
        return model

    args = small(ppo_continuous, total_timesteps=640, norm_obs=False)
    ppo_continuous.train(args, count(ppo_continuous, 2), model_fn)
    assert warned("at their bounds") != switching


def test_a_critic_that_explained_only_until_the_task_was_solved_is_well(script):
    class Agent(script.Agent):
        def update(self):
            return super().update() | {"losses/explained_variance": 0.5 if self.global_step in (64, 96) else -2}

    script.train(small(script, total_timesteps=3200, update_epochs=1), agent_fn=Agent)
    assert not warned("critic")


@pytest.mark.slow
@pytest.mark.parametrize(
    "env_id", ["Acrobot-v1", "LunarLander-v3", "Taxi-v4", "Hopper-v5", "Reacher-v5", "Pendulum-v1"]
)
def test_the_start_of_a_run_of_the_suite_raises_no_alarm(env_id):
    script = ppo_continuous if isinstance(gym.make(env_id).action_space, gym.spaces.Box) else ppo_discrete
    with pytest.raises(SystemExit):
        script.train(script.Args(env_id=env_id, seed=31, run_dir="run"), on_iteration=stop_at(9 * 2048))
    assert checkpoint()["progress"]["summary"]["warnings"] == []


def test_the_checks_never_call_the_loss_whose_calls_a_schedule_may_count():
    calls = []

    class Agent(ppo_discrete.Agent):
        def loss(self, batch):
            calls.append(len(batch.obs))
            return super().loss(batch)

    ppo_discrete.train(small(ppo_discrete, target_kl=None, min_adv_std=0), agent_fn=Agent)
    assert calls == [16] * (4 * 2 * 2)  # updates, epochs and minibatches

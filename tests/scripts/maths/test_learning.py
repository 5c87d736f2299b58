"""Learning from the right numbers."""

import math
from contextlib import ExitStack

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import (
    ONE_STATE,
    RAW,
    count,
    episodes,
    make_agent,
    metrics,
    open_envs,
    reaches,
    read_json,
    small,
    spy_on_batches,
    weights,
)
from pytest import approx
from toy_envs import Count, Patience

import pg_a2c
import pg_reinforce
import ppo_continuous


def play(script, agent, env_fn):
    with ExitStack() as cleanup:
        envs = open_envs(script, agent, env_fn, cleanup)
        script.collect(agent, envs)
        return envs.ended


def targets_by_time(batch):
    return dict(zip(batch.obs[:, 0].tolist(), batch.target.tolist(), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("norm_reward", [False, True])
def test_the_critic_sees_past_a_time_limit(bootstrapping, norm_reward):
    options = {"gamma": 0.9, "total_timesteps": 3000, "num_steps": 5, "learning_rate": 0.03}
    args = small(bootstrapping, **options, **ONE_STATE, norm_reward=norm_reward)
    agent = bootstrapping.train(args, count(bootstrapping, 5, ending="truncated", blind=True))
    assert agent.value([0]) == approx(10, abs=0.2)


@pytest.mark.slow
@pytest.mark.parametrize("reward", [1000, 0.01])
def test_values_are_in_the_envs_units(script, reward):
    args = small(script, total_timesteps=1500, num_envs=8, num_steps=2, learning_rate=0.02, **ONE_STATE)
    assert script.train(args, count(script, 1, reward=reward)).value([0]) == approx(reward, rel=0.03)


@pytest.mark.parametrize("reuse", [False, True])
@pytest.mark.parametrize(("n", "ending", "target"), [(3, "truncated", 12.7), (4, "terminated", 1), (4, "both", 1)])
def test_the_last_target_of_an_episode(bootstrapping, n, ending, target, reuse):
    agent = make_agent(bootstrapping, **RAW, gamma=0.9, num_steps=4, num_minibatches=1, critic_layers=(), gae_lambda=0)
    torch.nn.init.ones_(agent.model.critic[0].weight)
    torch.nn.init.constant_(agent.model.critic[0].bias, 10)
    batches = spy_on_batches(agent)
    play(bootstrapping, agent, count(bootstrapping, n, ending=ending, reuse=reuse))
    agent.update()
    assert targets_by_time(batches[0]) == approx({t: 1 + 0.9 * (11 + t) for t in range(n - 1)} | {n - 1: target})


@pytest.mark.parametrize("ending", ["truncated", "terminated"])
def test_no_target_reaches_into_the_next_episode(script, ending):
    agent = make_agent(script, **RAW, gamma=0.5, gae_lambda=1, num_steps=9, num_minibatches=1)
    torch.nn.init.zeros_(agent.model.critic[-1].weight)
    batches = spy_on_batches(agent)
    play(script, agent, count(script, 3, ending=ending))
    agent.update()
    assert batches[0].target.tolist() == [[1.75, 1.5, 1][int(t)] for t in batches[0].obs]


def test_only_real_transitions_are_stored(bootstrapping):
    agent = make_agent(bootstrapping, num_steps=12)
    ended = play(bootstrapping, agent, count(bootstrapping, 3))
    steps = bootstrapping.stack(agent.rollout)
    assert steps.reward.tolist() == [[1, 1]] * 12 and agent.global_step == 24
    assert steps.obs[:, 0, 0].tolist() == [0, 1, 2] * 4 and steps.next_obs[:, 0, 0].tolist() == [1, 2, 3] * 4
    assert [(x["step"], x["return"], x["length"]) for x in ended] == [
        (step, 3, 3) for step in (6, 6, 12, 12, 18, 18, 24, 24)
    ]


@pytest.mark.parametrize("length", [1, 2, 9])
def test_each_successor_gets_its_own_value(bootstrapping, length):
    """Whether or not it is the next observation, and whether or not an episode's end says so."""
    rng = np.random.default_rng(length)
    agent = make_agent(bootstrapping, gamma=0.5, gae_lambda=0, num_minibatches=1, **RAW)
    batches, expected, obs = spy_on_batches(agent), {}, rng.normal(size=(3, 1)).astype(np.float32)
    for _ in range(length):
        agent.act(obs)
        reward, successor, elsewhere = rng.normal(size=(3, 3, 1)).astype(np.float32)
        agent.observe(reward, successor, [False] * 3, rng.random(3) < 0.3)
        expected |= {x.item(): r.item() + 0.5 * agent.value(y) for x, r, y in zip(obs, reward, successor, strict=True)}
        obs = np.where(rng.random((3, 1)) < 0.6, successor, elsewhere)
    agent.update()
    assert targets_by_time(batches[0]) == approx(expected, abs=1e-5)


def test_a_caller_may_reuse_its_arrays(script):
    agent = make_agent(script, gamma=0, num_minibatches=1, **RAW)
    batches, obs, reward, ended = spy_on_batches(agent), np.zeros((1, 1), np.float32), np.zeros(1), np.ones(1, bool)
    for t in range(4):
        obs[:], reward[:] = t, 10 * t
        agent.act(obs)
        agent.observe(reward, obs, ended, ~ended)
    agent.update()
    assert targets_by_time(batches[0]) == approx({0: 0, 1: 10, 2: 20, 3: 30})


def test_an_env_may_reuse_its_array(script):
    for reuse in (False, True):
        script.train(small(script, run_dir=str(reuse)), count(script, 3, ending="truncated", reuse=reuse))
    assert weights("False") == weights("True")


def test_episodes_that_end_together_each_get_a_row_in_raw_units(script):
    script.train(small(script, num_envs=4, num_steps=3, total_timesteps=24), count(script, 3, reward=50))
    assert episodes() == [(12, 150, 3)] * 4 + [(24, 150, 3)] * 4
    assert read_json("run/summary.json")["train_return"] == read_json("run/summary.json")["eval_return"] == 150


def test_no_nan_is_logged_before_an_episode_ends(bootstrapping):
    bootstrapping.train(small(bootstrapping, log_every=1, max_episode_steps=None), count(bootstrapping, 500))
    assert all(math.isfinite(x) for row in metrics() for x in row.values()) and len(metrics()) == 4
    assert episodes() == [] and read_json("run/summary.json")["train_return"] is None


def test_the_running_return_restarts_with_each_episode(bootstrapping):
    agent = make_agent(bootstrapping, gamma=0.5, num_steps=3)
    with ExitStack() as cleanup:
        envs = open_envs(bootstrapping, agent, count(bootstrapping, 2, ending="truncated"), cleanup)
        for _ in range(2):  # the second episode spans the two rollouts
            bootstrapping.collect(agent, envs)
            agent.update()
    assert agent.model.return_normaliser.rms().item() == approx(math.sqrt((1 + 1.5**2) / 2))


def test_the_loss_sees_the_samples_and_the_env_sees_them_clipped(continuous):
    taken = []

    class Noting(Count):
        def step(self, action):
            taken.append(action[0])
            return super().step(action)

    space = spaces.Box(-1, 1, (1,))
    agent = make_agent(continuous, space, init_log_std=2, update_epochs=1, num_minibatches=1)
    batches = spy_on_batches(agent)
    play(continuous, agent, lambda: Noting(16, space))
    row, sampled = agent.update(), batches[0].action.flatten()
    assert (sampled.abs() > 1).float().mean() > 0.5 and sorted(sampled.clamp(-1, 1).tolist()) == approx(sorted(taken))
    assert row.get("losses/old_approx_kl", 0) == approx(0, abs=1e-6)


def test_the_update_sees_the_policy_that_acted(ppo):
    agent = make_agent(ppo, init_log_std=2, num_minibatches=1)
    torch.nn.init.normal_(agent.model.actor[-1].weight)
    batches = spy_on_batches(agent)
    play(ppo, agent, count(ppo, 50))
    obs = torch.tensor(np.concatenate([step.obs for step in agent.rollout]))
    action = torch.tensor(np.concatenate([step.action for step in agent.rollout]))
    assert ppo is not ppo_continuous or action.abs().max() > 1  # the raw sample, not the clipped one
    acted = agent.model.policy(obs).log_prob(action).tolist()
    agent.update()
    assert sorted(batches[0].old_log_prob.tolist()) == approx(sorted(acted), abs=1e-5)
    assert not any(x.requires_grad for x in vars(batches[0]).values())
    assert agent.model.obs_normaliser.mean.item() == approx(7.5)


def test_equal_advantages_give_finite_losses(script):
    script.train(small(script, norm_adv=True, log_every=1), count(script, 1))
    assert all(math.isfinite(x) for row in metrics() for x in row.values())
    assert "losses/policy_loss" in metrics()[-1]


def test_entropy_rises_at_a_rate_that_ignores_episode_length(script):
    gains, norms = [], []
    for n in (2, 16):
        agent = make_agent(script, **RAW, ent_coef=0.1, learning_rate=0.01)
        torch.nn.init.zeros_(agent.model.critic[-1].weight)
        agent.model.actor[-1].bias.data[0] = 2
        rows = []
        for _ in range(5):
            play(script, agent, count(script, n, reward=0, blind=True))
            rows.append(agent.update())
        gains.append(rows[-1]["losses/entropy"] - rows[0]["losses/entropy"])
        norms.append(rows[0]["losses/grad_norm"])
    assert gains[0] > 0.01 and gains[0] == approx(gains[1], rel=1e-3) and norms[0] == approx(norms[1], rel=1e-3)


@pytest.mark.parametrize("steps", [1, 3, 40])
def test_update_learns_from_exactly_what_was_observed(script, steps):
    agent = make_agent(script, **RAW, gamma=0, num_steps=16, num_minibatches=1, update_epochs=1)
    batches = spy_on_batches(agent)
    for offset, length in ((100, 16), (0, steps)):  # the first leaves stale data in the storage
        for t in range(length):
            agent.act([[t + offset]])
            agent.observe([t + offset], [[t + 1]], [t == length - 1], [False])
        assert all(map(math.isfinite, agent.update().values()))
    assert targets_by_time(batches[-1]) == approx({t: t for t in range(steps)}, abs=1e-5)
    assert agent.update() == {}


def test_the_agent_refuses_a_muddled_loop(script):
    agent = make_agent(script)
    with pytest.raises(ValueError, match="Call act"):
        agent.observe([1], [[0]], [False], [False])
    with pytest.raises(ValueError, match="batch of observations"):
        agent.act([[0.5, 0.5]])
    agent.act([[0], [0]])
    agent.observe([1, 1], [[0], [0]], [False, False], [False, False])
    agent.act([[0]])
    with pytest.raises(ValueError, match="one number of envs"):
        agent.observe([1], [[0]], [False], [False])


def test_advantages_are_standardised_across_the_batch(script):
    agent = make_agent(script, norm_adv=True, num_minibatches=1)
    batches = spy_on_batches(agent)
    play(script, agent, count(script, 5))
    agent.update()
    advantage = batches[0].advantage
    assert (advantage.mean().item(), advantage.std(correction=0).item()) == approx((0, 1), abs=1e-5)


def test_target_kl_stops_the_epochs(ppo):
    for target_kl, steps in ((None, 10), (1e-12, 2)):
        agent = make_agent(ppo, target_kl=target_kl, update_epochs=5, learning_rate=0.05)
        batches = spy_on_batches(agent)
        play(ppo, agent, count(ppo, 5))
        agent.update()
        assert len(batches) == steps


@pytest.mark.parametrize("recompute", [False, True])
def test_advantages_change_between_epochs_only_if_asked(ppo, recompute):
    agent = make_agent(ppo, recompute_advantages=recompute, target_kl=None, num_minibatches=1)
    batches = spy_on_batches(agent)
    play(ppo, agent, count(ppo, 5))
    agent.update()
    first, second = batches
    assert (sorted(first.advantage.tolist()) != sorted(second.advantage.tolist())) == recompute
    assert sorted(first.old_value.tolist()) == sorted(second.old_value.tolist())


@pytest.mark.parametrize(("anneal", "rates"), [(True, [0.4, 0.3, 0.2, 0.1]), (False, [0.4] * 4)])
def test_annealing(script, anneal, rates):
    script.train(small(script, anneal_lr=anneal, learning_rate=0.4, log_every=1), count(script, 16))
    assert [row["charts/learning_rate"] for row in metrics()] == approx(rates)


def test_reinforce_prefers_the_good_episode_when_normalising():
    agent = make_agent(pg_reinforce, norm_adv=True, baseline=False, gamma=1, norm_obs=False)
    batches = spy_on_batches(agent)
    for t in range(3):
        agent.act([[1], [-1]])
        agent.observe([10, 1], [[1], [-1]], [t == 2] * 2, [False] * 2)
    agent.update()
    (batch,) = batches
    good = batch.obs[:, 0] > 0
    assert batch.advantage[good].mean() > 0.5 > -0.5 > batch.advantage[~good].mean()
    with pytest.raises(ValueError, match="--baseline"):
        agent.value([0])


def test_reinforce_keeps_an_unfinished_episode_whole():
    agent = make_agent(pg_reinforce, **RAW, gamma=1)
    batches = spy_on_batches(agent)
    for t in range(5):  # env 0 ends at t = 1 and t = 4, env 1 at t = 3
        agent.act([[t], [10 + t]])
        agent.observe([1, 1], [[0], [0]], [t in (1, 4), t == 3], [False, False])
        assert bool(agent.update()) == (t in (1, 3, 4))
    expected = [{0: 2, 1: 1}, {10: 4, 11: 3, 12: 2, 13: 1}, {2: 3, 3: 2, 4: 1}]
    assert [targets_by_time(batch) for batch in batches] == expected


@pytest.mark.slow
@pytest.mark.parametrize("num_envs", [1, 4])
def test_reinforce_does_not_favour_short_episodes(num_envs):
    args = small(pg_reinforce, num_envs=num_envs, gamma=1, total_timesteps=3000, learning_rate=0.02, baseline=False)
    assert pg_reinforce.train(args, Patience).predict([0]) == 1


def test_reinforce_counts_every_simulator_step():
    envs = []

    def env_fn():
        envs.append(Count(2 + 3 * len(envs), spaces.Discrete(2)))
        return envs[-1]

    agent = pg_reinforce.train(small(pg_reinforce, num_envs=3, eval_episodes=0), env_fn)  # 2 + 5 + 8 steps a round
    assert agent.global_step == sum(env.steps_taken for env in envs) == sum(length for *_, length in episodes())
    assert np.unique([length for *_, length in episodes()], return_counts=True)[1].tolist() == [9, 9, 9]


@pytest.mark.slow
def test_the_defaults_climb_out_of_the_valley_where_standing_still_is_cheapest():
    """Only the goal pays, so a return above 0 has reached it."""
    options = {"env_id": "MountainCarContinuous-v0", "total_timesteps": 300_000, "eval_episodes": 0}
    assert reaches(ppo_continuous, ppo_continuous.Args(run_dir="run", **options), 80)
    assert min(ppo_continuous.evaluate(ppo_continuous.load("run"), gym.make(options["env_id"]), 2, 0)) > 80


@pytest.mark.slow
@pytest.mark.parametrize("seed", [10, 14])
def test_a2cs_defaults_find_a_goal_that_no_reward_points_to(seed):
    """Acrobot pays -1 until the goal, or for 500 steps. With ReLU in the critic, many seeds never reach it."""
    args = pg_a2c.Args(env_id="Acrobot-v1", total_timesteps=30_000, anneal_lr=False, seed=seed, run_dir="run")
    pg_a2c.train(args)
    assert read_json("run/summary.json")["train_return"] > -400

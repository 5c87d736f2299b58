"""Prioritized Level Replay."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from example_helpers import train
from gymnasium.spaces import Box, Discrete
from helpers import episodes, stop_at, warnings, weights
from pytest import approx

from examples import ppo_level_replay as plr


def new_agent(**changes):
    return plr.Agent(Box(0, 1, (1,)), Discrete(2), plr.Args(**changes))


def test_the_chances_by_hand():
    agent = new_agent(num_levels=4, temperature=1, staleness_coef=0.5)
    agent.scores, agent.last_played = np.array([0.1, 0.9, 0, 0.5]), np.array([1, 3, 0, 2])
    by_rank, by_staleness = np.array([1 / 3, 1, 0, 1 / 2]) / (11 / 6), np.array([3, 1, 0, 2]) / 6
    assert agent.chances() == approx(0.75 * (by_rank + by_staleness) / 2 + [0, 0, 0.25, 0])


def test_a_level_is_scored_by_its_whole_episode_though_that_spans_two_rollouts():
    agent = new_agent(num_levels=3, num_envs=1, prioritise=False, gamma=0, learning_rate=0, norm_reward=False)
    torch.nn.init.zeros_(agent.model.critic[-1].weight)
    for t, reward in enumerate([1, -2, 6, 9]):  # the fourth step begins another level
        agent.act([[0]])
        agent.observe([reward], [[0]], [t == 2], [False], infos=[{"level": 1 if t < 3 else 2}])
        if t % 2:
            agent.update()
    assert agent.scores == approx([0, 3, 0]) and agent.last_played.tolist() == [0, 1, 0]


def test_training_follows_the_chances_and_evaluation_plays_other_levels():
    training, held_out = (plr.Levels(gym.make("CartPole-v1"), 4, x) for x in (True, False))
    training.level_chances = held_out.level_chances = np.array([0, 0.5, 0, 0.5])
    levels = [{(env.reset(), env.level)[1] for _ in range(30)} for env in (training, held_out)]
    assert levels[0] == {1, 3} and min(levels[1]) >= 4 and len(levels[1]) == 30


@pytest.mark.slow
def test_it_is_the_same_run_with_workers_with_evaluations_and_across_a_resume():
    options = {"total_timesteps": 320, "max_episode_steps": 7}
    train(plr, run_dir="unbroken", **options)
    train(plr, run_dir="uniform", prioritise=False, **options)
    train(plr, run_dir="workers", async_envs=True, eval_every=1, **options)
    with pytest.raises(SystemExit):
        train(plr, on_iteration=stop_at(128), **options)
    plr.ppo.main(["--resume", "run"], plr.Args, env_fn=plr.env_fn, agent_fn=plr.Agent)
    assert weights() == weights("workers") == weights("unbroken") != weights("uniform")
    assert episodes() == episodes("unbroken") and not any("exact" in x for x in warnings())

"""The user's own env."""

from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import actions_for, make_agent, reaches, read_json, scores, small
from pytest import approx
from toy_envs import OBSERVATIONS, Count, Cue

import ppo_discrete


def learn(script, observation_space, cues, action_space, answers, steps=1600, rate=0.01, **changes):
    """Train on a cue, and give what the saved agent does for each."""
    args = small(script, total_timesteps=steps, num_envs=32, num_steps=1, learning_rate=rate, **changes)
    agent = script.train(args, lambda: Cue(observation_space, cues, action_space, answers))
    loaded = script.load("run")
    assert (loaded.observation_space, loaded.action_space) == (observation_space, action_space)
    assert all(action_space.contains(loaded.predict(cue, deterministic=False)) for cue in cues * 10)
    np.testing.assert_array_equal(*([x.predict(cue) for cue in cues] for x in (agent, loaded)))
    return np.array([loaded.predict(cue) for cue in cues])


@pytest.mark.slow
@pytest.mark.parametrize("kind", OBSERVATIONS)
def test_observations_are_learnt_from(script, kind):
    rate = 0.002 if "pixels" in kind else 0.01
    assert learn(script, *OBSERVATIONS[kind], actions_for(script), [0, 1], rate=rate).ravel() == approx([0, 1], abs=0.3)


@pytest.mark.parametrize("num_envs", [1, 5])
def test_a_batch_is_flattened_as_gymnasium_flattens_each_observation(script, num_envs):
    inner = Dict(z=Box(-9, 9, (2, 3), np.int32), a=Discrete(3, start=-1), scalar=Box(0, 1, ()))
    pair = spaces.Tuple([MultiBinary(2), Box(-1, 1, (2,), np.float64)])
    space = Dict([("second", inner), ("first", pair), ("counts", MultiDiscrete([2, 3]))], seed=1)
    batch = [space.sample() for _ in range(num_envs)]
    shuffled = [dict(reversed(obs.items())) for obs in batch]  # the space's order counts, not the observation's
    np.testing.assert_array_equal(script.flatten(space, shuffled), [spaces.flatten(space, obs) for obs in batch])


def test_discrete_actions_keep_their_offset(discrete):
    assert learn(discrete, Discrete(2), [0, 1], Discrete(3, start=-1), [-1, 1]).tolist() == [-1, 1]


@pytest.mark.parametrize(
    ("space", "centre"),
    [
        (Box(np.float32([0, 10]), np.float32([1, 20])), [0.5, 15]),
        (Box(2, 4, (2, 2)), [[3, 3], [3, 3]]),
        (Box(np.float32([-np.inf, 5, -np.inf]), np.float32([np.inf, np.inf, -5])), [0, 6, -6]),
        (Box(-3e38, 3e38, (1,)), [0]),
        (Box(0, 10, (1,), np.int64), [5]),
    ],
)
@pytest.mark.slow
def test_box_actions_are_valid_and_centred(continuous, space, centre):
    actions = learn(continuous, Discrete(2), [0, 1], space, [0, 0], steps=32, rate=0, init_log_std=1)
    assert actions[0] == approx(np.array(centre), abs=0.1)


@pytest.mark.slow
def test_box_actions_reach_across_their_bounds(continuous):
    space = Box(np.float32([10]), np.float32([20]))
    assert learn(continuous, Discrete(2), [0, 1], space, [12, 17], steps=4800, rate=0.003).ravel() == approx(
        [12, 17], abs=0.7
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("space", "answers"),
    [
        (MultiDiscrete([2, 4], start=[5, -1]), [[5, 2], [6, -1]]),
        (MultiDiscrete([[2, 3], [3, 2]]), [[[0, 2], [1, 1]], [[1, 0], [2, 0]]]),
        (MultiBinary(3), [[1, 0, 1], [0, 1, 1]]),
    ],
)
def test_multi_actions_go_to_ppo_discrete(script, space, answers):
    if script is ppo_discrete:
        assert learn(script, Discrete(2), [0, 1], space, answers).tolist() == answers
    else:
        with pytest.raises(ValueError, match=f"{type(space).__name__} actions. Use ppo_discrete.py"):
            make_agent(script, space)


@pytest.mark.parametrize("async_envs", [False, True])
@pytest.mark.slow
def test_no_masked_action_is_taken(async_envs):
    class Strict(gym.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    args = small(ppo_discrete, action_masks=True, async_envs=async_envs, max_episode_steps=7, log_every=1)
    args.update_epochs = args.num_minibatches = 1
    rows = []
    agent = ppo_discrete.train(args, lambda: Strict(gym.make("Taxi-v4")), on_iteration=lambda _, row: rows.append(row))
    assert max(ppo_discrete.evaluate(agent, Strict(gym.make("Taxi-v4")), 3, 0, deterministic=False)) <= -7
    assert rows[0]["losses/entropy"] < np.log(4) and rows[0]["losses/old_approx_kl"] == approx(0, abs=1e-6)


def test_bad_masks_are_refused():
    agent = make_agent(ppo_discrete)
    for mask, message in (([0, 0], "allows no action"), ([1, 1, 1], "2 entries")):
        with pytest.raises(ValueError, match=message):
            agent.predict([0], mask=mask)


@pytest.mark.slow
def test_frozen_lake_is_solved(discrete):
    changes = {"total_timesteps": 20_000, "num_envs": 8, "learning_rate": 0.01, "gamma": 0.9, "ent_coef": 0.02}
    discrete.train(small(discrete, env_id="FrozenLake-v1", env_kwargs={"is_slippery": False}, **changes))
    assert read_json("run/summary.json")["eval_return"] == 1


@pytest.mark.slow
def test_blackjack_basics_are_learnt(discrete):
    changes = {"total_timesteps": 12000, "num_envs": 64, "num_steps": 2, "learning_rate": 0.005, "ent_coef": 0.1}
    agent = discrete.train(small(discrete, env_id="Blackjack-v1", **changes))
    assert [agent.predict((total, 10, 0)) for total in (9, 10, 19, 20)] == [1, 1, 0, 0]  # hit low, stick high


@pytest.mark.slow
def test_taxi_is_learnt_with_masks():
    args = ppo_discrete.Args(env_id="Taxi-v4", action_masks=True, total_timesteps=80_000, run_dir="run")
    assert reaches(ppo_discrete, args, -40)  # a random policy gets about -190


@pytest.mark.parametrize("space", [spaces.Text(5), spaces.Sequence(Discrete(2)), spaces.Graph(Discrete(2), None)])
def test_spaces_of_no_fixed_size_are_refused_by_name(script, space):
    for observations, actions in ((Dict(inner=space), actions_for(script)), (Discrete(2), space)):
        with pytest.raises(ValueError, match=type(space).__name__):
            script.train(small(script), partial(Cue, observations, [0, 1], actions, [0, 1]))


@pytest.mark.parametrize("first, second", [(None, [[1, 0]]), ([[1, 0]], None)])
def test_masks_at_only_some_steps_are_refused_and_lose_nothing(first, second):
    agent = ppo_discrete.Agent(Box(0, 1, (1,)), Discrete(2), small(ppo_discrete))
    agent.act([[0.5]], first)
    agent.observe([1], [[0.5]], [False], [False])
    with pytest.raises(ValueError, match="at every step"):
        agent.act([[0.5]], second)
    assert "losses/policy_loss" in agent.update()


def test_masks_of_unequal_length_are_named():
    agent = ppo_discrete.Agent(Discrete(2), Discrete(2), small(ppo_discrete))
    with pytest.raises(ppo_discrete.UserError, match="2 entries"):
        agent.act([0, 1], [[1, 1], [1, 1, 1]])


@pytest.mark.slow
def test_an_agent_that_learnt_with_masks_does_not_predict_without_one(discrete):
    discrete.train(small(discrete, env_id="Taxi-v4", max_episode_steps=9))
    agent = discrete.load("run")
    assert agent.predict(0, mask=[0, 0, 0, 0, 1, 0]) == 4
    with pytest.raises(ValueError, match="`mask`"):
        agent.predict(0)


class Tempting(Count):
    """Pays 1 for the one legal move, and 5 for the other."""

    def __init__(self, mask=(1, 0)):
        super().__init__(4, Discrete(2))
        self.info = {"action_mask": np.array(mask)}

    def reset(self, **options):
        return super().reset(**options)[0], self.info

    def step(self, action):
        obs, _, *ends, _ = super().step(action)
        return obs, 1.0 + 4 * action, *ends, self.info


@pytest.mark.slow
def test_a_mask_is_used_unless_it_is_turned_off(discrete):
    discrete.train(small(discrete), Tempting)
    discrete.train(small(discrete, init_from="run", run_dir="then"), Tempting)
    discrete.train(small(discrete, action_masks=False, run_dir="off"), Tempting)
    assert scores() == scores("then") == ({(4, 4)}, 4) and max(scores("off")[0]) > (4, 4)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("mask", [(0, -np.inf), (1, -1)])
@pytest.mark.slow
def test_a_mask_of_other_numbers_is_refused(discrete, mask, vector):
    one = partial(Tempting, mask)
    with pytest.raises(ValueError, match="booleans, or 0 and 1"):
        discrete.train(small(discrete), partial(gym.vector.SyncVectorEnv, [one] * 2) if vector else one)
    assert not Path("run").exists()

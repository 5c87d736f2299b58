"""On envs from a seed: scores are plain sums, and a resumed env goes on as an unbroken one or the run says not."""

import enum
import random
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial, reduce

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import episodes, read_json, settings, small, stop_at, warnings, weights, without_package
from pytest import approx


class Paying(gym.Env):
    """Each step pays its number times `pay`."""

    observation_space, action_space = Box(0, 99, (1,)), Discrete(2)

    def __init__(self, length, pay):
        self.length, self.pay = length, pay

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        return np.float32([self.t]), self.t * self.pay, self.t == self.length, False, {}


class Quits(gym.Wrapper):
    def step(self, action):
        obs, reward, terminated, *rest = self.env.step(action)
        return obs, reward, terminated or obs[0] == 5, *rest


class Lives(gym.Wrapper):
    over = True

    def step(self, action):
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.over = terminated or truncated
        return self.obs, reward, terminated or self.obs[0] == 2, truncated, info

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=seed) if self.over or seed is not None else (self.obs, {})


def draw_stack(seed):
    """A function that makes the env, and the return and length of its episodes."""
    rng = random.Random(seed)
    length, pay, limit = rng.randint(3, 8), rng.uniform(-9, 9), rng.randint(3, 9)
    stack = rng.sample([gym.Wrapper, Quits, partial(wrappers.TimeLimit, max_episode_steps=limit)], rng.randint(0, 3))
    if rng.random() < 0.7:
        cut = rng.randint(0, len(stack))
        outer = rng.sample(
            [wrappers.NormalizeReward, partial(wrappers.TransformReward, func=np.sign)], rng.randint(0, 2)
        )
        stack = [*stack[:cut], wrappers.RecordEpisodeStatistics, *stack[cut:], *outer, *[Lives] * rng.randint(0, 1)]
    steps = min([length, *(5 if x is Quits else limit for x in stack if x is Quits or "TimeLimit" in repr(x))])

    def make():
        env = Paying(length, pay)
        for wrapper in stack:
            env = wrapper(env)
        return env

    return make, sum(t * pay for t in range(1, steps + 1)), steps


@pytest.mark.parametrize("way", ["alone", "package", *(mode.value for mode in AutoresetMode)])
@pytest.mark.slow
def test_scores_are_plain_sums(script, way):
    either = without_package(script) if way == "alone" else script
    for seed in range(12):
        one, total, length = draw_stack(seed)
        env_fn = one if way in ("alone", "package") else partial(SyncVectorEnv, [one] * 2, autoreset_mode=way)
        either.train(either.Args(**settings(script, total_timesteps=64, update_epochs=1, run_dir=str(seed))), env_fn)
        summary = read_json(f"{seed}/summary.json")
        assert [summary["train_return"], summary["eval_return"]] == approx([total] * 2, rel=1e-5), seed
        assert way == "alone" or {x[2] for x in episodes(str(seed))} == {length}
        assert way == "alone" or len(episodes(str(seed))) == 2 * (32 // length)


@pytest.mark.slow
def test_scores_are_plain_sums_in_workers(script):
    for seed in range(3):
        one, total, length = draw_stack(seed)
        script.train(small(script, async_envs=True, run_dir=str(seed)), one)
        assert [x[1:] for x in episodes(str(seed))] == [(approx(total), length)] * 2 * (64 // length)


def test_a_vector_normalize_reward_does_not_reach_the_scores(script):
    for mode in ("NextStep", "Disabled"):
        inner = partial(SyncVectorEnv, [partial(Paying, n, 1.0) for n in (3, 4)], autoreset_mode=mode)
        script.train(small(script, run_dir=mode), lambda inner=inner: wrappers.vector.NormalizeReward(inner()))
        assert {x[1:] for x in episodes(mode)} == {(6, 3), (10, 4)}


class Rescaled(wrappers.NormalizeReward):
    """A user's subclass, whose name does not say what it is."""


@pytest.mark.parametrize("way", ["alone", "package", "vector"])
def test_a_subclass_of_normalize_reward_does_not_reach_the_scores(script, way):
    either = without_package(script) if way == "alone" else script

    def one():
        return Rescaled(Paying(3, 1.0))

    either.train(either.Args(**settings(script)), partial(SyncVectorEnv, [one] * 2) if way == "vector" else one)
    assert [read_json("run/summary.json")[key] for key in ("train_return", "eval_return")] == [6, 6]


def in_another_process(*stack):
    """The first wrapper is the innermost."""
    return partial(AsyncVectorEnv, [lambda: reduce(lambda env, wrapper: wrapper(env), stack, Paying(3, 1.0))])


@pytest.mark.parametrize("outer", [gym.Wrapper, wrappers.RecordEpisodeStatistics])
@pytest.mark.parametrize("normaliser", [wrappers.NormalizeReward, Rescaled])
def test_another_process_may_not_hide_the_true_rewards(script, normaliser, outer):
    with pytest.raises(ValueError, match="hides the true scores"):
        script.train(small(script), in_another_process(normaliser, outer))


def test_another_process_may_normalise_rewards_that_it_has_recorded(script):
    script.train(small(script), in_another_process(wrappers.RecordEpisodeStatistics, wrappers.NormalizeReward))
    assert {x[1:] for x in episodes()} == {(6, 3)}


class Tier(enum.Enum):
    LOW, HIGH = 1, 100


@dataclass
class Stats:
    resets: int = 0
    tier: Tier = Tier.LOW


START = np.zeros(2)


def views(env, moment):
    if moment == "made":
        env.state = np.zeros(3)
        env.pos = env.state[:1]
    env.pos += moment == "step"
    return env.state[0]


def aliases(env, moment):
    if moment == "reset":
        env.units = [{"hp": 0}, {"hp": 5}]
        env.player = env.units[0]
    if moment == "step":
        env.player["hp"] += 1
        return env.units[0]["hp"]


def constant(env, moment):
    env.at = {"xy": START} if moment == "made" else env.at
    env.at["xy"] = START if moment != "step" else env.at["xy"] + 1
    return env.at["xy"].sum()


def nested(env, moment):
    env.stats = Stats() if moment == "made" else env.stats
    env.stats.resets += moment == "reset"
    env.stats.tier = Tier.HIGH if env.stats.resets > 7 else Tier.LOW
    return env.stats.tier.value


def tallies(env, moment):
    if moment == "made":
        env.seen, env.cycle = defaultdict(lambda: defaultdict(lambda: 0)), []
        env.cycle.append(env.cycle)
    env.seen[moment][len(env.seen)] += 1
    return sum(env.seen["step"].values())


def windows(env, moment):
    if moment == "made":
        env.window, env.level, env.rng = deque(maxlen=3), torch.zeros(2), np.random.default_rng(0)
    env.window.append(np.float32(env.rng.random()))
    env.level += moment == "reset"
    return sum(env.window) + env.level.sum().item()


def rebound_together(env, moment):
    """It is bound anew and shared, and outlives an episode, so nothing can bring it back."""
    env.count = 0 if moment == "made" else env.count + (moment == "reset")
    if moment == "made" or (moment == "reset" and env.count == 3):
        env.pool = np.zeros(2)
        env.half = env.pool[:1]
    env.half += moment == "step"
    return env.pool[0]


HABITS = [views, aliases, constant, nested, tallies, windows]


class Habitual(Paying):
    def __init__(self, length, habits):
        super().__init__(length, 0)
        self.habits = habits
        self.earn("made")

    def earn(self, moment):
        return float(sum(habit(self, moment) or 0 for habit in self.habits))

    def reset(self, **options):
        self.earn("reset")
        return super().reset()

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.earn("step"), *rest


def resume(script, env_fn, name, at, on_iteration=lambda *_: None, **changes):
    script.train(small(script, run_dir=f"{name}/unbroken", **changes), env_fn, on_iteration=on_iteration)
    with pytest.raises(SystemExit):
        args = small(script, run_dir=f"{name}/run", **changes)
        script.train(args, env_fn, on_iteration=lambda *given: (on_iteration(*given), stop_at(at)(*given)))
    script.train(script.Args(resume=f"{name}/run"), env_fn)
    return episodes(f"{name}/run"), episodes(f"{name}/unbroken"), any("exact" in x for x in warnings(f"{name}/run"))


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_a_resumed_env_goes_on_as_an_unbroken_one(script, seed):
    rng = random.Random(seed)
    habits = [HABITS[seed]] if seed < len(HABITS) else rng.sample(HABITS, 3)
    env_fn = partial(Habitual, rng.choice([3, 4, 5, 7]), habits)
    resumed, unbroken, is_inexact = resume(script, env_fn, "a", rng.choice([32, 64, 96]))
    assert resumed == unbroken and weights("a/run") == weights("a/unbroken") and not is_inexact and not START.any()


def test_what_cannot_come_back_is_said_and_is_left_whole(script):
    resumed, _, is_inexact = resume(script, partial(Habitual, 3, [rebound_together]), "a", 64)
    assert is_inexact and resumed[-1][1] > resumed[-5][1] > 0  # its two arrays have not come apart


class Tuned(Paying):
    def __init__(self):
        super().__init__(3, 0)
        self.tier, self.stats, self.hidden = Tier.LOW, Stats(), bytearray(1)

    gain = property(lambda self: self.hidden[0], lambda self, x: self.hidden.__setitem__(0, x))

    def step(self, action):
        self.pay = self.tier.value + self.stats.resets + self.gain + getattr(self, "new", 0)
        return super().step(action)


@pytest.mark.parametrize("vector", [False, True])
def test_whatever_set_attr_gave_comes_back_or_is_refused(script, vector):
    def promote(agent, row):
        for name, x in (
            {"tier": Tier.HIGH, "stats": Stats(20), "gain": 3, "new": 4000}.items() if agent.global_step == 32 else ()
        ):
            agent.envs.set_attr(name, x)
        with pytest.raises(script.UserError, match="set_attr cannot save"):
            agent.envs.set_attr("tier", lambda: 0)

    def one():
        return gym.Wrapper(Tuned())

    resumed, unbroken, _ = resume(script, partial(SyncVectorEnv, [one] * 2) if vector else one, "a", 64, promote)
    assert resumed[-1][1] == unbroken[-1][1] == 6 * 4123


def test_a_state_dict_is_asked_for_only_at_checkpoints(script):
    calls = []

    class Hoarding(Paying):
        def state_dict(self):
            calls.append(1)
            return {}

        def load_state_dict(self, state):
            pass

    for steps in (64, 640):
        script.train(small(script, total_timesteps=steps, run_dir=str(steps)), partial(Hoarding, 2, 1))
        calls.append(0)
    assert calls.index(0) == len(calls) // 2 - 1

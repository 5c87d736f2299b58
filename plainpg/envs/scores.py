"""Keeps the true score of one env's episode, beneath the wrappers that would change it."""

from typing import SupportsFloat

import gymnasium as gym
import numpy as np

from .wrappers import find_layer, layers

KEEP_ABOVE = ("RecordEpisodeStatistics", "Monitor", "NormalizeReward")  # what lies beneath these is the true env


class Score:
    def __init__(self) -> None:
        self.total: float | np.ndarray = 0.0
        self.reported: dict = {}  # the env's own info["episode"], at the last end
        self.has_reported = self.is_a_life = False
        self.may_restart = self.has_restarted = True


class Tally(gym.Wrapper):
    """Sums the rewards, and notes whether a reset comes this far: after a lost life, it does not.

    An env's own info["episode"] outranks the sum. One that gives it also knows best where its episodes end.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._score = Score()

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        score = self._score
        if score.may_restart and (seed is not None or not score.is_a_life):
            score.total, score.reported, score.has_restarted = 0.0, {}, True
        return self.env.reset(seed=seed, options=options)

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict]:
        outcome = self.env.step(action)
        score = self._score
        score.total = score.total + (outcome[1] if isinstance(outcome[1], float) else np.asarray(outcome[1], float))
        if len(outcome) == 5 and (outcome[2] or outcome[3]):
            own = outcome[4].get("episode")
            score.reported = own if isinstance(own, dict) and np.size(own.get("r", ())) == 1 else {}
            score.is_a_life = score.has_reported and not (score.reported or outcome[3])
            score.has_reported |= bool(score.reported)
        return outcome


def with_tally(env: gym.Env) -> gym.Env:
    """The env, with a Tally beneath the innermost of KEEP_ABOVE, or else outermost."""
    if find_layer(env, Tally):
        return env
    above = [x for x in layers(env) if isinstance(x, gym.Wrapper) and type(x).__name__ in KEEP_ABOVE]
    if not above:
        return Tally(env)
    above[-1].env = Tally(above[-1].env)
    return env

"""Envs small enough that the right answer is known."""

import os
import signal

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Count(gym.Env):
    """Observes [t], pays `reward` a step, and ends after n steps."""

    def __init__(self, n, action_space, ending="terminated", reward=1.0, reuse=False, blind=False):
        self.observation_space, self.action_space = spaces.Box(-np.inf, np.inf, (1,)), action_space
        self.n, self.ending, self.reward, self.reuse, self.blind = n, ending, reward, reuse, blind
        self.array, self.steps_taken = np.zeros(1, np.float32), 0

    def observe(self):
        self.array[0] = 0 if self.blind else self.t
        return self.array if self.reuse else self.array.copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.t += 1
        self.steps_taken += 1
        over = self.t >= self.n
        return (
            self.observe(),
            self.reward,
            over and self.ending != "truncated",
            over and self.ending != "terminated",
            {},
        )


class Cue(gym.Env):
    """One step: shows one of two cues, and pays for being near that cue's answer. The best return is 0."""

    def __init__(self, observation_space, cues, action_space, answers):
        self.observation_space, self.action_space = observation_space, action_space
        self.cues, self.answers = cues, answers

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.which = self.np_random.integers(2)
        return self.cues[self.which], {}

    def step(self, action):
        assert self.action_space.contains(action), action
        miss = np.asarray(action, float) - self.answers[self.which]
        cost = np.abs(miss) if isinstance(self.action_space, spaces.Box) else miss != 0
        return self.cues[self.which], -float(cost.sum()), True, False, {}


class Patience(gym.Env):
    """The first action decides: 0 ends the episode for 1, and 1 pays 2 after nine more steps."""

    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        reward = 1.0 if self.t == 1 and action == 0 else 2.0 if self.t == 10 else 0.0
        return np.ones(1, np.float32), reward, reward > 0, False, {}


class Noisy(gym.ObservationWrapper):
    """Draws on NumPy's global generator, as many hand-written envs do, so replay cannot restore it."""

    def observation(self, obs):
        return (obs * np.random.uniform(0.9, 1)).astype(obs.dtype)


class Doomed(gym.Wrapper):
    """With DOOM="40 SIGTERM", signals its process group at its 40th step, as a terminal or a scheduler would."""

    calls = 0

    def step(self, action):
        self.calls += 1
        at, *names = os.environ.get("DOOM", "0").split()
        first = True
        if self.calls == int(at) and "DOOM_ONCE" in os.environ:  # of several workers, only one may send it
            try:
                os.mkdir(os.environ["DOOM_ONCE"])
            except FileExistsError:
                first = False
        for name in names if self.calls == int(at) and first else []:
            os.killpg(0, getattr(signal, name))
        return self.env.step(action)


gym.register("Doomed-v0", lambda inner: Doomed(gym.make(inner)))
gym.register("toys/Patience-v0", Patience)

"""Envs small enough that the right answer is known."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple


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


class Gated(gym.Wrapper):
    """From its 500th step it crawls, so that a test has time to act, until there is a file named `open`."""

    calls = 0

    def step(self, action):
        self.calls += 1
        if self.calls >= 500 and not os.path.exists("open"):
            time.sleep(0.01)
            open("reached", "w").close()
        return self.env.step(action)


class Torchy(gym.vector.VectorEnv):
    """`Count(3)` in many copies, as a GPU simulator gives it: reused tensors in a dict, and reset on the same step."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, num_envs, action_space, final="final_observation", device="cpu"):
        self.num_envs, self.final, self.device = num_envs, final, device
        self.single_observation_space, self.single_action_space = Dict(policy=Box(0, 3, (1,))), action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed=None, options=None):
        self.t = torch.zeros(self.num_envs, 1, device=self.device)
        return {"policy": self.t}, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor) and actions.device == self.t.device and len(actions) == self.num_envs
        self.t += 1
        over = self.t[:, 0] >= 3
        infos = {self.final: {"policy": self.t.clone()}} if self.final else {}
        self.t *= ~over[:, None]
        return {"policy": self.t}, torch.ones_like(self.t[:, 0]), torch.zeros_like(over), over, infos


class Priced(gym.Env):
    """Ten steps. Each action pays as much as it costs, so the best return within a limit of cost is that limit."""

    observation_space, action_space = Box(0, 10, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.t += 1
        price = float(action[0] + 1) / 2
        return np.full(1, self.t, np.float32), price, self.t == 10, False, {"cost": price}


class Recall(gym.Env):
    """Shows a cue, hides it for two steps, then pays for naming it. Without memory the mean return is 0 or less."""

    observation_space = Box(-1, 1, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.choice([-1, 1])
        return np.float32([self.cue]), {}

    def step(self, action):
        self.t += 1
        reward = float(np.sign(np.sum(action)) * self.cue) if self.t == 3 else 0.0
        return np.zeros(1, np.float32), reward, self.t == 3, False, {}


class Remote(gym.Wrapper):
    """Holds on to a token, as the client of a server would."""

    def __init__(self, inner, server):
        super().__init__(gym.make(inner))
        assert server["api_token"] != "<secret>"
        self.server = server

    def reset(self, **options):
        self.session = {"token": self.server["api_token"], "calls": 1}
        return self.env.reset(**options)


def images(shape, dtype=np.uint8, high=255):
    left = np.zeros(shape, dtype)
    left.flat[: left.size // 2] = high
    return Box(0, high, shape, dtype), [left, np.flip(left).copy()]


def nested(side):
    return {"z": (side, np.zeros(2, np.float32)), "a": {"bits": np.ones(2, np.int8), "dice": np.array([1, 2])}}


NESTED = Dict(
    [("z", Tuple([Discrete(2), Box(-1, 1, (2,))])), ("a", Dict(bits=MultiBinary(2), dice=MultiDiscrete([2, 3])))]
)
OBSERVATIONS = {
    "discrete": (Discrete(3, start=2), [2, 4]),
    "tuple": (Tuple([Discrete(2), Discrete(3)]), [(0, 1), (0, 2)]),
    "dict": (NESTED, [nested(0), nested(1)]),
    "2-D": (Box(-1, 1, (2, 2)), [np.eye(2, dtype=np.float32), -np.eye(2, dtype=np.float32)]),
    "integer": (Box(0, 900, (1,), np.int64), [np.array([800]), np.array([900])]),
    "float64": (Box(-9, 9, (1,), np.float64), [np.array([0.01]), np.array([0.02])]),
    "scalar": (Box(0, 1, ()), [np.array(0, np.float32), np.array(1, np.float32)]),
    "pixels": images((10, 10, 3)),
    "pixels in a dict": (
        Dict(camera=images((10, 10, 3))[0], speed=Box(-1, 1, (2,))),
        [{"camera": image, "speed": np.ones(2, np.float32)} for image in images((10, 10, 3))[1]],
    ),
}


gym.register("Priced-v0", Priced)
gym.register("Doomed-v0", lambda inner: Doomed(gym.make(inner)))
gym.register("Gated-v0", lambda: Gated(gym.make("CartPole-v1")))
gym.register("Remote-v0", lambda inner, server: Remote(inner, server))
gym.register("toys/Patience-v0", Patience)

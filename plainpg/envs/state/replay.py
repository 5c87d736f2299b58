"""The wrapper that goes around each env of a script's `Envs`. It checks it, and can bring it back."""

import hashlib
import math
from contextlib import suppress
from typing import NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ...errors import RewardNotFinite, UserError, require
from ...observations.spaces import CHANGED_ACTIONS, as_lists, check_observation, from_lists, leaves
from ...protocols import Args
from ...secrets import values_in
from ..wrappers import layers, set_within, time_limit
from .attributes import Attributes, Glance, frozen_setting
from .plain_data import UNKEPT, NotRestorable, thaw

LONGEST_REPLAY = 10_000
SUMS = "episode_sums"  # in an episode's last info: the sum of each key of --log-info


class Setting(NamedTuple):
    """What `set_attr` gave in the course of an episode."""

    name: str
    frozen: object


def is_setting(event: object) -> bool:
    """In a saved history, where the other events are actions."""
    return isinstance(event, dict) and "<set>" in event


class Recorder(gym.Wrapper):
    """Pickling loses a simulator's state, so a checkpoint holds how each episode began, and the actions since.

    Its own attributes are private, or they would hide those of the user's env from `get_attr`.
    """

    def __init__(self, env: gym.Env, args: Args) -> None:
        name = type(env.unwrapped).__name__
        require(not hasattr(env.unwrapped, "single_action_space"), f"{name} is a batch of envs. Give it unwrapped.")
        super().__init__(env)
        self._keys = args.log_info
        self._secrets = list(values_in(args.env_kwargs))
        self._unchecked = leaves(env.observation_space)
        self._codes = [x for x in self._unchecked if isinstance(x[1], spaces.Discrete | spaces.MultiDiscrete)]
        self._attributes = Attributes(layers(env), self._secrets)
        self._action_space_seen = env.action_space
        self._sums: dict[str, float] = {}
        self._events: list = []  # actions and Settings, since the last reset
        self._settings: dict[str, object] = {}  # the latest of each from before that
        self._start: dict = {}  # how the episode was begun
        self._before: Glance | list[dict] = []  # the attributes just before that
        self._obs: object = None
        self._info: dict = {}
        self._total = 0.0
        self._length = 0
        self.history_to_replay: dict | None = None  # the next reset goes there
        self.has_replayed = False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if history := self.history_to_replay:
            self.history_to_replay = None
            return self._bring_back(history, seed)
        self._settings |= {x.name: x.frozen for x in self._events if isinstance(x, Setting)}
        self._before = self._attributes.before_a_reset()
        self._events = []
        self._start = {"seed": seed, "options": options, "rng": self._rng_state()}
        score = self.env.get_wrapper_attr("episode_score") if self._keys else None
        result = self.env.reset(seed=seed, options=options)
        require(type(result) is tuple and isinstance(result[-1], dict), "The env's reset() must return (obs, info).")
        self._attributes.note_first_reset()
        if self.env.action_space is not self._action_space_seen:
            require(self.env.action_space == self._action_space_seen, CHANGED_ACTIONS)
            self._action_space_seen = self.env.action_space
        if self._keys and self.env.get_wrapper_attr("episode_score") is not score:  # and not only a life was lost
            self._sums = {}
        self._total = 0.0
        self._length = 0
        self._obs, self._info = result
        check_observation(self._unchecked, self._obs)
        return result

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict]:
        if self._length < LONGEST_REPLAY:
            self._events.append(action)
        try:
            obs, reward, terminated, truncated, info = self.env.step(action)
        except ValueError as error:
            is_old_api = "unpack (expected 5, got 4)" in str(error)
            require(not is_old_api, "The env's step() gives 4 values, not (obs, reward, terminated, truncated, info).")
            require("array of size 1" not in str(error), "The env's reward must be one number. Sum it in a wrapper.")
            raise
        if not isinstance(reward, float):
            reward = np.asarray(reward, float).item()
        if not math.isfinite(reward):
            raise RewardNotFinite("NaN or infinite reward. Check the env.")
        if self._unchecked:
            check_observation(self._unchecked, obs)
            self._unchecked = self._codes  # a code that is out of range would be read as another
        self._obs = obs
        self._info = info
        self._total += reward
        self._length += 1
        for key in self._keys:
            self._add(key, info.get(key))
        if self._keys and (terminated or truncated):
            info = info | {SUMS: dict(self._sums)}
        return obs, reward, terminated, truncated, info

    def _add(self, key: str, value: object) -> None:
        try:
            if value is not None:
                self._sums[key] = self._sums.get(key, 0.0) + np.asarray(value, float).item()
        except (TypeError, ValueError):
            raise UserError(f'--log-info {key}: info["{key}"] is not one number. Sum it in a wrapper.') from None

    def limit_in_steps(self) -> int | None:
        return time_limit(self.env)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        if hasattr(self, name):
            return super().set_wrapper_attr(name, value)
        frozen = frozen_setting(name, value, self._current(name), self._secrets)
        self._events.append(Setting(name, frozen))
        set_within(self.env, name, value)
        return True

    def _current(self, name: str) -> object:
        return self.env.get_wrapper_attr(name) if self.env.has_wrapper_attr(name) else None

    def _set_again(self, name: str, frozen: object) -> None:
        with suppress(NotRestorable):  # which then shows, unless the env has lost the attribute
            if frozen != UNKEPT:
                self.set_wrapper_attr(name, thaw(frozen, self._current(name)))

    def history_so_far(self) -> dict:
        now = self._attributes.snapshot(self._attributes.glance())
        events = [{"<set>": tuple(x)} if isinstance(x, Setting) else as_lists(x) for x in self._events]
        past = {"start": self._start, "events": events, "outcome": self._outcome(), "rng": self._rng_state()}
        return past | {"settings": self._settings, "now": now, "before": self._attributes.snapshot(self._before, now)}

    def _bring_back(self, history: dict, seed: int | None) -> tuple:
        """To where the history led, if it is to be replayed; and either way with what the env had learnt."""
        settings = list(history["settings"].items())
        if history.get("afresh"):  # replay will not come to those of the episode in progress
            settings += [event["<set>"] for event in history["events"] if is_setting(event)]
        for name, frozen in settings:
            self._set_again(name, frozen)
        self._attributes.restore(history["now"])
        if history.get("afresh"):
            return self.reset(seed=seed)
        self._attributes.restore(history["before"])
        has_replayed = self._replay(history)
        self._attributes.restore(history["now"])  # which leaves alone all that replay has brought back
        self.has_replayed = has_replayed and self._attributes.matches(history["now"])
        return self._obs, self._info

    def _replay(self, history: dict) -> bool:
        start = history["start"]
        with suppress(Exception):  # an env that strays from its past may reject any of this; the outcome shows it
            self.np_random.bit_generator.state = start["rng"] or {}
            self.reset(seed=start["seed"], options=start["options"])
            for event in history["events"]:
                if is_setting(event):
                    self._set_again(*event["<set>"])
                else:
                    self.step(from_lists(self.action_space, event))
        return (self._outcome(), self._rng_state()) == (history["outcome"], history["rng"])

    def _outcome(self) -> tuple[str, float, int]:
        obs = np.asarray(spaces.flatten(self.observation_space, self._obs))
        return hashlib.sha256(obs.tobytes()).hexdigest(), self._total, self._length

    def _rng_state(self) -> dict | None:
        bits = getattr(self.np_random, "bit_generator", None)
        return dict(bits.state) if isinstance(bits, np.random.PCG64) else None  # other kinds are not plain data

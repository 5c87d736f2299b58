"""The wrapper that a script's `Envs` puts around each env. It checks it, scores it, and can bring it back."""

import copy
import hashlib
import math
from contextlib import suppress
from typing import NamedTuple, SupportsFloat, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from ..errors import RewardNotFinite, UserError, require
from ..protocols import Args
from .attributes import Attributes, Values, is_kept, mark
from .scores import Tally, with_tally
from .spaces import as_lists, check_observation, from_lists, leaves
from .wrappers import find_layer, layers

LONGEST_REPLAY = 10_000
SUMS = "episode_sums"  # in an episode's last info: the sum of each key of --log-info


class Setting(NamedTuple):
    """What `set_attr` gave in the course of an episode."""

    name: str
    value: object


class Recorder(gym.Wrapper):
    """Pickling loses a simulator's state, so a checkpoint holds how each episode began, and the actions since.

    Its own attributes are private, or they would hide those of the user's env from `get_attr`.
    """

    def __init__(self, env: gym.Env, args: Args) -> None:
        name = type(env.unwrapped).__name__
        require(not hasattr(env.unwrapped, "single_action_space"), f"{name} is a batch of envs. Give it unwrapped.")
        super().__init__(with_tally(env))
        self._score, self._keys = cast(Tally, find_layer(self.env, Tally))._score, args.log_info
        self._unchecked = leaves(env.observation_space)
        self._codes = [x for x in self._unchecked if isinstance(x[1], spaces.Discrete | spaces.MultiDiscrete)]
        self._attributes = Attributes(x for x in layers(self.env) if not isinstance(x, Tally))
        self._sums: dict[str, float] = {}
        self.episode_returns, self.episode_lengths = 0.0, 0  # as RecordEpisodeStatistics has them at an episode's end
        self.history_to_replay: dict | None = None  # the next reset goes there
        self.has_replayed = False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        if history := self.history_to_replay:
            self.history_to_replay = None
            return self._bring_back(history, seed)
        before, rng = self._attributes.glance(), self._rng_state()
        self._score.has_restarted, self._score.may_restart = False, True
        result = self.env.reset(seed=seed, options=options)
        require(type(result) is tuple and isinstance(result[-1], dict), "The env's reset() must return (obs, info).")
        self._score.may_restart = False
        if self._score.has_restarted:
            self.episode_returns, self.episode_lengths, self._sums = 0.0, 0, {}
        self._start = {"seed": seed, "options": options, "rng": rng}
        self._around_reset = before, self._attributes.glance()
        self._events: list = []  # actions and Settings
        self._total, self._length, (self._obs, self._info) = 0.0, 0, result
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
            raise
        if not isinstance(reward, float):
            require(np.size(reward) == 1, "The env's reward must be one number. Sum its parts in a wrapper.")  # type: ignore[arg-type]
            reward = np.asarray(reward, float).item()
        if not math.isfinite(reward):
            raise RewardNotFinite("NaN or infinite reward. Check the env.")
        if self._unchecked:
            check_observation(self._unchecked, obs)
            self._unchecked = self._codes  # a code that is out of range would be read as another
        self._obs, self._info = obs, info
        self._total += reward
        self._length += 1
        self.episode_lengths += 1
        for key in self._keys:
            self._add(key, info.get(key))
        if terminated or truncated:
            return obs, reward, bool(terminated), bool(truncated), self._end(info)
        return obs, reward, False, False, info

    def _add(self, key: str, value: object) -> None:
        try:
            if value is not None:
                self._sums[key] = self._sums.get(key, 0.0) + np.asarray(value, float).item()
        except (TypeError, ValueError):
            raise UserError(f'--log-info {key}: info["{key}"] is not one number. Sum it in a wrapper.') from None

    def _end(self, info: dict) -> dict:
        total = self._score.reported.get("r", self._score.total)
        self.episode_returns = np.asarray(total, float).item() if np.size(total) == 1 else self._total
        own = self._score.reported or info.get("episode")
        if isinstance(own, dict) and np.size(own.get("l", ())) == 1:
            self.episode_lengths = max(1, int(np.asarray(own["l"]).item()))
        return info | {SUMS: dict(self._sums)} if self._keys else info

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        if hasattr(self, name):
            return super().set_wrapper_attr(name, value)
        if hasattr(self, "_events") and is_kept(name, value):
            self._events.append(Setting(name, copy.deepcopy(value)))
        is_set = self.env.set_wrapper_attr(name, value, force=False)
        return is_set or self.unwrapped.set_wrapper_attr(name, value, force=force)

    def history_so_far(self) -> dict:
        attributes, (before, after) = self._attributes, self._around_reset
        now = attributes.changed(attributes.glance())
        before, after = attributes.changed(before, now), attributes.plain(after)
        by_reset = [
            [name for name, x in values.items() if mark(x) != mark(later.get(name))]
            for values, later in zip(before, after, strict=True)
        ]
        events = [{"<set>": tuple(x)} if isinstance(x, Setting) else as_lists(x) for x in self._events]
        past = {"start": self._start, "events": events, "outcome": self._outcome(), "rng": self._rng_state()}
        return past | {"now": now, "before": before, "changed_by_reset": by_reset}

    def _bring_back(self, history: dict, seed: int | None) -> tuple:
        """To where the history led, if it is to be replayed; and either way with what the env had learnt."""
        now: Values = history.get("now", [])
        before: Values = history.get("before", [])
        if len(now) != len(self._attributes.layers):
            now = before = [{} for _ in self._attributes.layers]
        self._attributes.restore(now)
        if not history.get("afresh"):
            self._attributes.restore(before)
            self.has_replayed = self._replay(history)
            self._attributes.restore(now)
            return self._obs, self._info
        # The episode in progress is begun again, so what its reset counted is taken back.
        counted = history.get("changed_by_reset") or [[] for _ in before]
        self._attributes.restore([{name: x[name] for name in names} for x, names in zip(before, counted, strict=False)])
        return self.reset(seed=seed)

    def _replay(self, history: dict) -> bool:
        start = history["start"]
        with suppress(Exception):  # an env that strays from its past may reject any of this; the outcome shows it
            self.np_random.bit_generator.state = start["rng"] or {}
            self.reset(seed=start["seed"], options=start["options"])
            for event in history["events"]:
                if isinstance(event, dict) and "<set>" in event:
                    self.set_wrapper_attr(*event["<set>"])
                else:
                    self.step(from_lists(self.action_space, event))
        return (self._outcome(), self._rng_state()) == (history["outcome"], history["rng"])

    def _outcome(self) -> tuple[str, float, int]:
        obs = np.asarray(spaces.flatten(self.observation_space, self._obs))
        return hashlib.sha256(obs.tobytes()).hexdigest(), self._total, self._length

    def _rng_state(self) -> dict | None:
        bits = getattr(self.np_random, "bit_generator", None)
        return dict(bits.state) if isinstance(bits, np.random.PCG64) else None  # other kinds are not plain data

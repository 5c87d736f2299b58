"""A class for each kind of vector env: how it is seeded, reached, masked and scored, and what a resume keeps of it."""

import re
from collections.abc import Callable
from contextlib import suppress

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv
from torch import Tensor

from ...errors import require
from ...observations.spaces import CHANGED_ACTIONS
from ...protocols import Rows
from ..state.attributes import Attributes, frozen_setting
from ..state.plain_data import UNKEPT, NotRestorable, thaw
from ..wrappers import layers, set_within, time_limit
from .pool import TRUE_SCORE, Pool
from .scores import Reporter, Reports, tap_rewards
from .simulators import Simulator

Prepare = Callable[[gym.Env], gym.Env]  # gives one env the script's `Scorer`


class Native:
    """One object that steps all its envs, and so gives one answer for them all."""

    def __init__(self, env: VectorEnv, prepare: Prepare, secrets: list[str]) -> None:
        self.env = env
        self.inner = env.unwrapped
        self.secrets = secrets
        self.settings: dict[str, object] = {}  # the latest that `set_attr` gave
        tap_rewards(env)
        self.reports = self.find_reports(prepare)
        self.attributes = Attributes(self.stateful_parts(), secrets)

    def find_reports(self, prepare: Prepare) -> Reports:
        keys = [vars(layer)["_stats_key"] for layer in layers(self.env) if "_stats_key" in vars(layer)]
        return Reports(keys[-1] if keys else "episode", at_every_end=False)

    def stateful_parts(self) -> list[object]:
        return list(layers(self.env))

    def time_limit(self) -> int | None:
        return self.episode_clock()[1] or time_limit(self.env)

    def episode_clock(self) -> tuple[Tensor | None, int]:
        """The tensor in which the env counts each episode's steps, and the count at which it times out."""
        clock = getattr(self.inner, "elapsed_steps", None)  # ManiSkill's, which holds the wrapped env as `_env`
        wrapped = [vars(layer)["_env"] for layer in layers(self.env) if "_env" in vars(layer)]
        limit = time_limit(wrapped[0]) if wrapped else None
        if isinstance(clock, Tensor) and limit:
            return clock, limit
        return None, 0

    def seed_from(self, seeds: list[int]) -> int | list[int]:
        fix = "Give separate envs, or a SyncVectorEnv."
        require(len(set(seeds)) == len(seeds), f"This vector env takes only one seed. {fix}")
        return seeds[0] % 2**30  # some add to it in 32 bits

    def after_reset(self) -> None:
        self.attributes.note_first_reset()

    def holders(self, name: str) -> list[object]:
        """Those of the env's layers that have an attribute, outermost first."""
        vector_layers = [x for x in layers(self.env) if isinstance(x, VectorEnv)]
        return [x for x in (*vector_layers, self.inner) if hasattr(x, name)]

    def holder(self, name: str) -> object:
        require(self.holders(name), f"{type(self.inner).__name__} has no attribute `{name}`.")
        return self.holders(name)[0]

    def masks(self) -> Rows | None:
        for holder in self.holders("action_masks"):
            return holder.action_masks()  # type: ignore[attr-defined]
        return None

    def call(self, name: str, *args: object, **kwargs: object) -> tuple:
        if hasattr(self.inner, "call"):
            return tuple(self.inner.call(name, *args, **kwargs))
        x = getattr(self.holder(name), name)
        return (x(*args, **kwargs) if callable(x) else x,)

    def set_attr(self, name: str, values: object) -> None:
        self.settings[name] = frozen_setting(name, values, None, self.secrets)
        self.assign(name, values)

    def assign(self, name: str, values: object) -> None:
        if hasattr(self.inner, "set_attr"):
            self.inner.set_attr(name, values)
        else:
            setattr(self.holder(name), name, values)

    def state_dict(self) -> dict:
        return {"settings": self.settings, "attributes": self.attributes.snapshot(self.attributes.glance())}

    def load_state_dict(self, state: dict) -> None:
        for name, frozen in state["settings"].items():
            with suppress(NotRestorable):
                if frozen != UNKEPT:
                    self.set_attr(name, thaw(frozen, None))
        with suppress(RuntimeError):  # a simulator's tensor may not be writable
            self.attributes.restore(state["attributes"])


class Pooled(Native):
    inner: Pool

    def find_reports(self, prepare: Prepare) -> Reports:
        return Reports(TRUE_SCORE, at_every_end=True)

    def time_limit(self) -> int | None:
        return self.inner.limit


class Simulated(Native):
    inner: Simulator

    def stateful_parts(self) -> list[object]:
        return [self.inner.inner]

    def episode_clock(self) -> tuple[Tensor | None, int]:
        return self.inner.episode_clock()

    def holders(self, name: str) -> list[object]:
        return super().holders(name) + [x for x in (self.inner.simulator, self.inner.inner) if hasattr(x, name)]


class Separate(Native):
    """Gymnasium's two vector envs hold separate envs, and answer for each."""

    inner: SyncVectorEnv | AsyncVectorEnv

    def __init__(self, env: VectorEnv, prepare: Prepare, secrets: list[str]) -> None:
        super().__init__(env, prepare, secrets)
        self.action_space = self.call("action_space")[0]
        self.has_mask_method = self.call("has_wrapper_attr", "action_masks")[0]

    def seed_from(self, seeds: list[int]) -> int | list[int]:
        return seeds if len(seeds) > 1 else super().seed_from(seeds)

    def after_reset(self) -> None:
        require(self.call("action_space")[0] == self.action_space, CHANGED_ACTIONS)
        super().after_reset()

    def masks(self) -> Rows | None:
        return self.call("action_masks") if self.has_mask_method else None


class InThisProcess(Separate):
    inner: SyncVectorEnv

    def find_reports(self, prepare: Prepare) -> Reports:
        first = self.inner.envs[0]
        bases = "".join(f"<{kind.__name__}" for layer in layers(first) for kind in type(layer).__mro__)
        if not re.search("<(RecordEpi|Monitor|NormalizeRew)", f"{first}{bases}"):
            return super().find_reports(prepare)
        self.inner.envs = [x if isinstance(x, Reporter) else Reporter(prepare(x)) for x in self.inner.envs]
        return Reports(TRUE_SCORE, at_every_end=True)

    def stateful_parts(self) -> list[object]:
        return [layer for env in self.inner.envs for layer in layers(env) if not isinstance(layer, Reporter)]

    def assign(self, name: str, values: object) -> None:
        each = values if isinstance(values, list | tuple) else [values] * self.inner.num_envs
        for env, value in zip(self.inner.envs, each, strict=True):
            set_within(env, name, value)


class InOtherProcesses(Separate):
    def find_reports(self, prepare: Prepare) -> Reports:
        wrappers = self.call("__str__")[0]
        is_hidden = re.search("<NormalizeReward(?!.*<(RecordEpi|Monitor))", wrappers)
        is_subclass = "<NormalizeReward" not in wrappers and self.call("has_wrapper_attr", "return_rms")[0]
        fix = "Leave it out, as --norm-reward does its job."
        require(not (is_hidden or is_subclass), f"In an AsyncVectorEnv, NormalizeReward hides the true scores. {fix}")
        if "<RecordEpi" in wrappers:
            return Reports(self.call("_stats_key")[0], at_every_end=True)
        if "<Monitor" in wrappers:
            return Reports("episode", at_every_end=True)
        return super().find_reports(prepare)

    def time_limit(self) -> int | None:
        return super().time_limit() or getattr(self.call("spec")[0], "max_episode_steps", None)

    def assign(self, name: str, values: object) -> None:
        fix = "Give the env that attribute in its __init__."
        require(all(self.call("has_wrapper_attr", name)), f"The envs would not see a new `{name}`. {fix}")
        super().assign(name, values)


KINDS = {Pool: Pooled, Simulator: Simulated, SyncVectorEnv: InThisProcess, AsyncVectorEnv: InOtherProcesses}


def kind_of(env: VectorEnv) -> type[Native]:
    return next((kind for own, kind in KINDS.items() if isinstance(env.unwrapped, own)), Native)

"""Reaches the attributes of a vector env, and keeps them for a resume."""

from contextlib import suppress

import gymnasium as gym
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from ..errors import require
from .attributes import Attributes, frozen_setting
from .freezing import UNKEPT, NotRestorable, thaw
from .ledger import Reporter
from .simulators import Simulator
from .wrappers import layers, set_within


class Reach:
    """Gymnasium's two vector envs answer for each of their envs. Any other is one object, and gives one result."""

    def __init__(self, env: VectorEnv, secrets: list[str]) -> None:
        self.env, self.inner, self.secrets = env, env.unwrapped, secrets
        self.settings: dict[str, object] = {}  # the latest that `set_attr` gave
        held: list[object] = [self.inner.inner] if isinstance(self.inner, Simulator) else [*layers(env)]
        if isinstance(self.inner, SyncVectorEnv):
            held = [layer for one in self.inner.envs for layer in layers(one) if not isinstance(layer, Reporter)]
        self.attributes = Attributes(held, secrets)

    def holders(self, name: str) -> list[object]:
        """Those of the env's layers that have an attribute, outermost first."""
        within = [self.inner.simulator, self.inner.inner] if isinstance(self.inner, Simulator) else [self.inner]
        return [x for x in (*(x for x in layers(self.env) if isinstance(x, VectorEnv)), *within) if hasattr(x, name)]

    def holder(self, name: str) -> object:
        require(self.holders(name), f"{type(self.inner).__name__} has no attribute `{name}`.")
        return self.holders(name)[0]

    def call(self, name: str, *args: object, **kwargs: object) -> tuple:
        if isinstance(self.inner, VectorEnv) and hasattr(self.inner, "call"):
            return tuple(self.inner.call(name, *args, **kwargs))
        x = getattr(self.holder(name), name)
        return (x(*args, **kwargs) if callable(x) else x,)

    def set_attr(self, name: str, values: object) -> None:
        inner = self.inner
        self.settings[name] = frozen_setting(name, values, None, self.secrets)
        if isinstance(inner, AsyncVectorEnv):
            fix = "Give the env that attribute in its __init__."
            require(all(inner.call("has_wrapper_attr", name)), f"The envs would not see a new `{name}`. {fix}")
        if isinstance(inner, SyncVectorEnv):
            each = values if isinstance(values, list | tuple) else [values] * inner.num_envs
            one: gym.Env
            for one, value in zip(inner.envs, each, strict=True):
                set_within(one, name, value)
        elif isinstance(inner, VectorEnv) and hasattr(inner, "set_attr"):
            inner.set_attr(name, values)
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

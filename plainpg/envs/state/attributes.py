"""What an env and its wrappers have learnt: their attributes, their `state_dict`, and what `set_attr` gave them."""

from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import torch

from ...errors import require
from .plain_data import UNKEPT, Freezer, NotRestorable, TooLarge, has_state, thaw

OWN = "<state_dict>"  # the name under which a layer's own is kept
MOST_ITEMS = 1000  # in an attribute that is copied before each reset. A larger one is copied only into a checkpoint.
REBUILT = ("env", "_np_random", "_np_random_seed")  # by making the env, and by replay


class Glance(NamedTuple):
    values: list[dict[str, object]]  # frozen, for each layer, by name
    objects: dict[str, object]  # by path


def memory_of(x: object) -> int | None:
    """The same for all views of an array. None if it belongs to something else, such as a physics engine."""
    while isinstance(x, np.ndarray | torch.Tensor):
        base = x.base if isinstance(x, np.ndarray) else x._base
        if base is None:
            break
        if not isinstance(base, np.ndarray | torch.Tensor):
            return None
        x = base
    return id(x)


def marks_of(values: dict[str, object]) -> dict[str, int]:
    return {name: hash(repr(x)) for name, x in values.items()}


def is_bookkeeping(layer: object) -> bool:
    """A time limit or a script's `Scorer`, which replay brings back."""
    return isinstance(layer, gym.wrappers.TimeLimit) or "episode_score" in vars(layer)


class Attributes:
    """Only those that have changed since the env was made are kept, so a dataset that it holds is not."""

    def __init__(self, layers: Iterable[object], secrets: Collection[str]) -> None:
        self.secrets = secrets
        self.layers = [layer for layer in layers if not is_bookkeeping(layer)]
        self.at_first = [marks_of(values) for values in self.glance().values]
        self.first_objects: dict[str, object] = {}

    def note_first_reset(self) -> None:
        """A resumed env has been reset once. What is still the object that it was then is changed in place."""
        self.first_objects = self.first_objects or self.glance().objects | {"": None}

    def glance(self, most: float = np.inf, seen: list[dict] | None = None) -> Glance:
        found = Glance([], {})
        for i, layer in enumerate(self.layers):
            values: dict[str, object] = {}
            found.values.append(values)
            for name, x in (seen[i] if seen else vars(layer)).items():
                freezer = Freezer(self.secrets, most)
                with suppress(TooLarge, RecursionError):
                    frozen = UNKEPT if name in REBUILT else freezer(x, f"{i}.{name}")
                    if frozen != UNKEPT:
                        values[name] = frozen
                        found.objects.update(freezer.objects)
            if most == np.inf and has_state(layer):
                values[OWN] = "state", Freezer(self.secrets)(layer.state_dict(), "")  # type: ignore[attr-defined]
        return found

    def before_a_reset(self) -> Glance | list[dict]:
        """Gymnasium's own envs and wrappers carry nothing over in place, so their values can wait for a checkpoint."""
        if all(type(layer).__module__.startswith("gymnasium.") for layer in self.layers):
            return [dict(vars(layer)) for layer in self.layers]
        return self.glance(MOST_ITEMS)

    def snapshot(self, seen: Glance | list[dict], also: dict | None = None) -> dict:
        """Of those that have changed, and those that are in that other snapshot."""
        glance = seen if isinstance(seen, Glance) else self.glance(MOST_ITEMS, seen)
        values = []
        for i, (own, first) in enumerate(zip(glance.values, self.at_first, strict=True)):
            wanted = {OWN, *(name for name, mark in marks_of(own).items() if mark != first.get(name))}
            if also:
                wanted.update(also["values"][i])
            values.append({name: x for name, x in own.items() if name in wanted})
        kept = tuple(f"{i}.{name}" for i, own in enumerate(values) for name in own)
        objects = {path: x for path, x in glance.objects.items() if path.startswith(kept)}
        users = Counter(map(memory_of, glance.objects.values()))
        still = [path for path, x in objects.items() if self.first_objects.get(path) is x]
        shared = [path for path, x in objects.items() if memory_of(x) is None or users[memory_of(x)] > 1]
        return {"values": values, "still": still, "shared": shared}

    def restore(self, snapshot: dict) -> None:
        """As far as it can. `matches` says whether that was all the way."""
        still = set(snapshot["still"])
        shared = set(snapshot["shared"])
        if len(snapshot["values"]) != len(self.layers):
            return
        for i, layer in enumerate(self.layers):
            for name, x in snapshot["values"][i].items():
                with suppress(NotRestorable):
                    if name == OWN:
                        thaw(x, layer)
                    elif name not in REBUILT and (name in vars(layer) or f"{i}.{name}" not in shared):
                        vars(layer)[name] = thaw(x, vars(layer).get(name), f"{i}.{name}", still, shared)

    def matches(self, snapshot: dict) -> bool:
        pairs = zip(self.glance().values, snapshot["values"], strict=False)
        return all(now.get(name) == x for now, saved in pairs for name, x in saved.items() if name not in REBUILT)


def frozen_setting(name: str, value: object, current: object, secrets: Collection[str]) -> object:
    """What `set_attr` gives must come back at a resume."""
    frozen = Freezer(secrets)(value, name)
    comes_back = has_state(value)
    with suppress(NotRestorable):
        if not comes_back and frozen != UNKEPT:
            thaw(frozen, current)
            comes_back = True
    fix = "Send plain data, from which the env makes it."
    require(comes_back or isinstance(value, str), f"set_attr cannot save the {type(value).__name__} `{name}`. {fix}")
    return frozen

"""What an env and its wrappers have learnt: their plain attributes, and whatever their `state_dict` gives."""

import copy
import hashlib
import pickle
from collections import deque
from collections.abc import Iterable

import gymnasium as gym
import numpy as np
from torch import Tensor

from ..runs.secrets import is_secret_name

SCALARS = (bool, int, float, str, bytes, type(None), np.bool_, np.number)
CONTAINERS = (list, tuple, set, deque, dict)
OWN = "<state_dict>"  # the name under which a layer's own is kept
MOST_ITEMS = 1000  # that are copied before each reset. Anything larger is copied only into a checkpoint.
Values = list[dict[str, object]]  # for each layer, by name


def is_plain(x: object) -> bool:
    if isinstance(x, np.ndarray):
        return x.dtype.kind in "biuf"
    if isinstance(x, dict):
        return all(map(is_plain, x)) and all(is_kept(key, value) for key, value in x.items())
    if type(x) in CONTAINERS:
        return all(map(is_plain, x))  # type: ignore[call-overload]
    return isinstance(x, Tensor | np.random.Generator) or (isinstance(x, SCALARS) and not hasattr(x, "_value_"))


def is_kept(name: object, x: object) -> bool:
    is_secret = isinstance(x, str) and is_secret_name(name)
    return name == OWN or (name != "_np_random" and not is_secret and is_plain(x))


def mark(x: object) -> bytes:
    return hashlib.sha256(pickle.dumps(x.cpu().tolist() if isinstance(x, Tensor) else x)).digest()


def has_state(x: object) -> bool:
    return hasattr(type(x), "state_dict") and hasattr(type(x), "load_state_dict") and not isinstance(x, gym.Env)


class Attributes:
    """Only those that have changed since the env was made are kept, so a dataset that it holds is not."""

    def __init__(self, layers: Iterable[object]) -> None:
        self.layers = list(layers)
        self.is_users = [not type(x).__module__.startswith(("gymnasium.", "plainpg.")) for x in self.layers]
        self.at_first = [{name: mark(x) for name, x in values.items()} for values in self.plain(self.glance())]

    def glance(self) -> Values:
        """Cheap enough for every reset: only what the user's own classes may change in place is copied."""
        seen = [dict(vars(layer)) for layer in self.layers]
        for layer, values, is_users in zip(self.layers, seen, self.is_users, strict=True):
            for name, x in values.items() if is_users else ():
                if has_state(x):
                    values[name] = {OWN: copy.deepcopy(x.state_dict())}
                elif isinstance(x, np.random.Generator) and name != "_np_random":
                    values[name] = copy.deepcopy(x)
                elif isinstance(x, (*CONTAINERS, np.ndarray)) and len_of(x) <= MOST_ITEMS:
                    values[name] = copy.copy(x)
            if is_users and hasattr(type(layer), "state_dict"):
                values[OWN] = copy.deepcopy(layer.state_dict())  # type: ignore[attr-defined]
        return seen

    def plain(self, seen: Values) -> Values:
        return [{name: x for name, x in values.items() if is_kept(name, x)} for values in seen]

    def changed(self, seen: Values, since: Values | None = None) -> Values:
        """Since the env was made; or else since then, or since that other glance."""
        kept: Values = []
        for i, values in enumerate(self.plain(seen)):
            also = {*(since[i] if since else ()), OWN}
            kept.append(
                {name: x for name, x in values.items() if name in also or mark(x) != self.at_first[i].get(name)}
            )
        return kept

    def restore(self, saved: Values) -> None:
        for layer, values in zip(self.layers, copy.deepcopy(saved), strict=True):
            for name, x in values.items():
                current = vars(layer).get(name)
                if name == OWN:
                    continue
                if isinstance(x, dict) and OWN in x:
                    current.load_state_dict(x[OWN])  # type: ignore[union-attr]
                elif isinstance(current, Tensor) and isinstance(x, Tensor) and current.shape == x.shape:
                    current.data.copy_(x)
                elif isinstance(current, dict) and isinstance(x, dict):  # it may be a defaultdict
                    current.clear()
                    current.update(x)
                elif isinstance(current, np.ndarray) and isinstance(x, np.ndarray) and is_a_view(current, x):
                    current[...] = x
                else:
                    vars(layer)[name] = x
            if OWN in values:
                layer.load_state_dict(values[OWN])  # type: ignore[attr-defined]


def is_a_view(current: np.ndarray, new: np.ndarray) -> bool:
    """Of a simulator's own memory, say, which must stay joined to it."""
    return current.base is not None and current.flags.writeable and current.shape == new.shape


def len_of(x: object) -> int:
    return x.size if isinstance(x, np.ndarray) else len(x)  # type: ignore[arg-type]

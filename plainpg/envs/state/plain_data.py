"""Copies an env's values into plain data that can be compared and saved, and writes them back."""

import collections
import math
import sys
from collections import deque
from collections.abc import Collection, Hashable
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace
from typing import cast

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers.utils import RunningMeanStd

from ...secrets import is_secret
from ...sources import is_local

UNKEPT = ("unkept",)  # what we cannot look into, or must not write down
SEQUENCES = {"list": list, "tuple": tuple, "set": set, "deque": deque}
FACTORIES = {x.__name__: x for x in (int, float, list, set, dict)}  # of a defaultdict


class TooLarge(Exception):
    pass


class NotRestorable(Exception):
    pass


@cache
def is_open(kind: type) -> bool:
    """Whether an object is no more than its attributes. A library's may hold a pointer or a connection."""
    if issubclass(kind, gym.Env | gym.Space | EnvSpec | torch.nn.Module | type) or not kind.__dictoffset__:
        return False
    file = Path(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    return (
        kind in (SimpleNamespace, RunningMeanStd)
        or is_dataclass(kind)
        or kind.__module__ == "__main__"
        or is_local(file)
    )


def has_state(x: object) -> bool:
    return hasattr(type(x), "state_dict") and hasattr(type(x), "load_state_dict")


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Freezer:
    """A number or a text stays as it is. All else becomes a tuple that begins with its kind."""

    def __init__(self, secrets: Collection[str] = (), most: float = np.inf) -> None:
        """Beyond `most` items it gives up, and then it calls no `state_dict` either."""
        self.secrets = secrets
        self.most = most
        self.count = 0
        self.objects: dict[str, object] = {}  # all that can be changed in place, by path
        self.within: set[int] = set()

    def __call__(self, x: object, path: str) -> object:
        self.count += math.prod(x.shape) if isinstance(x, np.ndarray | torch.Tensor) else 1
        if self.count > self.most:
            raise TooLarge
        if type(x) in (bool, int, float, str, type(None)):
            if self.is_hidden(x, path):
                return UNKEPT
            return x if x == x else ("nan",)
        if id(x) in self.within:
            return UNKEPT
        self.within.add(id(x))
        try:
            frozen = self.parts(x, path)
        finally:
            self.within.remove(id(x))
        if frozen[0] in ("array", "tensor", "generator", "list", "set", "deque", "dict", "object"):
            self.objects[path] = x
        return frozen

    def is_hidden(self, x: object, path: str) -> bool:
        has_secrets_name = isinstance(x, str) and is_secret(path.rstrip("']"), x)
        return has_secrets_name or any(secret in str(x) for secret in self.secrets)

    def parts(self, x: object, path: str) -> tuple:
        match x:
            case Enum():
                return "enum", name_of(type(x)), x.name
            case np.ndarray() | np.generic() if x.dtype.kind in "biuf":
                return "array" if isinstance(x, np.ndarray) else "scalar", x.dtype.str, x.shape, x.tobytes().hex()
            case torch.Tensor() if x.dtype != torch.bfloat16:
                return "tensor", x.device.type, self.parts(x.numpy(force=True), path)
            case np.random.Generator():
                return "generator", Freezer()(x.bit_generator.state, "")
            case _ if has_state(x) and self.most == np.inf and not isinstance(x, gym.Env):
                return "state", Freezer(self.secrets)(x.state_dict(), path)  # type: ignore[attr-defined]
            case dict():
                items = [(self(key, ""), self(value, f"{path}[{key!r}]")) for key, value in x.items()]
                factory = getattr(getattr(x, "default_factory", None), "__name__", None)
                return UNKEPT if any(key == UNKEPT for key, _ in items) else ("dict", type(x).__name__, factory, items)
            case list() | tuple() | set() | deque() if type(x).__name__ in SEQUENCES:
                ordered = sorted(x, key=repr) if isinstance(x, set) else x
                entries = [self(item, f"{path}[{i}]") for i, item in enumerate(ordered)]
                return type(x).__name__, getattr(x, "maxlen", None), entries
            case _ if is_open(cast(Hashable, type(x))):
                return "object", name_of(type(x)), {name: self(y, f"{path}.{name}") for name, y in vars(x).items()}
        return UNKEPT


def find_class(name: str, current: object) -> type:
    """Among those that are loaded: a checkpoint imports nothing."""
    module, _, inner = name.partition(":")
    try:
        return type(current) if name_of(type(current)) == name else attrgetter(inner)(sys.modules[module])
    except (KeyError, AttributeError):
        raise NotRestorable from None


def thaw(frozen: object, current: object, path: str = "", still: Collection = (), shared: Collection = ()) -> object:
    """The value that was frozen, with as little done to `current` as will serve.

    What the env itself changes in place, at the paths that are `still`, is changed in place. What it binds anew is made
    anew, unless that would part it from something that it has `shared` memory with.
    """
    if not isinstance(frozen, tuple):
        return frozen
    stays = path in still
    if frozen == UNKEPT or (path in shared and not stays) or Freezer()(current, path) == frozen:
        return current

    def within(x: object, now: object, step: str) -> object:
        if x == UNKEPT and now is None:
            raise NotRestorable
        return thaw(x, now, path + step, still, shared)

    match frozen:
        case ("nan",):
            return np.nan
        case "enum", name, member:
            return getattr(find_class(name, current), "__members__", {})[member]
        case (("array" | "scalar") as kind, dtype, shape, data):
            new = np.frombuffer(bytes.fromhex(data), dtype).reshape(shape).copy()
            if stays and isinstance(current, np.ndarray) and current.flags.writeable and current.shape == new.shape:
                current[...] = new
                return current
            return new if kind == "array" else new[()]
        case "tensor", device, array:
            tensor = torch.as_tensor(thaw(array, None))
            if stays and isinstance(current, torch.Tensor) and current.shape == tensor.shape:
                current.data.copy_(tensor)
                return current
            return tensor.to(getattr(current, "device", device))
        case "generator", state:
            bits: dict = thaw(state, None)  # type: ignore[assignment]
            if not (stays and isinstance(current, np.random.Generator)):
                kinds = {x.__name__: x for x in np.random.BitGenerator.__subclasses__()}
                current = np.random.Generator(kinds[bits["bit_generator"]]())
            current.bit_generator.state = bits
            return current
        case "state", state if has_state(current):
            current.load_state_dict(thaw(state, current.state_dict()))  # type: ignore[attr-defined]
            return current
        case "dict", kind, factory, items:
            old = current if isinstance(current, dict) else blank_dict(kind, factory)
            template = getattr(old, "default_factory", None) or type(None)
            target = old if stays else old.copy()
            pairs = []
            for frozen_key, x in items:
                key = thaw(frozen_key, None)
                pairs.append((key, within(x, old.get(key, template()), f"[{key!r}]")))
            target.clear()
            for key, x in pairs:
                target[key] = x
            return target
        case kind, maxlen, entries if kind in SEQUENCES:
            before = list(current) if isinstance(current, list | tuple | deque) else []
            after = [within(x, before[i] if i < len(before) else None, f"[{i}]") for i, x in enumerate(entries)]
            if stays and isinstance(current, list | set | deque):
                current.clear()
                fill = current.update if isinstance(current, set) else current.extend
                fill(after)
                return current
            return deque(after, maxlen) if kind == "deque" else SEQUENCES[kind](after)
        case "object", name, attributes if isinstance(kind := find_class(name, current), type) and is_open(kind):
            own = vars(current) if type(current) is kind else {}
            values = {key: within(x, own.get(key), f".{key}") for key, x in attributes.items()}
            made = current if stays and type(current) is kind else object.__new__(kind)
            vars(made).update(values)
            return made
    raise NotRestorable


def blank_dict(kind: str, factory: str | None) -> dict:
    if kind == "defaultdict" and factory in FACTORIES:
        return collections.defaultdict(FACTORIES[factory])
    if kind not in ("dict", "Counter", "OrderedDict"):
        raise NotRestorable
    return getattr(collections, kind, dict)()

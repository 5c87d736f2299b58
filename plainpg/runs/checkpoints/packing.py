"""Saves the kinds of attribute that a script's own `pack` leaves out."""

from collections import Counter, deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import numpy as np

OTHER = "<other>"  # the kind, or None for what cannot be saved


def pack(x: object, pack: Callable[[object], object]) -> dict:
    """The second is the script's own."""
    match x:
        case np.random.Generator():
            return {OTHER: "generator", "content": pack(x.bit_generator.state)}
        case SimpleNamespace():
            return {OTHER: "batch", "content": pack(vars(x))}
        case deque():
            return {OTHER: "deque", "content": pack(list(x)), "maxlen": x.maxlen}
        case set():
            return {OTHER: "set", "content": pack(list(x))}
        case dict():
            return {OTHER: "counter" if isinstance(x, Counter) else "defaults", "content": pack(dict(x))}
    return {OTHER: None}


def unpack(packed: object, current: object, device: object, unpack: Callable, make_batch: Callable) -> object:
    saved = cast(dict, packed)
    content = unpack(saved["content"], current if saved[OTHER] == "defaults" else None, device)
    match saved[OTHER], current:
        case "generator", _:
            generator = current or np.random.Generator(getattr(np.random, content["bit_generator"])())
            generator.bit_generator.state = content  # type: ignore[attr-defined]
            return generator
        case "batch", _:
            return make_batch(**content)
        case "deque", _:
            return deque(content, saved["maxlen"])
        case "defaults", dict() as mapping:
            mapping.clear()
            mapping.update(content)
            return mapping
    return {"set": set, "counter": Counter, "defaults": dict}[saved[OTHER]](content)


def is_left_out(packed: object) -> bool:
    return isinstance(packed, dict) and packed.get(OTHER, True) is None


def is_whole(packed: object) -> bool:
    """Whether nothing within it was left out."""
    if isinstance(packed, dict):
        return not is_left_out(packed) and all(map(is_whole, packed.values()))
    return not isinstance(packed, list | tuple) or all(map(is_whole, packed))

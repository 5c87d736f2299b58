"""Walking through nested spaces and their values, and checking the values."""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar, cast

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from ..errors import UserError, require

Keys = tuple[Hashable, ...]  # the way to one part of a nested value
Nested = TypeVar("Nested")
CHANGED_ACTIONS = "A reset changed the action space. Configure the env as it is made, or reset it once in make_env."


def leaves(space: Space, keys: Keys = ()) -> list[tuple[Keys, Space]]:
    """The parts that are neither Dict nor Tuple, in the order in which Gymnasium flattens them."""
    if isinstance(space, spaces.Dict):
        return [leaf for key, part in space.items() for leaf in leaves(part, (*keys, key))]
    if isinstance(space, spaces.Tuple):
        return [leaf for key, part in enumerate(space) for leaf in leaves(part, (*keys, key))]
    return [(keys, space)]


def assemble(space: Space, parts: Iterator[object]) -> object:
    """A value of the space, from one for each of its `leaves`."""
    if isinstance(space, spaces.Dict):
        return {key: assemble(part, parts) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(assemble(part, parts) for part in space)
    return next(parts)


def as_batch(space: Space, values: list) -> np.ndarray | dict | tuple:
    """A list of members of the space, as a vector env batches them."""
    return concatenate(space, values, cast(np.ndarray, create_empty_array(space, len(values))))


def pick(value: object, keys: Keys) -> object:
    for key in keys:
        value = cast(dict, value)[key]
    return value


def map_arrays(function: Callable, x: Nested, *others: object) -> Nested:
    """Apply a function to each array in nested dicts and tuples, and to those in the same place in `others`."""

    def within(key: Hashable) -> object:
        return map_arrays(function, *(pick(y, (key,)) for y in (x, *others)))

    if isinstance(x, dict):
        return cast(Nested, {key: within(key) for key in x})
    if isinstance(x, tuple):
        return cast(Nested, tuple(map(within, range(len(x)))))
    return function(x, *others)


def as_lists(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return map_arrays(lambda x: np.asarray(x).tolist(), value)


def from_lists(space: Space, value: object) -> object:
    """Undo `as_lists` for a member of the space."""
    return assemble(space, (np.array(pick(value, keys), part.dtype)[()] for keys, part in leaves(space)))


def check_supported(space: Space) -> None:
    for _, part in leaves(space):
        is_fixed = isinstance(part, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)
        require(is_fixed, f"{type(part).__name__} spaces are not supported. Convert them with --env-wrappers.")


def check_observation(parts: list[tuple[Keys, Space]], obs: object) -> None:
    """`parts` are some of a space's `leaves`. A Box's bounds are not held against it: many envs stray beyond them."""
    for keys, space in parts:
        try:
            x = np.asarray(pick(obs, keys))
        except (LookupError, TypeError, ValueError):
            x = np.array(None)
        if x.shape != space.shape or x.dtype == object:
            got = "None, a missing part or unequal shapes" if x.dtype == object else f"the shape {x.shape}"
            raise UserError(f"Expected an observation from {space}, but got {got}. Check the env.")
        if np.dtype(space.dtype).kind == "f":
            continue
        wrong = x != np.nan_to_num(x).astype(space.dtype) if x.dtype != space.dtype else np.zeros_like(x, bool)
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            wrong = wrong | (x < space.start) | (x >= space.start + count_options(space))
        if wrong.any():
            raise UserError(f"The env gave the observation {x.ravel()[wrong.argmax()]}, which is not in {space}.")


def count_options(space: spaces.Discrete | spaces.MultiDiscrete) -> np.ndarray:
    return np.asarray(space.n if isinstance(space, spaces.Discrete) else space.nvec)

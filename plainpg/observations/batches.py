"""A vector env's batches of observations and infos, read on the device where they are."""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import Tensor

from ..errors import UserError, require
from ..protocols import Rows
from .spaces import Keys, count_options, leaves, pick


class VectorInfos(dict):
    """A vector env's infos. They may be empty, and still know how many envs they speak for, and where."""

    def __init__(self, infos: dict, like: Tensor) -> None:
        super().__init__(infos)
        self.like = like  # one number for each env


def as_tensor(x: object) -> Tensor:
    """A copy, because envs may write each step into the same buffers."""
    return x.detach().clone() if isinstance(x, Tensor) else torch.from_numpy(np.array(x))


def gather(batch: Rows, keys: Keys, space: Space) -> Tensor:
    """One part of the observations, from a list of whole ones or from a vector env's batch."""
    try:
        is_whole = not keys or isinstance(batch, dict | tuple)
        x = as_tensor(pick(batch, keys) if is_whole else [pick(obs, keys) for obs in batch])
    except (LookupError, TypeError, ValueError):
        raise UserError(f"Expected a batch of observations from {space}, but it is None, missing or ragged.") from None
    if x.shape[1:] != space.shape:
        raise UserError(f"Expected a batch of observations from {space}, but got the shape {tuple(x.shape)}.")
    return x


def flatten_part(x: Tensor, space: Space, dtype: torch.dtype) -> Tensor:
    x = x.reshape(len(x), -1)
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return x.to(dtype)
    ranges = zip(np.ravel(space.start).tolist(), count_options(space).ravel().tolist(), strict=True)
    columns = [x[:, i, None] == torch.arange(start, start + n, device=x.device) for i, (start, n) in enumerate(ranges)]
    one_hot = torch.cat(columns, 1)
    require(not x.is_cpu or one_hot.sum() == x.numel(), f"The env gave an observation that is not in {space}.")
    return one_hot.to(dtype)


def flatten_batch(space: Space, batch: Rows, dtype: torch.dtype) -> Tensor:
    """(N, D), as Gymnasium flattens each observation."""
    return torch.cat([flatten_part(gather(batch, keys, part), part, dtype) for keys, part in leaves(space)], 1)


def blend(rows: Tensor, chosen: Tensor, others: Tensor) -> Tensor:
    return torch.where(rows.reshape(-1, *[1] * (others.ndim - 1)), chosen, others)


def look_up(info: object, keys: Sequence[str]) -> object:
    for key in keys:
        info = info.get(key) if isinstance(info, dict) else None
    return info


def read_numbers(infos: dict | list, keys: Sequence[str], like: Tensor) -> Tensor | None:
    """Each env's info[key][key]..., with NaN for one that gives none. None if none does. An ended episode's wins."""
    if isinstance(infos, list):
        found = [look_up(info.get("final_info", info), keys) for info in infos]
        found = [look_up(info, keys) if x is None else x for info, x in zip(infos, found, strict=True)]
        numbers = [np.nan if x is None else np.asarray(x, float).item() for x in found]
        return like.new_tensor(numbers) if any(x is not None for x in found) else None
    values = None
    holder = look_up(infos, keys[:-1])
    if isinstance(holder, dict) and keys[-1] in holder:
        x = holder[keys[-1]]
        values = (x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, float))).to(like, copy=True)
        values = values.reshape(len(like)) if values.ndim else values.expand(len(like))
        given = holder.get(f"_{keys[-1]}", infos.get(f"_{keys[0]}"))  # Gymnasium says here which envs gave one
        values = values if given is None else values.where(torch.as_tensor(given, device=like.device), torch.nan)
    final = read_numbers(infos["final_info"], keys, like) if isinstance(infos.get("final_info"), dict) else None
    if final is None:
        return values
    has_ended = ~final.isnan() & torch.as_tensor(infos.get("_final_info", True), device=like.device)
    return final.where(has_ended, torch.nan if values is None else values)


def read_info(infos: dict, keys: Sequence[str]) -> Tensor:
    """A script's `read_info`, for a dict of arrays."""
    if isinstance(infos, VectorInfos):
        like = infos.like
    else:
        candidates: list = [look_up(infos, keys), *infos.values()]
        sample: Tensor | np.ndarray = next((x for x in candidates if getattr(x, "ndim", 0)), np.zeros(1))
        like = torch.zeros(len(sample), device=getattr(sample, "device", None))
    numbers = read_numbers(infos, keys, like)
    return torch.full_like(like, torch.nan) if numbers is None else numbers

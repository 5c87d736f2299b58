"""The global random streams of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class RandomState(NamedTuple):
    """Plain data and tensors, as a checkpoint holds them."""

    python: tuple
    numpy: tuple
    cpu: Tensor
    devices: dict[str, Tensor]  # by the device's type


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


def get_random_state(device: torch.device) -> RandomState:
    numpy_state = tuple(np.asarray(part).tolist() for part in np.random.get_state())
    devices = {} if device.type == "cpu" else {device.type: torch.get_device_module(device).get_rng_state(device)}
    return RandomState(random.getstate(), numpy_state, torch.get_rng_state(), devices)


def set_random_state(state: RandomState, device: torch.device) -> None:
    random.setstate(state.python)
    np.random.set_state(state.numpy)
    torch.set_rng_state(state.cpu)
    if device.type in state.devices:
        torch.get_device_module(device).set_rng_state(state.devices[device.type], device)


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Whatever is drawn within this, training goes on as if nothing had been."""
    state = get_random_state(device)
    try:
        yield
    finally:
        set_random_state(state, device)

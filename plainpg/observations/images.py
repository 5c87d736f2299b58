"""Observations that a script's `Encoder` does not take: a vector env's batches, and images, which each get a CNN."""

import math
import os
from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar, cast

import torch
from gymnasium import Space, spaces
from torch import Tensor, nn

from ..protocols import Args, Encoder, Rows
from .batches import flatten_batch, flatten_part, gather
from .cnn import CNN, LARGE_SIDE, Joined, LayerInit, cnn_width
from .spaces import Keys, leaves

ALL_THREADS = torch.get_num_threads()
ANY_PAIR = "image, with no preference for square axes"  # a value of `obs_encoding` that only a saved run can have
Flat = TypeVar("Flat", bound=Encoder)


def encoder(flat: Flat, images: list[spaces.Box], args: Args) -> Flat:
    """`flat` is the script's encoder, and `images` are the parts of its space that the script takes for images."""
    if images:
        return cast(Flat, ImageEncoder(flat, images, args))
    return flat if isinstance(flat.space, spaces.Box) else cast(Flat, BatchEncoder(flat))


class BatchEncoder:
    """Flattens a vector env's batch where it is, and then hands it to the script's encoder."""

    def __init__(self, flat: Encoder) -> None:
        self.flat = flat

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self).get("flat"), name)

    def __call__(self, batch: Rows) -> Tensor:
        is_batched = isinstance(batch, dict | tuple | Tensor)
        return self.flat(flatten_batch(self.flat.space, batch, self.flat.dtype) if is_batched else batch)


class Part:
    """One array of an observation. An image is read as (channels, height, width), and anything else flat."""

    def __init__(self, keys: Keys, space: Space, is_image: bool, encoding: str) -> None:
        self.keys = keys
        self.space = space
        self.is_image = is_image
        self.shape: tuple[int, ...] = (spaces.flatdim(space),)
        self.num_features = self.shape[0]
        self.axis = 0  # of an image's height
        self.brightest = 1.0
        self.is_picture = False
        if is_image and isinstance(space, spaces.Box):
            # The height and the width are the largest pair of neighbouring axes, a square pair first.
            pairs = [(min(a, b), a == b and encoding != ANY_PAIR) for a, b in pairwise(space.shape)]
            self.axis = pairs.index(max(pairs))
            is_bounded = 0 < space.high.max() < 1e18
            height, width = space.shape[self.axis : self.axis + 2]
            self.shape = (math.prod(space.shape) // (height * width), height, width)
            self.num_features = cnn_width(self.shape)
            self.brightest = float(space.high.max()) if is_bounded else 1.0
            self.is_picture = is_bounded and min(height, width) >= LARGE_SIDE  # small grids hold codes, not brightness

    def __call__(self, batch: Rows, dtype: torch.dtype) -> Tensor:
        x = gather(batch, self.keys, self.space)
        if self.is_image:
            x = x.movedim((self.axis + 1, self.axis + 2), (-2, -1))
        return flatten_part(x, self.space, dtype)

    def dim(self, pixels: Tensor) -> Tensor:
        return pixels.to(torch.float32, copy=True).div_(self.brightest)


class ImageEncoder:
    """Makes a batch of observations one tensor: a lone image (N, C, H, W), and anything else (N, D)."""

    most_rows = 128

    def __init__(self, flat: Encoder, images: list[spaces.Box], args: Args) -> None:
        self.space = flat.space
        self.shape = flat.shape
        self.dtype = flat.dtype
        self.standardised = flat.standardised
        parts = leaves(flat.space)
        encoding = getattr(args, "obs_encoding", "auto")
        self.parts = [Part(keys, x, any(x is image for image in images), encoding) for keys, x in parts]
        self.num_features = sum(part.num_features for part in self.parts)
        self.image = None if self.parts[0].keys else self.parts[0]  # if it is all that is seen
        if self.image:
            self.shape = self.image.shape
            self.standardised = flat.standardised and not self.image.is_picture
            self.dtype = torch.uint8 if str(flat.space.dtype) in ("uint8", "bool") else torch.float32
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(ALL_THREADS)  # unlike an MLP, a CNN gains by them

    def __call__(self, batch: Rows) -> Tensor:
        if self.image:
            return self.image(batch, self.dtype).reshape(-1, *self.shape)
        return torch.cat([part(batch, self.dtype) for part in self.parts], 1)

    def cnns(self, normaliser: Callable[[Tensor], Tensor] | None, layer_init: LayerInit) -> list[nn.Module]:
        """The start of the trunk. A lone image is scaled within it; anything else comes standardised, if it is."""
        if self.image:
            return [CNN(self.shape, normaliser or self.image.dim, layer_init)]
        nets: list[nn.Module] = []
        for part in self.parts:
            scale = nn.Identity() if self.standardised else part.dim
            nets.append(CNN(part.shape, scale, layer_init) if part.is_image else nn.Identity())
        sizes = [math.prod(part.shape) for part in self.parts]
        return [Joined(nets, sizes)]


def parts_of(encoder: Encoder | ImageEncoder) -> list[Part]:
    """How either kind of encoder reads each part of an observation, in the order of the model's features."""
    if isinstance(encoder, ImageEncoder):
        return encoder.parts
    return [Part(keys, space, False, "flat") for keys, space in leaves(encoder.space)]

"""The networks that turn images into features."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

LARGE_SIDE = 36  # the least that the network of Mnih et al. can take
LARGE = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]  # the filters, kernel and stride of each convolution
SMALL = [(16, 3, 1), (32, 3, 2)]
LayerInit = Callable[[nn.Linear | nn.Conv2d], nn.Module]


def cnn_width(shape: tuple[int, ...]) -> int:
    """How many features an image of (channels, height, width) becomes."""
    return 512 if min(shape[1:]) >= LARGE_SIDE else 128


class CNN(nn.Module):
    """The network of Mnih et al. (2015), or a smaller one for images that are too small for it."""

    def __init__(self, shape: tuple[int, ...], scale: Callable[[Tensor], Tensor], layer_init: LayerInit) -> None:
        super().__init__()
        self.shape = shape
        self.scale = scale
        self.num_features = cnn_width(shape)
        channels = shape[0]
        side = min(shape[1:])
        convolutions = LARGE if side >= LARGE_SIDE else SMALL
        self.layers = nn.Sequential()
        for filters, kernel, stride in convolutions:
            convolution = nn.Conv2d(channels, filters, kernel, stride, padding=1 if side < 5 else 0)
            self.layers.extend([layer_init(convolution), nn.ReLU(inplace=True)])
            channels = filters
        size = self.layers(torch.zeros(1, *shape)).numel()
        self.layers.extend([nn.Flatten(), layer_init(nn.Linear(size, self.num_features)), nn.ReLU()])

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.reshape(-1, *self.shape).contiguous(memory_format=torch.channels_last)  # convolves faster
        return self.layers(self.scale(pixels))


class Joined(nn.Module):
    """Cuts a flat observation into parts of these sizes, runs a network on each, and joins what they give."""

    def __init__(self, nets: list[nn.Module], sizes: list[int]) -> None:
        super().__init__()
        self.nets = nn.ModuleList(nets)
        self.sizes = sizes

    def forward(self, obs: Tensor) -> Tensor:
        return torch.cat([net(x) for net, x in zip(self.nets, obs.split(self.sizes, 1), strict=True)], 1)

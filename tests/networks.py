"""Small networks for agents. Those in stored/ name `small` by this path."""

from torch import nn


def small(channels):
    return nn.Sequential(nn.Conv2d(channels, 2, 4, 4), nn.Flatten())


def both_bright():
    """For a segmenter: a voxel is set where two channels add up to more than 1.5."""
    layer = nn.Conv3d(2, 1, 1)
    nn.init.constant_(layer.weight, 20)
    nn.init.constant_(layer.bias, -30)
    return layer


def pixel_by_pixel():
    return nn.Conv2d(3, 1, 1)

"""Small networks for agents. Those in stored/ name `small` by this path."""

from torch import nn


def small(channels):
    return nn.Sequential(nn.Conv2d(channels, 2, 4, 4), nn.Flatten())

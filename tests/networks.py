"""Small networks for agents. Those in stored/ name `small` by this path."""

import torch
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


class OfGroups(nn.Module):
    """Two logits for (B, N, 1, H, W) images, which depend on each image's pixels and on its place."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(2, 2)

    def forward(self, images, mask):
        places = torch.arange(1, images.shape[1] + 1)
        sums = (images[..., 0].mean((2, 3)) + 1) * mask
        return self.head(torch.stack([(sums * places).sum(1), sums.sum(1)], dim=1) / 9)


class OfVolumes(OfGroups):
    """The same for (B, 1, N, H, W)."""

    def forward(self, images, mask):
        return super().forward(images.transpose(1, 2), mask)

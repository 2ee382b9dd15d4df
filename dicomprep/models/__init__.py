"""Pretrained ResNets, and checkpoints that carry their preprocessing."""

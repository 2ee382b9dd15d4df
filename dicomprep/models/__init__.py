"""Pretrained networks, and checkpoints that carry their preprocessing."""

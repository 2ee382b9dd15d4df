"""Planes, stacks and the index in formats that other programs read."""

"""Packed caches, and reading them as a stream."""

"""Pickled transforms name `Recycler` by this path."""

from dicomprep.engine.recycling import Recycler

__all__ = ["Recycler"]

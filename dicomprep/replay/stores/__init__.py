"""Where a buffer keeps its observations: as planes, or as views of a cache."""

from dicomprep.replay.stores.views import ViewStore  # pickled environments of version 0.1 name it by this path

__all__ = ["ViewStore"]

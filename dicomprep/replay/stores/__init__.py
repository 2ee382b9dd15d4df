"""Where a buffer keeps its observations: as planes, or as views of a cache."""

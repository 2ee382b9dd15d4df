"""Annotations for the rows of a cache, and splits of those rows."""

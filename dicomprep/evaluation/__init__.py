"""Judging a classifier or a segmenter on labelled rows."""

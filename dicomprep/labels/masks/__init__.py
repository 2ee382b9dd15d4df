"""Masks: their storage, and one reader for each kind of file that annotators make."""

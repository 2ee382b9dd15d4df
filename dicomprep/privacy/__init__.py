"""Erasing patients from a cache, and copies of it that name nobody."""

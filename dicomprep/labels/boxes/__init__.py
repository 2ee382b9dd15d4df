"""Boxes: their storage, and reading them from tables and COCO files."""

"""The cache on disk: its format, writer and reader."""

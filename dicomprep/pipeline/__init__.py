"""An ingest: the run, its file table, and the workers that convert files."""

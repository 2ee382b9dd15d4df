"""An ingest run: what to read, what to record, and the report."""

"""Experience replay over planes or views, and its adapters."""

"""`scope="series"`: one range for each stack, which takes a look at all its files before any is rendered."""

"""Reading the next slice of a series by what it has in common with the last."""

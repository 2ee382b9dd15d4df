"""Labels, boxes and masks for the rows of a cache, and the matcher that says which rows they belong to."""

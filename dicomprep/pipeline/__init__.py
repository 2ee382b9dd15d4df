"""From sources to a cache: listing, workers, bookkeeping and reports."""

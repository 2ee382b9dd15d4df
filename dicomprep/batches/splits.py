"""Released programs name these by this path."""

from dicomprep.labels.splits import kfold, split

__all__ = ["kfold", "split"]

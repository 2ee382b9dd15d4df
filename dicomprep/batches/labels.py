"""Released programs and pickles name these by this path."""

from dicomprep.labels.join import Labels, join_labels

__all__ = ["Labels", "join_labels"]

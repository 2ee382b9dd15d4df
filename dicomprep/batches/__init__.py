"""From a cache to model input: the transform, loading, labels and splits."""

"""From a cache to model input: the transform, augmentation, the loader and its samplers."""

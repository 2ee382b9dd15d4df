"""What one sample of a loader is: a row, slices through a stack, a group of images, or a 3D patch."""

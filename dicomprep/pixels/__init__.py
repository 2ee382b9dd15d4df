"""From a frame to a plane: tone curves, geometry and the CPU kernels."""

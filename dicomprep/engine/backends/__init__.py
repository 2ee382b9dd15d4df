"""The back ends that carry a plan out, one in each file."""

"""From the bytes of a file to its frames and their description."""

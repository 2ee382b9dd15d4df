"""The renderer: a plane source and a plan in, a batch out. docs/architecture.md explains it."""

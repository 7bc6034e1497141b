"""Tunes kernels and whole graphs, by search and measurement, and validates the records."""

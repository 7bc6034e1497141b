"""Turns graphs into graphs: simplifies them, folds scales into weights, and fuses."""

"""Decides where each node runs, and which algorithm and layouts each kernel has."""

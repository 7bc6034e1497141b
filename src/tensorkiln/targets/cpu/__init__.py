"""Holds the algorithms for CPUs, which know a processor only through `Machine`."""

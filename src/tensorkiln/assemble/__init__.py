"""Turns workloads into object code, with the kernel cache and the worker processes."""

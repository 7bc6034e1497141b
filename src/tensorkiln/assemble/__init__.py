"""Turns workloads into object code: the kernel cache and the worker processes."""

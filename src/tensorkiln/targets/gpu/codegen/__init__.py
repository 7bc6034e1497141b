"""Prints the loop IR as OpenCL C or CUDA C."""

"""The loop IR as OpenCL C or CUDA C."""

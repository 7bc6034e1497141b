"""Runs packages on NVIDIA GPUs, through the driver API."""

"""Holds the algorithms and the emitter for GPUs, which know a device only through `Gpu`."""

"""Holds the algorithm and the emitter for VTA, which know the hardware only through `Vta`."""

"""The algorithm and the emitter for VTA know the hardware only through `Vta`."""

"""The algorithm for VTA. It knows the hardware only through `Vta`."""

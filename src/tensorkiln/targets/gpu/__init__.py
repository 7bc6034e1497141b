"""The algorithms and the emitter for GPUs know a device only through `Gpu`."""

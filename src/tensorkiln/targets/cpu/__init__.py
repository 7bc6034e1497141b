"""The algorithms for CPUs know a processor only through `Machine`."""

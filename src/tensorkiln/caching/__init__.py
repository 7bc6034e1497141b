"""Lets a second compile of the same model load the first one's package.

Nothing here imports `onnx` or the compiler until something is missing from the cache.
"""

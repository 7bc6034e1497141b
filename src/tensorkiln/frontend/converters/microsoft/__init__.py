"""Takes ONNX Runtime's own operators apart into the standard ones that they stand for."""

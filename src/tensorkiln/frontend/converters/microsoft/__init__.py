"""ONNX Runtime's own operators, taken apart into the standard ones that they stand for."""

"""Loads packages and runs them. Imports neither the compiler nor `onnx`."""

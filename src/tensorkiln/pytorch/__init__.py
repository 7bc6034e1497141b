"""Compiles PyTorch's graphs, by way of its ONNX exporter. Only these modules import torch."""

"""Offloads convolutions to cuDNN and matrix products to cuBLASLt: docs/cuda-libraries.md."""

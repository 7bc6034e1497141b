"""Converts ONNX models to graphs. Protobuf stops here."""

from tensorkiln.frontend.dependence import NeedsSpecialisingError
from tensorkiln.frontend.importer import read_model

__all__ = ["NeedsSpecialisingError", "read_model"]

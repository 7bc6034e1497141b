"""ONNX to graph. Protobuf stops here."""

from tensorkiln.frontend.dependence import NeedsSpecialisingError
from tensorkiln.frontend.importer import import_model

__all__ = ["NeedsSpecialisingError", "import_model"]

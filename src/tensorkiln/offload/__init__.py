"""Exports the public interface by which a library takes over parts of a model: docs/offload.md."""

from tensorkiln.graph.pattern import Pattern, anything, constant, op
from tensorkiln.offload.interface import Backend, Code, Match, Region, Tensor
from tensorkiln.runtime.manifest import SharedLibrary

__all__ = [
    "Backend",
    "Code",
    "Match",
    "Pattern",
    "Region",
    "SharedLibrary",
    "Tensor",
    "anything",
    "constant",
    "op",
]

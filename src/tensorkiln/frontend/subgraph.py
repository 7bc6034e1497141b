"""What a converter is given for an attribute that is a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnx import TypeProto

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.items import Item, describe
from tensorkiln.graph.ir import Value


@dataclass(frozen=True)
class Subgraph:
    name: str
    input_count: int
    declared_outputs: Sequence[TypeProto]
    build: Callable[[OnnxBuilder, Sequence[Item]], list[Item]]
    """Adds its nodes to the node's own builder or to a descendant, as often as it is called."""

    def expect(self, inputs: int, outputs: int) -> None:
        if (self.input_count, len(self.declared_outputs)) != (inputs, outputs):
            raise ModelError(
                f"{self.name} must have {inputs} input(s) and {outputs} output(s), but has "
                f"{self.input_count} and {len(self.declared_outputs)}"
            )


def tensors(items: Sequence[Item], what: str) -> list[Value]:
    for item in items:
        if not isinstance(item, Value):
            raise ModelError(f"{what} must be a tensor, but is {describe(item)}")
    return [item for item in items if isinstance(item, Value)]

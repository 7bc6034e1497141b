"""Defines what a converter is given for an attribute that is a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.items import Item, OpenRank, describe
from tensorkiln.frontend.onnx_core import TypeProto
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


def tensor_of(b: OnnxBuilder, item: Item, what: str) -> Value:
    """Returns a subgraph's result that has to be a tensor of one rank."""
    if isinstance(item, OpenRank):
        return item.candidates[int(b.fixed_array(item.choice, f"the rank of {what}"))]
    if not isinstance(item, Value):
        raise ModelError(f"{what} must be a tensor, but is {describe(item)}")
    return item


def tensors(b: OnnxBuilder, items: Sequence[Item], what: str) -> list[Value]:
    return [tensor_of(b, item, what) for item in items]

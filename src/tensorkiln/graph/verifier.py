"""Checks the invariants that hold between any two passes."""

from __future__ import annotations

from collections.abc import Collection

from tensorkiln.base.errors import InternalError, ModelError
from tensorkiln.graph.inference import infer
from tensorkiln.graph.ir import Graph, Node, TensorType, Value, indices_in
from tensorkiln.graph.operator import Kind
from tensorkiln.ir.index import Symbol


def verify(graph: Graph, outer_symbols: Collection[Symbol] = ()) -> None:
    """Checks that values and symbols are defined once and before use, and that types are right.

    The right types are those that the operators give.
    """
    values = set(graph.inputs)
    symbols = set(outer_symbols)
    symbols.update(d for value in graph.inputs for d in value.shape if isinstance(d, Symbol))

    def check_defined(value: Value, user: object) -> None:
        if value.data is None and value not in values:
            raise InternalError(f"{user} reads {value}, which nothing before it defines")
        if value.data is not None and (value.data.shape, value.data.dtype) != (
            value.shape,
            value.dtype.numpy,
        ):
            raise InternalError(f"{user} reads {value}, whose data has another type")

    for node in graph.nodes:
        for value in node.inputs:
            check_defined(value, node)
        symbols.update(node.defined_symbols)  # A loop's body sees them too.
        for subgraph in node.subgraphs:
            verify(subgraph, symbols)
        mentioned = (*node.attributes.values(), *(value.shape for value in node.outputs))
        for index in indices_in(mentioned):
            if not index.variables <= symbols:
                raise InternalError(f"{node} uses {index} before its symbols are bound")
        if any(value.node is not node or value in values for value in node.outputs):
            raise InternalError(f"{node} does not own its results")
        values.update(node.outputs)
        if node.op.kind is not Kind.HOST:
            _check_types(node)
    for value in graph.outputs:
        check_defined(value, "the graph's result")


def _check_types(node: Node) -> None:
    try:
        expected = infer(node.op, [value.type for value in node.inputs], node.attributes).types
    except ModelError as error:
        raise InternalError(f"{node} is ill-typed: {error}") from error
    found = tuple(TensorType(value.dtype, value.shape) for value in node.outputs)
    if found != expected:
        raise InternalError(f"{node} has types {found}, but its operator gives {expected}")

"""Builds the subgraphs of If, Loop, Scan and SequenceMap, with the types that engines insist on."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support.models import node

_CODES = {"f": TensorProto.FLOAT, "i": TensorProto.INT64, "b": TensorProto.BOOL}


def declare(spelling):
    """`x` is a float tensor, `x:i` int64 and `x:b` bool. `x:s` is a sequence and `x:o` optional."""
    name, _, kind = spelling.partition(":")
    tensor = helper.make_tensor_type_proto(_CODES.get(kind, TensorProto.FLOAT), None)
    wrap = {"s": helper.make_sequence_type_proto, "o": helper.make_optional_type_proto}
    return helper.make_value_info(name, wrap[kind](tensor) if kind in wrap else tensor)


def subgraph(nodes, inputs, outputs, **constants):
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()]
    inputs, outputs = (list(map(declare, names.split())) for names in (inputs, outputs))
    return helper.make_graph(nodes, "body", inputs, outputs, stored)


def branch(condition, outputs, then, otherwise):
    return node("If", [condition], outputs, name="if", then_branch=then, else_branch=otherwise)


def loop(inputs, outputs, nodes, carried, results, prefix="", **constants):
    """The body has `i` and `go`. It goes on unless `nodes` define `more`."""
    i, go, more = (prefix + name for name in ("i", "go", "more"))
    if not any(more in each.output for each in nodes):
        nodes = [*nodes, node("Identity", [go], [more])]
    body = subgraph(nodes, f"{i}:i {go}:b {carried}", f"{more}:b {results}", **constants)
    for scalar in body.input[:2]:
        scalar.type.tensor_type.shape.SetInParent()
    return node("Loop", inputs, outputs, name=f"{prefix}loop", body=body)

"""Turns the layers of a statically quantised (QDQ) model into integer ones.

Such a model dequantises the operands of each layer and computes in floats. The sums are taken in
int32 instead, exactly, and scaled once afterwards, where fusion joins them to the next quantise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, INT8, INT32, UINT8
from tensorkiln.graph.inference import infer
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import Pattern, anything, constant, op, scalar_of
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import high
from tensorkiln.passes.fold_scales import is_moderate
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_FOLDING: list[Rule] = []
_MOST_TERMS = int(INT32.highest) // (255 * 255)

_CODES = op("dequantise", anything("x"), constant("scale"), constant("zero"))
_WEIGHTS = op("dequantise", constant("w"), constant("w_scale"), constant("w_zero"))


def integer_layers(graph: Graph) -> Graph:
    if not any(
        node.op.name.startswith(("dequantise", "integer_")) or node.subgraphs
        for node in graph.nodes
    ):
        return graph
    return rewrite(rewrite(graph, RULES), _FOLDING)


def _uniform(b: Rewriting, parameter: Value) -> Value:
    """A constant whose elements are all equal, as a scalar."""
    data = parameter.data
    is_uniform = data is not None and data.size > 0 and bool((data == data.flat[0]).all())
    return b.constant(np.asarray(data.flat[0])) if data is not None and is_uniform else parameter


def _is_per_tensor(scale: Value, zero: Value) -> bool:
    factor = scalar_of(scale)
    return factor is not None and 0 < factor < np.inf and zero.size == 1


@rule(RULES, op("conv matmul", _CODES, _WEIGHTS))
def integer_layer(
    b: Rewriting,
    result: Value,
    x: Value,
    scale: Value,
    zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
) -> Value | None:
    assert result.node
    is_conv = result.node.op.name == "conv"
    axis = 0 if is_conv else w.rank - 1
    if {x.dtype, w.dtype} - {INT8, UINT8} or result.dtype is not FLOAT32 or 0 in w.shape:
        return None
    if not _is_per_tensor(scale, zero) or (not is_conv and w.rank != 2):
        return None
    if (x.shape, w.shape) != tuple(operand.shape for operand in result.node.inputs):
        return None
    for parameter in (w_scale, w_zero):
        aligned = (1,) * (w.rank - parameter.rank) + parameter.shape
        if aligned[axis] != parameter.size:
            return None
    if high(w.size // w.shape[axis]) > _MOST_TERMS or not (
        is_moderate(scale) and is_moderate(w_scale)
    ):
        return None
    zeros = _uniform(b, zero), w_zero
    sums = b.apply(f"integer_{result.node.op}", x, w, *zeros, **result.node.attributes)
    channels = (w_scale.size, *[1] * (result.rank - 2 if is_conv else 0))
    factor = b.apply("mul", b.apply("reshape", w_scale, shape=channels), _uniform(b, scale))
    return b.apply("mul", b.apply("cast", sums, to=FLOAT32), factor)


@rule(
    RULES, op("integer_conv integer_matmul", *map(anything, ("x", "w", "zero")), constant("w_zero"))
)
def one_zero_point(
    b: Rewriting, result: Value, x: Value, w: Value, zero: Value, w_zero: Value
) -> Value | None:
    """As a scalar it is part of the workload, which tells a schedule that weights are symmetric."""
    assert result.node
    scalar = _uniform(b, w_zero)
    return (
        None
        if scalar is w_zero
        else b.apply(result.node.op, x, w, zero, scalar, **result.node.attributes)
    )


@rule(RULES, op("reshape transpose slice pool", _CODES))
def codes_first(b: Rewriting, result: Value, x: Value, scale: Value, zero: Value) -> Value | None:
    """Moving codes, or taking their maximum, commutes with giving them their values."""
    assert result.node
    node, parameters = result.node, [scale, zero]
    if x.shape != node.inputs[0].shape or x.dtype not in (INT8, UINT8):
        return None
    if node.op.name == "pool" and not always_sees_an_element(node.attributes):
        return None
    if _is_per_tensor(scale, zero):
        parameters = [_uniform(b, parameter) for parameter in parameters]
    elif node.op.name == "transpose":
        ranked = (
            b.apply("reshape", p, shape=(1,) * (x.rank - p.rank) + p.shape) for p in parameters
        )
        parameters = [b.apply(node.op, parameter, **node.attributes) for parameter in ranked]
    else:
        return None
    return b.apply("dequantise", b.apply(node.op, x, **node.attributes), *parameters)


def always_sees_an_element(pool: Mapping[str, Any]) -> bool:
    """A window over nothing but padding gives minus infinity, which no code stands for."""
    sides = zip(pool["size"] * 2, pool["before"] + pool["after"], strict=True)
    is_dense = pool["op"] == "max" and set(pool["dilations"]) == {1}
    return is_dense and all(high(width - size) < 0 for size, width in sides)


@rule(RULES, op("quantise", _CODES, constant("new_scale"), constant("new_zero")))
def same_codes(
    b: Rewriting,
    result: Value,
    x: Value,
    scale: Value,
    zero: Value,
    new_scale: Value,
    new_zero: Value,
) -> Value | None:
    same = (scalar_of(scale), scalar_of(zero)) == (scalar_of(new_scale), scalar_of(new_zero))
    is_exact = x.dtype in (INT8, UINT8) and scale.dtype is FLOAT32 and _is_per_tensor(scale, zero)
    return x if same and is_exact and 1e-30 < (scalar_of(scale) or 0) < 1e30 else None


_CONSTANT: Pattern = op("dequantise", constant(), constant(), constant())


@rule(_FOLDING, _CONSTANT)
def folded(b: Rewriting, result: Value) -> Value:
    """What no integer layer has claimed is an ordinary constant."""
    assert result.node
    inputs = result.node.inputs
    inferred = infer(result.node.op, [value.type for value in inputs], {})
    arrays = {
        t: x.data for t, x in zip(inferred.operands, inputs, strict=True) if x.data is not None
    }
    return b.constant(evaluate(inferred.results, arrays)[0])

"""Turns the layers of a statically quantised (QDQ) model into integer ones.

Such a model dequantises the operands of each layer and computes in floats. The sums are taken in
int32 instead, exactly, and scaled once afterwards, where fusion joins them to the next quantise.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.base.dtypes import FLOAT32, INT8, INT32, UINT8
from tensorkiln.graph.encoding import is_dequantised_constant
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.pattern import anything, constant, matches, op, scalar_of
from tensorkiln.ir.index import high
from tensorkiln.passes.fold_scales import is_moderate
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_DECODING: list[Rule] = []
_WIDEST_CODE = 255
_MOST_TERMS = int(INT32.highest) // _WIDEST_CODE**2
_EXACT_IN_FLOAT32 = 1 << 24
_LONGEST_CHAIN = 24
"""The most nodes between the two products of attention. Fusion would not join many more."""

_CODES = op("dequantise", anything("x"), constant("scale"), constant("zero"))
_WEIGHTS = op("dequantise", constant("w"), constant("w_scale"), constant("w_zero"))


def integer_layers(graph: Graph) -> Graph:
    if not any(
        node.op.name.startswith(("dequantise", "integer_")) or node.subgraphs
        for node in graph.nodes
    ):
        return graph
    return rewrite(rewrite(graph, RULES), _DECODING)


def _uniform(b: Rewriting, parameter: Value) -> Value:
    """Returns a constant whose elements are all equal as a scalar, and any other value as it is."""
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
    """Makes the weights' zero point a scalar if all its elements are equal.

    As a scalar it is part of the workload, which tells a schedule that weights are symmetric.
    """
    assert result.node
    scalar = _uniform(b, w_zero)
    return (
        None
        if scalar is w_zero
        else b.apply(result.node.op, x, w, zero, scalar, **result.node.attributes)
    )


@rule(RULES, op("reshape transpose slice pool", _CODES))
def codes_first(b: Rewriting, result: Value, x: Value, scale: Value, zero: Value) -> Value | None:
    """Moves codes, or takes their maximum, before giving them their values, as the two commute."""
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
    """Says whether this is an undilated max pool whose every window has an element of the input.

    A window over nothing but padding gives minus infinity, which no code stands for.
    """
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


_OPERANDS = [anything(name) for name in ("x", "w", "zero", "w_zero")]
_INTEGER_SUMS = op("cast", op("integer_matmul", *_OPERANDS))
_SOFTMAX = op("softmax", anything())
_ATTENTION_WEIGHTS = op(
    "quantise", _SOFTMAX | _SOFTMAX * constant("steps"), constant("scale"), constant("zero")
).named("x")


@rule(
    RULES,
    op("cast", op("integer_matmul", _ATTENTION_WEIGHTS, *_OPERANDS[1:])),
)
def attention_in_floats(
    b: Rewriting,
    result: Value,
    x: Value,
    w: Value,
    zero: Value,
    w_zero: Value,
    scale: Value,
    steps: Value | None = None,
) -> Value | None:
    """Computes the integer products of attention in floats.

    Attention is one kernel only in floats, which hold its sums of codes exactly.
    """
    step, factor = scalar_of(scale), scalar_of(steps) if steps else 1
    if not step or factor is None or result.dtype is not FLOAT32 or w.data is not None:
        return None
    # The weights of a row sum to 1, and rounding at most doubles each.
    if not 2 * abs(factor / step) * _WIDEST_CODE < _EXACT_IN_FLOAT32:
        return None
    weights = _from_float_scores(b, x, _LONGEST_CHAIN)
    return weights and _float_sums(b, result, weights, w, zero, w_zero)


def _from_float_scores(b: Rewriting, value: Value, reach: int) -> Value | None:
    """Computes `value` again, with the integer product that it alone comes from in floats."""
    node = value.node
    if node is None or reach == 0 or b.is_shared(value):
        return None
    for found in matches(_INTEGER_SUMS, value):
        is_exact = high(found["x"].shape[-1]) * _WIDEST_CODE**2 < _EXACT_IN_FLOAT32
        return _float_sums(b, value, **found) if is_exact and value.dtype is FLOAT32 else None
    is_last_axis = node.attributes.get("axes") == (value.rank - 1,)
    if node.op.kind is Kind.ELEMENTWISE or (node.op.name == "softmax" and is_last_axis):
        for position, operand in enumerate(node.inputs):
            if operand.shape == value.shape and (new := _from_float_scores(b, operand, reach - 1)):
                b.absorb(node)
                operands = (*node.inputs[:position], new, *node.inputs[position + 1 :])
                return b.apply(node.op, *operands, **node.attributes)
    return None


def _float_sums(b: Rewriting, sums: Value, x: Value, w: Value, zero: Value, w_zero: Value) -> Value:
    assert sums.node
    b.absorb(sums.node)
    one = b.constant(1, FLOAT32)
    centred = (b.apply("dequantise", q, one, offset) for q, offset in ((x, zero), (w, w_zero)))
    return b.apply("matmul", *centred)


@rule(_DECODING, op("dequantise", anything(), anything(), anything()))
def stored_codes(b: Rewriting, result: Value) -> Value | None:
    """Leaves constant codes that no integer layer has claimed for their readers to decode."""
    assert result.node
    if not is_dequantised_constant(result):
        return None
    return b.apply("decode", *result.node.inputs, by="dequantise")

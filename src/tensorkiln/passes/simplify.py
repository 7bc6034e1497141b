"""Applies algebra that keeps every result as it was, on NaN, infinity and wrapping integers too."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from tensorkiln.graph.folding import known_elements
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import Pattern, anything, constant, number, op, scalar_of
from tensorkiln.ir.index import replaced
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_X = anything("x")
_LONGEST_RUN = 1 << 16


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, RULES)


def attributes_of(value: Value) -> Mapping[str, Any]:
    assert value.node
    return value.node.attributes


@rule(RULES, op("reshape broadcast cast concat", _X))
@rule(RULES, op("mul div pow", _X, number(1)))
@rule(RULES, op("neg", op("neg", _X)))
@rule(RULES, op("not", op("not", _X)))
def unchanged(b: Rewriting, result: Value, x: Value) -> Value:
    """Returns the operand, which the driver takes only if the type is the same too."""
    return x


@rule(RULES, op("add sub", _X, number(0).named("zero")))
def plus_zero(b: Rewriting, result: Value, x: Value, zero: Value) -> Value | None:
    """Drops the addition or subtraction of a zero where that changes nothing.

    Adding 0.0 is not nothing: it turns -0.0 into 0.0, which a division can tell apart.
    """
    assert zero.data is not None
    is_negative = math.copysign(1, zero.data.item()) < 0
    return x if not x.dtype.is_float or is_negative == bool(result.producer("add")) else None


@rule(RULES, op("slice", _X))
def whole_slice(b: Rewriting, result: Value, x: Value) -> Value | None:
    attributes = attributes_of(result)
    return x if set(attributes["starts"]) <= {0} and set(attributes["steps"]) <= {1} else None


@rule(RULES, op("transpose", _X))
def transposes(b: Rewriting, result: Value, x: Value) -> Value | None:
    order = attributes_of(result)["order"]
    if first := x.producer("transpose"):
        joined = tuple(first.attributes["order"][axis] for axis in order)
        return b.apply("transpose", first.inputs[0], order=joined)
    return x if list(order) == sorted(order) else None


@rule(RULES, op("reshape", op("reshape", _X)))
def reshapes(b: Rewriting, result: Value, x: Value) -> Value:
    return b.apply("reshape", x, shape=result.shape)


@rule(RULES, op("pow", _X, number(2)))
def square(b: Rewriting, result: Value, x: Value) -> Value:
    return b.apply("mul", x, x)


@rule(RULES, op("pow", _X, number(3)))
def cube(b: Rewriting, result: Value, x: Value) -> Value:
    return b.apply("mul", b.apply("mul", x, x), x)


@rule(RULES, op("div", _X, constant("divisor")))
def exact_reciprocal(b: Rewriting, result: Value, x: Value, divisor: Value) -> Value | None:
    by = scalar_of(divisor)
    if by is None or not x.dtype.is_float or abs(math.frexp(by)[0]) != 0.5:
        return None
    return b.apply("mul", x, b.apply("div", 1, divisor)) if 2**-14 <= abs(by) <= 2**14 else None


@rule(RULES, op("gather", _X, constant("positions")))
def consecutive_gather(b: Rewriting, result: Value, x: Value, positions: Value) -> Value | None:
    axis = attributes_of(result)["axis"]
    count, extent = positions.size, x.shape[axis]
    if not isinstance(count, int) or not isinstance(extent, int) or not 0 < count <= _LONGEST_RUN:
        return None
    run = known_elements(positions)
    if not run or not isinstance(run[0], int) or run != list(range(run[0], run[0] + count)):
        return None
    start = run[0] + extent if run[0] + count <= 0 else run[0]
    if not 0 <= start <= extent - count:
        return None
    starts, shape = replaced((0,) * x.rank, axis, start), replaced(x.shape, axis, count)
    part = b.apply("slice", x, starts=starts, steps=(1,) * x.rank, shape=shape)
    return b.apply("reshape", part, shape=result.shape)


_ZERO_PADDED: Pattern = op("pad", _X, number(0)).named("padded")


@rule(RULES, op("conv", _ZERO_PADDED, anything("w")))
def pad_into_conv(b: Rewriting, result: Value, x: Value, padded: Value, w: Value) -> Value | None:
    pads, attributes = attributes_of(padded), dict(attributes_of(result))
    for side in ("before", "after"):
        widths = pads[side]
        if widths[:2] != (0, 0) or not all(isinstance(n, int) and n >= 0 for n in widths):
            return None
        attributes[side] = tuple(m + n for m, n in zip(attributes[side], widths[2:], strict=True))
    return b.apply("conv", x, w, **attributes)


_DENSE = op("matmul", _X, anything("w")).named("product")


@rule(RULES, op("reshape", _DENSE | (_DENSE + constant("bias")).named("biased")))
def rows_before_product(
    b: Rewriting,
    result: Value,
    x: Value,
    w: Value,
    product: Value,
    bias: Value | None = None,
    biased: Value | None = None,
) -> Value | None:
    """Moves a reshape of a product's rows to before the product.

    Exporters flatten rows for Gemm and restore them after it, in the way of its epilogue.
    """
    if w.rank != 2 or result.rank < 2 or result.shape[-1] != product.shape[-1]:
        return None
    if result.size != product.size or not isinstance(result.shape[-1], int) or not result.shape[-1]:
        return None
    if b.is_shared(product) or (biased and b.is_shared(biased)) or (bias and bias.rank > 1):
        return None
    assert product.node
    b.absorb(product.node)
    rows = b.apply("reshape", x, shape=(*result.shape[:-1], x.shape[-1]))
    moved = b.apply("matmul", rows, w)
    return b.apply("add", moved, bias) if bias else moved

"""Defines operators on quantised tensors, where a code `q` stands for `(q - zero) * scale`.

Scales and zero points broadcast against the tensor that they describe.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from tensorkiln.base.dtypes import FLOAT32, INT32, UINT8
from tensorkiln.graph.operator import Kind, Requirement, operator
from tensorkiln.ir.expr import Expr, call, cast, const, select
from tensorkiln.ir.tensor import MAX, MIN, Tensor, compute, jointly, reduce_tuple
from tensorkiln.ops.elementwise import broadcast_indices, elementwise
from tensorkiln.ops.matmul import matmul
from tensorkiln.ops.window import conv

_EXTREMES = jointly(MIN, MAX)


def _quantise(x: Expr, scale: Expr, zero: Expr) -> Expr:
    """Quantises to the integer type of `zero`.

    Every sum that is not saturated is exact in float32.
    """
    code = call("round", cast(x / scale, FLOAT32)) + cast(zero, FLOAT32)
    if zero.dtype.bits < 8:  # A cast to a wider type saturates by itself.
        code = call("min", call("max", code, zero.dtype.lowest), zero.dtype.highest)
    return cast(code, zero.dtype)


def _centred(q: Expr, zero: Expr) -> Expr:
    wide = FLOAT32 if q.dtype.is_float else INT32
    return cast(q, wide) - cast(zero, wide)


def _dequantise(q: Expr, scale: Expr, zero: Expr) -> Expr:
    return cast(_centred(q, zero), scale.dtype) * scale


quantise = elementwise("quantise", _quantise)
# Folded, it would hide from the passes that a layer's weights are integers.
dequantise = elementwise("dequantise", _dequantise, folds=False)


@operator(Kind.REDUCTION)
def quantisation_parameters(x: Tensor) -> tuple[Tensor, Tensor]:
    """Finds the scale and the zero point with which uint8 codes span both `x` and zero."""
    lowest, highest = reduce_tuple("extremes", (1,), x.shape, lambda i, k: [x[k]] * 2, _EXTREMES)
    least, most = call("min", lowest[0], 0), call("max", highest[0], 0)
    span = most - least
    step = select(span.equal(0), 1, span / UINT8.highest)
    zero = _quantise(-least, step, const(0, UINT8))
    return compute("scale", (), lambda i: step), compute("zero", (), lambda i: zero)


def centred(name: str, q: Tensor, zero: Tensor) -> Tensor:
    """Returns `q` less its zero point, as int32."""
    return compute(name, q.shape, lambda i: _centred(q[i], zero[broadcast_indices(zero.shape, i)]))


def _conformable(a: Tensor, b: Tensor, *zeros: Tensor) -> Iterable[Requirement]:
    assert matmul.requirements
    return matmul.requirements(a, b)


@operator(Kind.ANCHOR, requirements=_conformable)
def integer_matmul(a: Tensor, b: Tensor, a_zero: Tensor, b_zero: Tensor) -> Any:
    """Computes `matmul` of 8-bit operands less their zero points, in int32."""
    return matmul.compute(centred("left", a, a_zero), centred("right", b, b_zero))


def _convolvable(x: Tensor, w: Tensor, *zeros: Tensor, **attributes: Any) -> Iterable[Requirement]:
    assert conv.requirements
    return conv.requirements(x, w, **attributes)


@operator(Kind.ANCHOR, requirements=_convolvable)
def integer_conv(x: Tensor, w: Tensor, x_zero: Tensor, w_zero: Tensor, **attributes: Any) -> Any:
    """Computes `conv` of 8-bit operands less their zero points, in int32.

    It has the attributes of `conv`. Padding counts as the zero point.
    """
    image, filters = centred("image", x, x_zero), centred("filters", w, w_zero)
    return conv.compute(image, filters, **attributes)

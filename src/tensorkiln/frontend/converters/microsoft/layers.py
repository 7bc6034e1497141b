"""Converts products and convolutions with transposes, sums and activations fused in."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_rank
from tensorkiln.frontend.converters.matmul import gemm_7, matmul
from tensorkiln.frontend.converters.microsoft.activation import activated, fast_gelu, parameters_of
from tensorkiln.frontend.converters.microsoft.common import (
    as_channels_first,
    as_channels_last,
    microsoft,
    plus,
)
from tensorkiln.frontend.converters.window import conv
from tensorkiln.graph.ir import Value


def _transposed(b: OnnxBuilder, x: Value, what: str, matrix: int, batch: int) -> Value:
    """Transposes an operand as its `matrix` and `batch` flags ask.

    With `batch`, the first axis holds the matrix's rows. A vector is its own transpose.
    """
    order = list(range(x.rank))
    if batch:
        expect_rank(x, f"with transBatch{what}, {what}", 3, or_more=True)
        order = [*order[1:-1], 0, order[-1]]
    return b.transpose(x, order[:-2] + order[-2:][::-1] if matrix else order)


@microsoft("FusedMatMul")
@microsoft("TransposeMatMul")
def fused_matmul(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    *,
    alpha: float,
    transA: int,
    transB: int,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    x, y = _transposed(b, x, "A", transA, transBatchA), _transposed(b, y, "B", transB, transBatchB)
    return b.scaled(matmul(b, x, y), alpha)


@microsoft("FusedGemm")
def fused_gemm(
    b: OnnxBuilder,
    x: Value,
    y: Value,
    addend: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
    activation: str | None = None,
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    stated = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    given = {name: number for name, number in stated.items() if number is not None}
    names = parameters_of(activation)
    if odd := given.keys() ^ set(names):
        verb = "does not take" if min(odd) in given else "needs"
        raise ModelError(f"the activation {activation} {verb} activation_{min(odd)}")
    result = gemm_7(b, x, y, addend, alpha=alpha, beta=beta, transA=transA, transB=transB)
    return activated(b, result, activation, [given[name] for name in names])


@microsoft("GemmFastGelu")
def gemm_fast_gelu(b: OnnxBuilder, x: Value, w: Value, bias: Value | None = None) -> Value:
    return fast_gelu(b, matmul(b, x, w), bias)


@microsoft("FusedConv", passes_on=[conv])
def fused_conv(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str | None = None,
    activation_params: Sequence[float] = (),
    **window: Any,
) -> Value:
    summed = plus(b, conv(b, x, w, bias, **window), addend, "Z")
    return activated(b, summed, activation, activation_params)


@microsoft("NhwcFusedConv", passes_on=[fused_conv, conv])
def nhwc_fused_conv(
    b: OnnxBuilder,
    x: Value,
    w: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    **attributes: Any,
) -> Value:
    x, addend = as_channels_first(b, x), addend and as_channels_first(b, addend)
    return as_channels_last(b, fused_conv(b, x, w, bias, addend, **attributes))


@microsoft("NhwcConv", passes_on=[conv])
def nhwc_conv(
    b: OnnxBuilder, x: Value, w: Value, bias: Value | None = None, **window: Any
) -> Value:
    """Converts NhwcConv, whose weights too have their channels last, unlike NhwcFusedConv's."""
    expect_rank(w, "the weight", x.rank)
    x, w = as_channels_first(b, x), as_channels_first(b, w)
    return as_channels_last(b, conv(b, x, w, bias, **window))

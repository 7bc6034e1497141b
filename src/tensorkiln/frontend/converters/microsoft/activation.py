"""Converts activations with a bias or a gate, and those that a fused layer's attribute names."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.converters import activation
from tensorkiln.frontend.converters.microsoft.common import microsoft, plus, refuse
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal


@microsoft("Gelu")
@microsoft("BiasGelu")
def bias_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return activation.gelu(b, plus(b, x, bias), approximate="none")


@microsoft("FastGelu")
def fast_gelu(b: OnnxBuilder, x: Value, bias: Value | None = None) -> Value:
    return activation.gelu(b, plus(b, x, bias), approximate="tanh")


@microsoft("QuickGelu")
def quick_gelu(b: OnnxBuilder, x: Value, *, alpha: float) -> Value:
    return b.apply("mul", x, b.apply("sigmoid", b.scaled(x, alpha)))


def silu(b: OnnxBuilder, x: Value) -> Value:
    return quick_gelu(b, x, alpha=1)


@microsoft("ScaledSiLU")
def scaled_silu(b: OnnxBuilder, x: Value, scale: Value | None = None, *, alpha: float) -> Value:
    if scale is None:
        return silu(b, b.scaled(x, alpha))
    return silu(b, b.apply("mul", x, b.cast(b.scalar(scale, "scale"), x.dtype)))


@microsoft("BiasSplitGelu")
def bias_split_gelu(b: OnnxBuilder, x: Value, bias: Value) -> Value:
    expect_rank(x, "the input", 1, or_more=True)
    x, half = plus(b, x, bias), x.shape[-1] // 2
    b.require(equal(2 * half, x.shape[-1], "it cannot halve ", x.shape[-1], " features"))
    kept, gate = (b.slice(x, {x.rank - 1: (start, 1, half)}) for start in (0, half))
    return b.apply("mul", kept, bias_gelu(b, gate))


@microsoft("BiasAdd")
def bias_add(b: OnnxBuilder, x: Value, bias: Value, skip: Value) -> Value:
    return plus(b, plus(b, x, bias), skip, "skip")


@microsoft("GatedAdd")
def gated_add(
    b: OnnxBuilder, x: Value, y: Value, gate: Value, gate_weight: Value | None = None
) -> Value:
    refuse(gate_weight=gate_weight)
    return plus(b, x, b.apply("mul", y, b.fitted(gate, y.shape, "gate")), "Y")


@microsoft("BiasSoftmax")
def bias_softmax(
    b: OnnxBuilder, x: Value, bias: Value, *, axis: int, is_inner_broadcast: int
) -> Value:
    """Converts BiasSoftmax.

    The flag says which rows share a bias, as the shapes of the sum that was fused do too.
    """
    axis, logits = axis_of(axis, x.rank), plus(b, x, bias)
    aligned = (1,) * (x.rank - bias.rank) + bias.shape
    shared = [own == 1 for own, n in zip(aligned[:axis], x.shape, strict=False) if n != 1]
    if shared != sorted(shared, reverse=not is_inner_broadcast):
        raise ModelError(
            f"is_inner_broadcast={is_inner_broadcast} does not fit a bias of {list(bias.shape)} "
            f"for data of {list(x.shape)}"
        )
    return b.apply("softmax", logits, axes=tuple(range(axis, x.rank)))


def _hard_swish(b: OnnxBuilder, x: Value) -> Value:
    return b.apply("mul", x, activation.hard_sigmoid(b, x, alpha=1 / 6, beta=0.5))


def _stretched(
    inner: Callable[[OnnxBuilder, Value], Value],
    b: OnnxBuilder,
    x: Value,
    *,
    alpha: float,
    beta: float,
) -> Value:
    return b.scaled(inner(b, b.scaled(x, beta)), alpha)


def _tanh(b: OnnxBuilder, x: Value) -> Value:
    return b.apply("tanh", x)


_FUSED: dict[str, tuple[Callable[..., Value], tuple[str, ...]]] = {
    "Clip": (activation.clip_6, ("min", "max")),
    "Elu": (activation.elu, ("alpha",)),
    "HardSigmoid": (activation.hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (_hard_swish, ()),
    "LeakyRelu": (activation.leaky_relu, ("alpha",)),
    "ParametricSoftplus": (partial(_stretched, activation.softplus), ("alpha", "beta")),
    "Relu": (activation.relu, ()),
    "ScaledTanh": (partial(_stretched, _tanh), ("alpha", "beta")),
    "Selu": (activation.selu, ("alpha", "gamma")),
    "Sigmoid": (lambda b, x: b.apply("sigmoid", x), ()),
    "Silu": (silu, ()),
    "Softplus": (activation.softplus, ()),
    "Softsign": (lambda b, x: b.apply("div", x, b.apply("add", b.apply("abs", x), 1)), ()),
    "Tanh": (_tanh, ()),
    "ThresholdedRelu": (activation.thresholded_relu, ("alpha",)),
}
"""Each function, and its parameters in the order of `activation_params`."""


def parameters_of(name: str | None) -> tuple[str, ...]:
    if name is None:
        return ()
    expect_one_of(name, "activation", *_FUSED)
    return _FUSED[name][1]


def activated(b: OnnxBuilder, x: Value, name: str | None, parameters: Sequence[float]) -> Value:
    names = parameters_of(name)
    expect_length(parameters, "activation_params", len(names))
    if name is None:
        return x
    return _FUSED[name][0](b, x, **dict(zip(names, parameters, strict=True)))

"""Holds the steps that ONNX Runtime's operators share."""

from __future__ import annotations

from functools import partial

from tensorkiln.base.errors import UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_rank
from tensorkiln.frontend.microsoft_schemas import DOMAIN
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import LIMIT, Index, Shape
from tensorkiln.ops.channels import to_channels_first

microsoft = partial(converter, domain=DOMAIN)


def plus(b: OnnxBuilder, x: Value, addend: Value | None, what: str = "the bias") -> Value:
    return b.apply("add", x, b.fitted(addend, x.shape, what)) if addend else x


def refuse(**options: Value | int | None) -> None:
    """Refuses the first of these inputs and attributes that is given, or is not 0."""
    for name, given in options.items():
        if given:
            raise UnsupportedError(f"{name} is not supported")


def sized(b: OnnxBuilder, x: Value, what: str, shape: Shape) -> Value:
    """Requires that `x` has this shape, and returns it with these very sizes."""
    expect_rank(x, what, len(shape))
    for axis, (have, want) in enumerate(zip(x.shape, shape, strict=True)):
        b.require(equal(have, want, f"axis {axis} of {what} is ", have, " in place of ", want))
    return b.slice(x, {axis: (0, 1, extent) for axis, extent in enumerate(shape)})


def extreme(b: OnnxBuilder, op: str, x: Value) -> Index:
    """Returns the "min" or "max" of some integers as a size, which a requirement can check."""
    found = b.reshape(b.reduce(op, x, range(x.rank)), ())
    # With no elements, the result is the end of the type's range, which no size can hold.
    return b.integers(b.apply("max", b.apply("min", found, LIMIT), -LIMIT), "a bound")[0]


def as_channels_first(b: OnnxBuilder, image: Value, channels_last: int = 1) -> Value:
    expect_rank(image, "the input", 3, or_more=True)
    return b.transpose(image, to_channels_first(image.rank)) if channels_last else image


def as_channels_last(b: OnnxBuilder, image: Value, channels_last: int = 1) -> Value:
    return b.apply("channels_last", image) if channels_last else image

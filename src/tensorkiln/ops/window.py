"""Defines operators that slide a window over the spatial axes of (batch, channel, ...) tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tensorkiln.base.errors import ModelError
from tensorkiln.graph.operator import Kind, Requirement, at_least, equal, operator
from tensorkiln.ir.expr import Expr, Operand
from tensorkiln.ir.index import Index, Shape
from tensorkiln.ir.tensor import REDUCERS, Indices, Tensor, reduce
from tensorkiln.ops.movement import padded


@dataclass(frozen=True)
class Window:
    """Describes a sliding window. Every field has one entry for each spatial axis."""

    size: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> Shape:
        """Returns how many elements the window reaches across."""
        return tuple((n - 1) * step + 1 for n, step in zip(self.size, self.dilations, strict=True))

    def slack(self, x: Tensor) -> list[Index]:
        """Returns how far the window can move along each axis of the padded input."""
        axes = zip(x.shape[2:], self.spans, self.before, self.after, strict=True)
        return [n + a + b - span for n, span, a, b in axes]

    def output_shape(self, x: Tensor) -> Shape:
        return tuple(n // stride + 1 for n, stride in zip(self.slack(x), self.strides, strict=True))

    def padded(self, x: Tensor, fill: Operand) -> Tensor:
        return padded(x, (0, 0, *self.before), (0, 0, *self.after), fill)

    def tap(self, position: Sequence[Index], offset: Sequence[Index]) -> Indices:
        """Returns the position in the padded input of `offset` within the window at `position`."""
        axes = zip(position, self.strides, offset, self.dilations, strict=True)
        return tuple(at * stride + k * dilation for at, stride, k, dilation in axes)

    def requirements(self, x: Tensor, fewest_places: int = 1) -> Iterator[Requirement]:
        fields = (self.size, self.strides, self.dilations, self.before, self.after)
        if x.rank < 3 or any(len(field) != x.rank - 2 for field in fields):
            raise ModelError(f"the window does not fit the spatial axes of input {list(x.shape)}")
        if min(self.strides + self.dilations) < 1:
            raise ModelError("strides and dilations must be at least 1")
        for size, slack, stride in zip(self.size, self.slack(x), self.strides, strict=True):
            least = (fewest_places - 1) * stride
            yield at_least(size, 1, "the window cannot have size ", size)
            yield at_least(slack, least, "the window is larger than the padded input, by ", -slack)


def _convolvable(x: Tensor, w: Tensor, *, groups: int, **window: Any) -> Iterator[Requirement]:
    yield from Window(w.shape[2:], **window).requirements(x)
    if groups < 1:
        raise ModelError(f"the number of groups cannot be {groups}")
    have, want = x.shape[1], w.shape[1] * groups
    yield equal(
        have, want, "input has ", have, f" channels but weight {list(w.shape)} expects ", want
    )
    yield equal(w.shape[0] % groups, 0, w.shape[0], f" filters do not divide into {groups} groups")


@operator(Kind.ANCHOR, requirements=_convolvable)
def conv(x: Tensor, w: Tensor, *, groups: int, **attributes: Any) -> Tensor:
    """Convolves `x` with `w`, which is (filter, channel within its group, ...).

    The other attributes are `Window`'s.
    """
    window = Window(w.shape[2:], **attributes)
    source = window.padded(x, 0)

    def term(i: Indices, k: Indices) -> Expr:
        group = 0 if w.shape[0] == 0 else i[1] // (w.shape[0] // groups)
        channel = group * w.shape[1] + k[0]
        return source[(i[0], channel, *window.tap(i[2:], k[1:]))] * w[(i[1], *k)]

    return reduce("conv", (x.shape[0], w.shape[0], *window.output_shape(x)), w.shape[1:], term)


def _poolable(x: Tensor, *, op: str, **window: Any) -> Iterator[Requirement]:
    return Window(**window).requirements(x, fewest_places=0)


@operator(Kind.ANCHOR, requirements=_poolable)
def pool(x: Tensor, *, op: str, **attributes: Any) -> Tensor:
    """Reduces each window by `op`, which is `add` or `max`.

    Padding takes no part. The other attributes are `Window`'s.
    """
    window, reducer = Window(**attributes), REDUCERS[op]
    source = window.padded(x, reducer.identity([x.dtype])[0])
    return reduce(
        "pool",
        (*x.shape[:2], *window.output_shape(x)),
        window.size,
        lambda i, k: source[(*i[:2], *window.tap(i[2:], k))],
        reducer,
    )

"""Operators that keep every element, and change its place or repeat it."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import (
    axes_of,
    axis_of,
    expect_at_least,
    expect_length,
    expect_one_of,
    expect_rank,
)
from tensorkiln.frontend.limits import check_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, Shape, maximum, minimum, product, total
from tensorkiln.ops.movement import broadcasts_to

_WIDEST_CONCAT = 64
"""A wider one becomes a tree, as a kernel's compile time grows faster than its operand count."""


@converter("Identity")
def identity(b: OnnxBuilder, x: Value) -> Value:
    return x


@converter("Reshape")
def reshape(b: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = b.integers(shape, "the shape", least=-1)
    if not allowzero:
        wanted = tuple(_zero_copied(b, x, axis, extent) for axis, extent in enumerate(wanted))
    return b.reshape(x, _inferred(b, wanted, x.size))


def _zero_copied(b: OnnxBuilder, x: Value, axis: int, extent: Index) -> Index:
    """A size of 0 stands for the input's dimension on the same axis."""
    if axis >= x.rank:
        if extent == 0:
            raise ModelError(f"the shape copies axis {axis} of an input of rank {x.rank}")
        return extent
    own = x.shape[axis]
    if isinstance(extent, int) or extent == own:
        return own if extent == 0 else extent
    if b.depends_on_data(extent) and not b.is_nonnegative(extent):
        return b.define(extent + own * (1 - minimum(maximum(extent, -extent), 1)), least=-1)
    # Another tensor's size is meant as itself. Checking that keeps every later shape plain.
    message = ("a computed size of ", extent, " cannot stand for a dimension of ", own)
    b.require(at_least(extent, minimum(own, 1), *message))
    return extent


def _inferred(b: OnnxBuilder, wanted: Shape, count: Index) -> Shape:
    """The shape, with a size of -1 replaced by whatever makes it hold `count` elements."""
    is_open: list[Index] = [
        maximum(-n, 0) if b.depends_on_data(n) and not b.is_nonnegative(n) else int(n == -1)
        for n in wanted
    ]
    if all(flag == 0 for flag in is_open):
        return wanted
    b.require(at_least(1, total(is_open), "the shape cannot hold -1 more than once"))
    pairs = list(zip(wanted, is_open, strict=True))
    others = product(n if flag == 0 else maximum(n, -n) for n, flag in pairs)
    b.require(at_least(others, total(is_open), "the shape cannot hold both -1 and a size of 0"))
    if all(isinstance(flag, int) for flag in is_open):
        return tuple(count // others if flag == 1 else n for n, flag in pairs)
    missing = b.define(count // maximum(others, 1))
    return tuple(n if flag == 0 else b.define(maximum(n, 0) + flag * missing) for n, flag in pairs)


@converter("Flatten")
def flatten(b: OnnxBuilder, x: Value, *, axis: int) -> Value:
    axis = axis if axis == x.rank else axis_of(axis, x.rank)
    return b.reshape(x, (product(x.shape[:axis]), product(x.shape[axis:])))


@converter("Squeeze")
def squeeze_1(b: OnnxBuilder, x: Value, *, axes: Sequence[int] = ()) -> Value:
    return squeeze(b, x, axes or None)


@converter("Squeeze", since=13)
def squeeze(b: OnnxBuilder, x: Value, axes: Value | Sequence[int] | None = None) -> Value:
    if axes is None:
        shape = b.fixed_shape(x.shape, "without axes, the result's rank")
        return b.reshape(x, [extent for extent in shape if extent != 1])
    removed = axes_of(b.fixed_integers(axes, "axes"), x.rank)
    for axis in removed:
        b.require(equal(x.shape[axis], 1, f"axis {axis} has size ", x.shape[axis], " and not 1"))
    return b.without_axes(x, removed)


@converter("Unsqueeze")
def unsqueeze_1(b: OnnxBuilder, x: Value, *, axes: Sequence[int]) -> Value:
    return unsqueeze(b, x, axes)


@converter("Unsqueeze", since=13)
def unsqueeze(b: OnnxBuilder, x: Value, axes: Value | Sequence[int]) -> Value:
    added = b.fixed_integers(axes, "axes")
    check_rank(x.rank + len(added))
    shape = list(x.shape)
    for axis in sorted(axes_of(added, x.rank + len(added))):
        shape.insert(axis, 1)
    return b.reshape(x, shape)


@converter("Transpose")
def transpose(b: OnnxBuilder, x: Value, *, perm: Sequence[int] | None = None) -> Value:
    return b.transpose(x, range(x.rank)[::-1] if perm is None else perm)


@converter("Concat")
def concat(b: OnnxBuilder, *parts: Value, axis: int) -> Value:
    axis = axis_of(axis, parts[0].rank)
    if len(parts) > _WIDEST_CONCAT:
        each = -(-len(parts) // _WIDEST_CONCAT)
        runs = (parts[start : start + each] for start in range(0, len(parts), each))
        parts = tuple(concat(b, *run, axis=axis) for run in runs)
    return b.apply("concat", *parts, axis=axis) if len(parts) > 1 else parts[0]


@converter("Expand")
def expand(b: OnnxBuilder, x: Value, shape: Value) -> Value:
    wanted = b.integers(shape, "the shape", least=0)
    common = b.broadcast_shape([x.shape, wanted])
    for extent, joint in zip(reversed(wanted), reversed(common), strict=False):
        b.require(broadcasts_to(extent, joint))
    return b.broadcast(x, common)


@converter("Tile")
def tile(b: OnnxBuilder, x: Value, repeats: Value) -> Value:
    counts = b.integers(repeats, "repeats", least=0)
    expect_length(counts, "repeats", x.rank)
    single: list[Index] = []
    repeated: list[Index] = []
    for count, extent in zip(counts, x.shape, strict=True):
        single += [extent] if count == 1 or extent == 1 else [1, extent]
        repeated += [count * extent] if count == 1 or extent == 1 else [count, extent]
    shape = [count * extent for count, extent in zip(counts, x.shape, strict=True)]
    return b.reshape(b.broadcast(b.reshape(x, single), repeated), shape)


def _check_blocks(x: Value, blocksize: int, mode: str) -> None:
    expect_rank(x, "the input", 4)
    expect_at_least(1, "blocksize", blocksize)
    expect_one_of(mode, "mode", "DCR", "CRD")


def _whole_quotient(b: OnnxBuilder, extent: Index, divisor: int) -> Index:
    b.require(
        equal(extent % divisor, 0, "a dimension of ", extent, f" is no multiple of {divisor}")
    )
    return extent // divisor


@converter("DepthToSpace")
def depth_to_space(b: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    n, depth, h, w = x.shape
    c = _whole_quotient(b, depth, blocksize**2)
    if mode == "DCR":
        x = b.transpose(b.reshape(x, (n, blocksize, blocksize, c, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = b.transpose(b.reshape(x, (n, c, blocksize, blocksize, h, w)), (0, 1, 4, 2, 5, 3))
    return b.reshape(x, (n, c, h * blocksize, w * blocksize))


@converter("SpaceToDepth")
def space_to_depth(b: OnnxBuilder, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    _check_blocks(x, blocksize, mode)
    n, c = x.shape[:2]
    h, w = (_whole_quotient(b, extent, blocksize) for extent in x.shape[2:])
    x = b.reshape(x, (n, c, h, blocksize, w, blocksize))
    x = b.transpose(x, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return b.reshape(x, (n, c * blocksize**2, h, w))

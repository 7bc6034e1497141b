"""Converts operators that keep every element, and change its place or repeat it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.branching import branched, is_decided_by_data
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import (
    axes_of,
    axis_of,
    expect_at_least,
    expect_length,
    expect_one_of,
    expect_rank,
)
from tensorkiln.frontend.items import Item
from tensorkiln.frontend.limits import check_rank
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index, Shape, maximum, minimum, product, total
from tensorkiln.ir.node import Substitution, variables_of
from tensorkiln.ops.movement import broadcasts_to

_WIDEST_CONCAT = 64
"""A wider one becomes a tree, as a kernel's compile time grows faster than its operand count."""
_MOST_OPEN_AXES = 4
"""A Squeeze without axes doubles its branches for each dimension that data decides."""
_MOST_OPEN_LENGTHS = 8
"""With more, each part's end gets a symbol, or the n-th would be a sum of n terms."""


@converter("Identity")
def identity(b: OnnxBuilder, x: Value) -> Value:
    return x


@converter("Reshape")
def reshape_1(
    b: OnnxBuilder, x: Value, *, shape: Sequence[int] = (), consumed_inputs: Sequence[int] = ()
) -> Value:
    return reshape(b, x, b.constant(shape, INT64))


@converter("Reshape", since=5)
def reshape(b: OnnxBuilder, x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    wanted = b.integers(shape, "the shape", least=-1)
    if not allowzero:
        wanted = tuple(_zero_copied(b, x, wanted, axis) for axis in range(len(wanted)))
    return b.reshape(x, _inferred(b, wanted, x.size))


def _zero_copied(b: OnnxBuilder, x: Value, wanted: Shape, axis: int) -> Index:
    """Returns the wanted size on an axis, where 0 stands for the input's dimension there."""
    extent = wanted[axis]
    if axis >= x.rank:
        if extent == 0:
            raise ModelError(f"the shape copies axis {axis} of an input of rank {x.rank}")
        return extent
    own = x.shape[axis]
    if isinstance(extent, int) or extent == own:
        return own if extent == 0 else extent
    if b.depends_on_data(extent) and not b.is_nonnegative(extent):
        return b.define(extent + own * (1 - minimum(maximum(extent, -extent), 1)), least=-1)
    if _may_stand_for_input(b, x, wanted, axis):
        b.require(at_least(extent, 0, "the shape cannot hold ", extent))
        return b.define(extent + own * (1 - minimum(extent, 1)))
    # The size is meant as itself. Checking that keeps every later shape plain.
    message = ("a computed size of ", extent, " cannot stand for a dimension of ", own)
    b.require(at_least(extent, minimum(own, 1), *message))
    return extent


def _may_stand_for_input(b: OnnxBuilder, x: Value, wanted: Shape, axis: int) -> bool:
    """Says whether a valid run may have a 0 in this computed size, which then copies a dimension.

    Sizes that only regroup the dimensions of the model's inputs are not taken to do so.
    """
    extent, own = wanted[axis], x.shape[axis]
    if b.is_nonnegative(extent - minimum(own, 1)) or _divides(extent, own):
        return False
    others = [*wanted[:axis], *wanted[axis + 1 :]]
    if _divides(extent, x.size):  # With a 0 the input is empty, so another size has to be 0 too.
        return b.depends_on_data(extent) and not all(b.is_nonnegative(n - 1) for n in others)
    symbols = variables_of(extent)
    if symbols.isdisjoint(variables_of(x.size)):
        return True
    # A quotient or a difference is 0 for a small input. Beside its divisor, a quotient regroups.
    blocks = [n for n in others if isinstance(n, int) and n > 1]
    regroups = any(whole // block == extent for whole in x.shape for block in blocks)
    return not regroups and not b.is_nonnegative(
        Substitution(dict.fromkeys(symbols, 1))(extent) - 1
    )


def _divides(divisor: Index, extent: Index) -> bool:
    return extent // divisor * divisor == extent


def _inferred(b: OnnxBuilder, wanted: Shape, count: Index) -> Shape:
    """Returns the shape, with a size of -1 replaced by whatever makes it hold `count` elements."""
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
def squeeze_1(b: OnnxBuilder, x: Value, *, axes: Sequence[int] = ()) -> Item:
    return squeeze(b, x, axes)


@converter("Squeeze", since=13)
def squeeze(b: OnnxBuilder, x: Value, axes: Value | Sequence[int] = ()) -> Item:
    removed = sorted({axis_of(axis, x.rank) for axis in b.fixed_integers(axes, "axes")})
    if not removed:
        unknown = [extent for extent in x.shape if not isinstance(extent, int)]
        if len(unknown) > _MOST_OPEN_AXES or not is_decided_by_data(b, b.sizes(unknown)):
            b.fixed_shape(x.shape, "without axes, the result's rank")
        return _without_ones(b, x, 0)
    for axis in removed:
        b.require(equal(x.shape[axis], 1, f"axis {axis} has size ", x.shape[axis], " and not 1"))
    return b.without_axes(x, removed)


def _without_ones(b: OnnxBuilder, x: Value, first: int) -> Item:
    """Drops the axes of size 1 from `x`, with a branch for each open one from `first` on."""
    axis = next((j for j in range(first, x.rank) if not isinstance(x.shape[j], int)), None)
    if axis is None:
        return b.reshape(x, [extent for extent in x.shape if extent != 1])

    def dropped(inner: OnnxBuilder) -> list[Item]:
        return [_without_ones(inner, inner.without_axes(inner.reached(x, b), [axis]), axis)]

    def kept(inner: OnnxBuilder) -> list[Item]:
        return [_without_ones(inner, inner.reached(x, b), axis + 1)]

    is_one = b.apply("eq", b.sizes([x.shape[axis]], ()), 1)
    return branched(b, is_one, (dropped, kept), "the result's rank", leave_open=True)[0]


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
    # A part that adds nothing need not agree with the others on the remaining axes.
    kept = tuple(x for x in parts if x.rank != parts[0].rank or x.shape[axis] != 0)
    parts = kept or parts
    if len(parts) > _WIDEST_CONCAT:
        each = -(-len(parts) // _WIDEST_CONCAT)
        runs = (parts[start : start + each] for start in range(0, len(parts), each))
        parts = tuple(concat(b, *run, axis=axis) for run in runs)
    lengths = [part.shape[axis] for part in parts if part.rank > axis]
    if len(variables_of(total(lengths))) > _MOST_OPEN_LENGTHS:
        ends = accumulate(lengths, lambda start, length: b.define(start + length))
        return b.apply("concat", *parts, axis=axis, ends=tuple(ends))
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

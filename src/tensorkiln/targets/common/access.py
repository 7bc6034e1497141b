"""Works out how a stage walks through memory as each of its axes moves."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.ir.expr import Choose, IndexValue, Load, NonNegative
from tensorkiln.ir.index import Index, Var, product, stride_of
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.node import variables_of, walk
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.extents import typical


def offset_of(s: Schedule, load: Load) -> Index:
    return s.storage(load.tensor).offset(load.operands)


def innermost_axis(layout: Layout, shape: Sequence[Index]) -> int | None:
    """Returns the axis that neighbouring elements differ along."""
    return next((axis for axis, _ in reversed(layout.parts) if shape[axis] != 1), None)


def contiguous_axis(s: Schedule, nest: Nest) -> Var | None:
    """Returns the axis along which most of what the stage reads lies side by side."""
    scores: dict[Var, int] = {}
    for load in nest.loads:
        offset, size = offset_of(s, load), typical(product(load.tensor.shape))
        for axis in nest.axes + nest.reduce_axes:
            if stride_of(offset, axis) == 1:
                scores[axis] = scores.get(axis, 0) + size
    return max(scores, key=lambda axis: (scores[axis], typical(axis.extent)), default=None)


def continues(s: Schedule, nest: Nest, outer: Var, inner: Var) -> bool:
    """Says whether a stage could run over two axes as one, with no division to tell them apart."""
    here = nest.outputs[0][[axis.value for axis in nest.axes]]
    assert isinstance(here, Load)
    indices = [offset_of(s, load) for load in (here, *nest.loads)]
    tests = (
        term for term in walk(nest.values) if isinstance(term, NonNegative | IndexValue | Choose)
    )
    indices += [term.operands[0] for term in tests]
    for index in indices:
        if not variables_of(index).isdisjoint((outer, inner)):
            step = stride_of(index, inner)
            if step is None or stride_of(index, outer) != step * inner.extent:
                return False
    return True


def is_plain_read(s: Schedule, nest: Nest, along: Sequence[Var]) -> bool:
    """Says whether the stage is one load, whose address moves evenly along each of these axes."""
    (value,) = nest.values
    if not isinstance(value, Load):
        return False
    offset = offset_of(s, value)
    return all(stride_of(offset, axis) is not None for axis in along) and len(nest.loads) == 1


def channel_block(s: Schedule, nest: Nest) -> int | None:
    """Returns the block size if the stage only copies an image with whole blocks of channels."""
    (value,) = nest.values
    if not isinstance(value, Load) or value.operands != tuple(axis.value for axis in nest.axes):
        return None
    *outer, (axis, block) = s.layout(value.tensor).parts or ((0, 0),)
    is_blocked = axis == 1 and block and len(outer) == len(nest.axes)
    return block if is_blocked and nest.axes[1].extent % block == 0 else None

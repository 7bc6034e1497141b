"""Counts a workload's work by its operators' own definitions, whatever algorithm runs it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from tensorkiln.graph.workload import Workload
from tensorkiln.ir.expr import Call
from tensorkiln.ir.index import Index, product, total
from tensorkiln.ir.node import substitute, walk
from tensorkiln.ir.tensor import Stage, Tensor, stages_of


def operations(workload: Workload) -> int | None:
    """Counts scalar operations, or returns None if their number depends on run-time sizes.

    A multiply-add is two.
    """
    return _fixed(_operations(workload))


def operations_at(workload: Workload, sizes: Sequence[int]) -> int:
    """Counts scalar operations for these values of the workload's symbols."""
    values = dict(zip(workload.symbols, sizes, strict=True))
    return _fixed(substitute(_operations(workload), values)) or 0


@lru_cache(maxsize=1024)
def _operations(workload: Workload) -> Index:
    counts = []
    for stage in stages_of(workload.reference.outputs):
        if isinstance(stage, Stage):
            calls = sum(isinstance(term, Call) for term in walk(stage.values))
            points = product(axis.extent for axis in stage.axes + stage.reduce_axes)
            counts.append(points * (calls + bool(stage.reducer)))
    return total(counts)


@lru_cache(maxsize=1024)
def traffic(workload: Workload) -> int | None:
    """Counts the bytes of the operands and results. Of a table, only what is gathered counts."""
    expression = workload.reference
    read: dict[Tensor, Index] = {
        x: product(x.shape) for x in expression.inputs + expression.outputs
    }
    for step in expression.steps:
        if step.op.name in ("gather", "slice") and step.operands[0] in expression.inputs:
            read[step.operands[0]] = product(step.results[0].shape)
    return _fixed(total(count * tensor.dtype.size for tensor, count in read.items()))


def windows(workload: Workload) -> tuple[str, ...]:
    """Describes each convolution by its window, any stride after a slash, and its groups."""
    found = []
    for step in workload.reference.anchors:
        if step.op.name in ("conv", "integer_conv"):
            (_, depth, *size), strides = step.operands[1].shape, step.attributes["strides"]
            text, groups = "x".join(map(str, size)), step.attributes["groups"]
            if set(strides) != {1}:
                text += "/" + "x".join(map(str, strides if len(set(strides)) > 1 else strides[:1]))
            found.append(
                text if groups == 1 else f"{text} {'depthwise' if depth == 1 else 'grouped'}"
            )
    return tuple(found)


def _fixed(count: Index) -> int | None:
    return count if isinstance(count, int) else None

"""Defines views that put an image's channels where another engine's kernels wanted them.

They are operators of their own so that `passes/channel_orders.py` can tell them from the transposes
that a model's author meant.
"""

from __future__ import annotations

from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.tensor import Tensor, compute

BLOCKS_UNDONE = (0, 1, 4, 2, 3)
"""The order of axes that brings the two channel axes of `channel_blocks` together again."""


def to_channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def to_channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


@operator(Kind.VIEW)
def channels_last(x: Tensor) -> Tensor:
    shape = [x.shape[axis] for axis in to_channels_last(x.rank)]
    return compute("channels_last", shape, lambda i: x[(i[0], i[-1], *i[1:-1])])


@operator(Kind.VIEW)
def channel_blocks(x: Tensor, *, block: int) -> Tensor:
    """Views an image as (batch, channels / block, rows, columns, block).

    The block divides the channels.
    """
    batch, channels, *spatial = x.shape
    shape = (batch, channels // block, *spatial, block)
    return compute("channel_blocks", shape, lambda i: x[(i[0], i[1] * block + i[4], i[2], i[3])])

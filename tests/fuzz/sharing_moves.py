"""These moves make values share buffers: they join, cut and update what kernels have computed."""

import numpy as np

from tests.fuzz import moves
from tests.fuzz.operands import data, dim, need, positions


def _computed(g, x):
    """Gives a value of the same shape, mostly from a kernel that no reader can be fused into."""
    need(x.rank and x.dtype != bool)
    if x.dtype == np.float32 and x.rank in (3, 4) and g.chance(0.6):
        channels, size = x.dims[1], g.choose(1, 3 if x.is_finite else 1)
        sizes = [(size,) * len(channels)] * (x.rank - 2)
        weights = data(g, (channels, channels, *sizes), x.dtype, False, 0.1)
        return g.add("Conv", x, weights, pads=[size // 2] * 2 * len(sizes))
    if x.is_float and g.chance(0.4):
        return g.add("MatMul", x, data(g, x.dims[-1:] * 2, x.dtype, scale=0.2))
    if g.chance(0.3):
        return g.add("Neg" if x.dtype.kind != "u" else "Abs", x, exact=True)
    return g.add("CumSum", x, g.constant(g.between(0, x.rank - 1)))


def _axis(g, x):
    return 1 if x.rank > 1 and g.chance(0.4) else g.between(0, x.rank - 1)


def _earlier(g, x):
    return g.choose(x, *(y for y in g.results if (y.dims, y.dtype) == (x.dims, x.dtype)))


def branches(g, x):
    parts = [_computed(g, x) if g.chance(0.8) else _earlier(g, x) for _ in range(g.between(2, 4))]
    if x.rank < 5 and g.chance(0.2):
        axes = g.constant([g.between(0, x.rank)])
        parts = [g.add("Unsqueeze", part, axes, exact=True) for part in parts]
    elif x.rank > 1 and g.chance(0.2):
        order = [0, *range(2, x.rank), 1]
        parts = [g.add("Transpose", part, perm=order, exact=True) for part in parts]
    return g.add("Concat", *parts, axis=_axis(g, parts[0]), exact=True)


def dense_block(g, x):
    x, axis = _computed(g, x), _axis(g, x)
    for _ in range(g.between(1, 3)):
        x = g.add("Concat", *(x, _computed(g, x))[:: g.choose(1, 1, -1)], axis=axis, exact=True)
    return x


def cut_and_join(g, x):
    axis = _axis(g, x)
    need(min(x.dims[axis]) >= 2)
    g.add("Split", _computed(g, x), axis=axis, num_outputs=2, results=2, exact=True)
    halves = g.results[-2:]
    parts = [*halves[:: g.choose(1, 1, -1)], _computed(g, halves[1])][g.between(0, 1) :]
    return g.add("Concat", *parts, axis=axis, exact=True)


def window(g, x):
    axis = _axis(g, x)
    first = g.choose(0, 1, min(x.dims[axis]) // 2, 16)
    need(first < max(x.dims[axis]))
    bounds = [first], [g.choose(first + 1, first + 16, 999, -1)], [axis]
    return g.choose(_computed, update)(g, g.add("Slice", x, *map(g.constant, bounds), exact=True))


def update(g, x):
    need(x.rank and x.is_finite)
    x = _computed(g, x) if g.chance(0.5) else x
    if g.chance(0.3):
        rows = [dim(g)]
        where_to = positions(g, [*rows, (1,) * len(x.arrays)], x.dims[0])
        updates = data(g, [*rows, *x.dims[1:]], x.dtype)
        return g.add("ScatterND", x, where_to, updates, reduction="add")
    axis = _axis(g, x)
    where_to = positions(g, x.dims, x.dims[axis])
    updates = _earlier(g, x) if g.chance(0.3) else data(g, x.dims, x.dtype)
    return g.add("ScatterElements", x, where_to, updates, axis=axis, reduction="add")


SHARING_MOVES = {
    **dict.fromkeys((branches, dense_block, cut_and_join, window, update), 6),
    **dict.fromkeys((moves.conv_block, moves.binary, moves.concat, moves.reshape), 2),
    **dict.fromkeys((moves.transpose, moves.pool, moves.reduce, moves.softmax, moves.compress), 1),
}

"""Adds layers that are wide enough for `-precision=fast` to round them to the usual moves."""

import numpy as np

from tests.fuzz.draft import fixed, is_fixed
from tests.fuzz.moves import MOVES, window_attributes
from tests.fuzz.operands import data, need


def _width(g):
    return g.choose(48, 64, 65, 96, 130, 200, 390)


def wide_dense(g, x):
    need(x.dtype == np.float32 and x.rank and is_fixed(x.dims[-1]) and x.dims[-1][0])
    depth = x.dims[-1][0]
    return g.add("MatMul", x, data(g, fixed(depth, _width(g)), x.dtype, False, depth**-0.5))


def wide_conv(g, x):
    need(x.dtype == np.float32 and x.rank in (3, 4) and is_fixed(x.dims[1]) and x.dims[1][0])
    channels, sizes = x.dims[1][0], [g.choose(1, 1, 2, 3)] * (x.rank - 2)
    groups = g.choose(1, 1, 1, 2 - channels % 2)
    shape = fixed(_width(g) // groups * groups, channels // groups, *sizes)
    weights = data(g, shape, x.dtype, False, (channels * np.prod(sizes)) ** -0.5)
    return g.add("Conv", x, weights, group=groups, **window_attributes(g, x, sizes))


FAST_MOVES = MOVES | dict.fromkeys((wide_dense, wide_conv), sum(MOVES.values()) // 3)

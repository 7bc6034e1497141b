"""Random shapes and data."""

import numpy as np

from tests.fuzz.draft import MOST_ELEMENTS, RUNS, Rejected, fixed


def need(condition):
    if not condition:
        raise Rejected


def extent(g, large=False):
    """Large ones lie on and around the widths of vectors and register tiles."""
    return g.choose(16, 17, 24, 31, 32, 33, 48, 50, 64, 70, 97) if large else g.between(1, 9)


def dim(g, large=False, symbolic=0.0, empty=0.0):
    def one():
        return 0 if g.chance(empty) else 1 if g.chance(0.08) else extent(g, large)

    return tuple(one() for _ in range(RUNS)) if g.chance(symbolic) else fixed(one())[0]


def data(g, dims, dtype, fed=None, scale=1.0, special=0.0):
    """`special` is the chance that floats include NaN and the infinities."""
    dtype, is_special, is_wide = np.dtype(dtype), g.chance(special), g.chance(0.5)

    def draw(shape):
        if dtype.kind == "b":
            return g.rng.random(shape) < 0.5
        if dtype.kind != "f":
            low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
            low, high = (low, high) if is_wide else (max(low, -4), 4)
            return g.rng.integers(low, high, shape, dtype, endpoint=True)
        array = np.asarray(g.rng.standard_normal(shape) * scale)
        if is_special and array.size > 3:
            array.flat[g.rng.integers(array.size, size=3)] = np.nan, np.inf, -np.inf
        return array

    return g.source(dims, dtype, draw, g.chance(0.4) if fed is None else fed)


def broadcastable(g, dims):
    """Dimensions that broadcast to these."""
    if g.chance(0.3):
        return dims
    kept = dims[g.between(0, len(dims)) :] if g.chance(0.5) else dims
    return tuple(each if g.chance(0.5) else fixed(1)[0] for each in kept)


def partner(g, x, dtype=None):
    """A second operand for `x`: often an earlier value, so that values are shared."""
    dtype = np.dtype(dtype or x.dtype)
    one = fixed(1)[0]
    earlier = [
        y
        for y in g.inputs + g.results
        if y.dtype == dtype
        and all(a == b or one in (a, b) for a, b in zip(x.dims[::-1], y.dims[::-1], strict=False))
        and y.rank <= x.rank
        and np.broadcast(x.arrays[0], y.arrays[0]).size <= MOST_ELEMENTS
    ]
    if earlier and g.chance(0.5):
        return g.choose(*earlier)
    if g.chance(0.2):
        return g.constant(g.choose(0, 1, 2, 3, 4), dtype)
    return data(g, broadcastable(g, x.dims), dtype, special=0.05)


def axis_of(g, x):
    return g.between(-x.rank, x.rank - 1)


def some_axes(g, x):
    axes = g.rng.permutation(x.rank)[: g.between(1, x.rank)]
    return [int(axis) - x.rank * g.chance(0.3) for axis in axes]


def positions(g, dims, rows, fed=None):
    """Valid indices into `rows`, negative ones among them."""
    need(min(rows) > 0)
    is_fed = g.chance(0.5) if fed is None else fed
    return g.source(dims, np.int64, lambda s: g.rng.integers(-min(rows), min(rows), s), is_fed)

"""The ways to extend a graph. Each takes a draft and one of its values, and returns a new one."""

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from tests.fuzz.draft import MOST_ELEMENTS, fixed, is_fixed
from tests.fuzz.operands import (
    axis_of,
    broadcastable,
    data,
    dim,
    extent,
    need,
    partner,
    positions,
    some_axes,
)

MOVES = {}
"""Each with its weight."""
TYPES = ("float32", "float64", "int64", "int32", "uint8", "int8", "uint64", "bool")
_MOST_POOLED = 6000
"""The reference evaluator pools in Python loops."""


def move(weight):
    def register(function):
        MOVES[function] = weight
        return function

    return register


@move(5)
def unary(g, x):
    if x.dtype == bool:
        return g.add("Not", x)
    if not x.is_float or g.chance(0.4):
        return g.add(g.choose("Relu", "Relu", "Neg", "Abs"), x, exact=True)
    smooth = "Sigmoid Tanh Erf Exp Softplus LeakyRelu Elu HardSigmoid HardSwish Gelu Sin Softsign"
    return g.add(g.choose(*smooth.split()), x)


@move(1)
def stepwise(g, x):
    need(x.is_exact and x.is_float)
    return g.add(g.choose("Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf"), x, exact=True)


@move(7)
def binary(g, x):
    names = ("And", "Or", "Xor") if x.dtype == bool else ("Add", "Add", "Sub", "Mul", "Max", "Min")
    name, operands = g.choose(*names), (x, partner(g, x))
    return g.add(name, *operands[:: g.choose(1, -1)], exact=name in ("Max", "Min"))


@move(1)
def divide(g, x):
    if x.is_float:
        size = g.add("Abs", partner(g, x), exact=True)
        divisor = g.add("Add", size, g.constant(1, x.dtype))
        return g.add("Div", x, g.add(g.choose("Sqrt", "Identity"), divisor))
    need(x.dtype != bool)
    dims = broadcastable(g, x.dims)
    divisor = g.source(dims, x.dtype, lambda shape: g.rng.integers(1, 100, shape), g.chance(0.5))
    return g.add(g.choose("Div", "Mod"), x, divisor)


@move(1)
def by_scalar(g, x):
    need(x.is_float)
    return g.add(g.choose("Pow", "Div", "Mul"), x, g.constant(g.choose(1, 2, 3), x.dtype))


@move(1)
def clip(g, x):
    low, high = (g.constant(n, x.dtype) if g.chance(0.8) else None for n in (0, 2))
    return g.add("Clip", x, low, high, exact=True)


@move(2)
def where(g, x):
    if x.is_exact and g.chance(0.7):
        mask = g.add(g.choose("Less", "Greater", "Equal", "LessOrEqual"), x, partner(g, x))
    else:
        mask = partner(g, x, bool)
    return g.add("Where", mask, x, partner(g, x), exact=True)


@move(1)
def cast(g, x):
    dtype = np.dtype(g.choose(*TYPES))
    if x.is_float and dtype.kind in "iu":  # Out of range, the standard gives no value.
        need(dtype.kind == "i" and all((np.abs(array) < 100).all() for array in x.arrays))
    return g.add("Cast", x, to=np_dtype_to_tensor_dtype(dtype), exact=True)


@move(4)
def reduce(g, x):
    names = ["Sum", "Max", "Min"] + ["Mean", "L1", "L2", "SumSquare", "LogSumExp"] * x.is_float
    name, axes = g.choose(*names), g.constant(some_axes(g, x)) if g.chance(0.9) else None
    is_exact = name in ("Max", "Min")
    # Neither a mean of nothing nor the greatest of NaN and a number has a value in the standard.
    need(name != "Mean" or all(array.size for array in x.arrays))
    need(x.is_finite or not (is_exact or name == "LogSumExp"))
    reduced = g.add(f"Reduce{name}", x, axes, keepdims=g.between(0, 1), exact=is_exact)
    return g.add(g.choose("Sub", "Mul"), x, reduced) if g.chance(0.3) else reduced


@move(1)
def arg_extreme(g, x):
    need(x.is_finite and all(array.size for array in x.arrays))
    flags = {"keepdims": g.between(0, 1), "select_last_index": g.between(0, 1)}
    return g.add(g.choose("ArgMax", "ArgMin"), x, axis=axis_of(g, x), **flags)


@move(2)
def softmax(g, x):
    need(x.is_float)
    return g.add(g.choose("Softmax", "Softmax", "LogSoftmax"), x, axis=axis_of(g, x))


@move(2)
def layer_norm(g, x):
    need(x.is_float and x.rank and all(array.size for array in x.arrays))
    axis = -1 if g.chance(0.7) else axis_of(g, x)
    scale, bias = (data(g, x.dims[axis:], x.dtype) for _ in range(2))
    return g.add("LayerNormalization", x, scale, bias if g.chance(0.7) else None, axis=axis)


@move(2)
def channel_norm(g, x):
    need(x.is_float and x.rank > 1 and is_fixed(x.dims[1]))
    scale, bias = (data(g, x.dims[1:2], x.dtype, fed=g.chance(0.1)) for _ in range(2))
    if x.rank > 2 and g.chance(0.3):
        need(all(array.size for array in x.arrays))
        return g.add("InstanceNormalization", x, scale, bias)
    mean, variance = (g.constant(g.rng.uniform(0.5, 2, x.dims[1][0]), x.dtype) for _ in range(2))
    return g.add("BatchNormalization", x, scale, bias, mean, variance)


@move(4)
def transpose(g, x):
    need(x.rank > 1)
    return g.add("Transpose", x, perm=g.rng.permutation(x.rank).tolist(), exact=True)


def _reshaped(g, x, axis, count, middle):
    """Replaces `count` axes. Open extents after them come from the shape, as exporters write."""
    after = x.dims[axis + count :]
    if is_fixed(*after):
        shape = g.constant([*[0] * axis, *middle, *(each[0] for each in after)])
    else:
        rest = g.add("Shape", x, start=axis + count)
        shape = g.add("Concat", g.constant([*[0] * axis, *middle]), rest, axis=0)
    return g.add("Reshape", x, shape, exact=True)


@move(4)
def reshape(g, x):
    need(all(array.size for array in x.arrays))
    axis = g.between(0, x.rank - 1)
    if axis < x.rank - 1 and g.chance(0.5):
        return _reshaped(g, x, axis, 2, [-1])
    need(x.rank < 5)
    factor = g.choose(*(n for n in range(1, 33) if all(size % n == 0 for size in x.dims[axis])))
    return _reshaped(g, x, axis, 1, [factor, -1][:: g.choose(1, -1)])


@move(1)
def change_rank(g, x):
    units = [axis for axis, each in enumerate(x.dims) if each == fixed(1)[0]]
    if units and g.chance(0.5):
        return g.add("Squeeze", x, g.constant([g.choose(*units)]), exact=True)
    if x.rank > 3 or g.chance(0.3):
        return g.add("Flatten", x, axis=g.between(0, x.rank), exact=True)
    return g.add("Unsqueeze", x, g.constant([g.between(-x.rank - 1, x.rank)]), exact=True)


@move(3)
def slice_(g, x):
    axes = some_axes(g, x)[:2]
    steps = [g.choose(1, 1, 1, 2, 3, -1, -2) for _ in axes]
    starts = [g.choose(0, 1, 2, -3) if step > 0 else g.choose(-1, -2, 4) for step in steps]
    ends = [g.choose(2**63 - 1, 999, -1, 5) if step > 0 else g.choose(-999, 0) for step in steps]
    return g.add("Slice", x, *map(g.constant, (starts, ends, axes, steps)), exact=True)


@move(3)
def concat(g, x):
    axis = g.between(0, x.rank - 1)

    def others(dims):
        return dims[:axis] + dims[axis + 1 :]

    alike = [
        y
        for y in g.inputs + g.results
        if (y.dtype, y.rank, others(y.dims)) == (x.dtype, x.rank, others(x.dims))
    ]
    parts = [x]
    for _ in range(g.between(1, 3)):
        dims = (*x.dims[:axis], dim(g, g.chance(0.2), 0.1, 0.05), *x.dims[axis + 1 :])
        part = g.choose(x, *alike) if g.chance(0.6) else data(g, dims, x.dtype)
        parts.insert(g.between(0, len(parts)), part)
    return g.add("Concat", *parts, axis=axis, exact=True)


@move(1)
def split(g, x):
    axis, count = axis_of(g, x), g.between(2, 3)
    need(min(x.dims[axis]) >= count * (count - 1))
    return g.add("Split", x, axis=axis, num_outputs=count, results=count, exact=True)


@move(2)
def pad(g, x):
    axes, mode = some_axes(g, x), g.choose("constant", "constant", "edge", "reflect", "wrap")
    need(mode == "constant" or all(array.size for array in x.arrays))
    most = [2 if mode == "constant" else min(2, min(x.dims[axis]) - 1) for axis in axes]
    widths = g.constant([g.between(0, n) for n in most * 2])
    fill = g.constant(1, x.dtype) if mode == "constant" and g.chance(0.4) else None
    return g.add("Pad", x, widths, fill, g.constant(axes), mode=mode, exact=True)


@move(1)
def repeat(g, x):
    need(0 < x.rank < 5)
    if g.chance(0.5):
        return g.add("Tile", x, g.constant([g.choose(1, 1, 2, 3) for _ in x.dims]), exact=True)
    shape = [g.between(1, 4) if each == fixed(1)[0] else 1 for each in (*fixed(1), *x.dims)]
    return g.add("Expand", x, g.constant(shape[g.between(0, 1) :]), exact=True)


@move(3)
def gather(g, x):
    axis = axis_of(g, x)
    if g.chance(0.25):
        dims = list(x.dims)
        dims[axis] = dim(g, symbolic=0.2)
        return g.add("GatherElements", x, positions(g, dims, x.dims[axis]), axis=axis, exact=True)
    dims = [dim(g, symbolic=0.1, empty=0.03) for _ in range(g.between(0, 2 if x.rank < 5 else 1))]
    return g.add("Gather", x, positions(g, dims, x.dims[axis]), axis=axis, exact=True)


def _transposed_self(g, x):
    """The right operand of `x` times itself, which is refused before an oracle fills memory."""
    need(all(np.prod(a.shape[:-1]) * a.shape[-2] <= MOST_ELEMENTS for a in x.arrays))
    order = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return g.add("Transpose", x, perm=order, exact=True)


def _matrix(g, x, batch, depth, columns, fed=None):
    scale = max(*depth, 1) ** -0.5
    if g.chance(0.7):
        return data(g, (*batch, depth, columns), x.dtype, fed, scale)
    stored = data(g, (*batch, columns, depth), x.dtype, fed, scale)
    order = [*range(len(batch)), len(batch) + 1, len(batch)]
    return g.add("Transpose", stored, perm=order, exact=True)


@move(6)
def matmul(g, x):
    need(x.rank)
    other = dim(g, g.chance(0.5), 0.1, 0.02)
    batch = broadcastable(g, x.dims[:-2]) if g.chance(0.5) else ()
    if x.rank > 1 and g.chance(0.1):
        return g.add("MatMul", x, _transposed_self(g, x))
    if x.rank > 1 and g.chance(0.2):
        return g.add("MatMul", _matrix(g, x, batch, other, x.dims[-2]), x)
    if g.chance(0.1):
        return g.add("MatMul", x, data(g, x.dims[-1:], x.dtype))
    weights = _matrix(g, x, batch, x.dims[-1], other)
    if x.rank == 2 and x.is_float and g.chance(0.5):
        bias = data(g, broadcastable(g, (x.dims[0], other)), x.dtype)
        return g.add("Gemm", x, weights, bias, alpha=g.choose(1.0, 0.5), beta=g.choose(1.0, 2.0))
    return g.add("MatMul", x, weights)


@move(3)
def attention(g, x):
    need(x.is_float and x.rank > 1)
    keys = x.dims[-2] if g.chance(0.5) else dim(g, g.chance(0.5), 0.2, 0.02)
    batch = x.dims[:-2] if g.chance(0.7) else broadcastable(g, x.dims[:-2])
    is_self = keys == x.dims[-2] and g.chance(0.4)
    need(all(np.prod(a.shape[:-1]) * max(keys) <= MOST_ELEMENTS for a in x.arrays))
    k = _transposed_self(g, x) if is_self else _matrix(g, x, batch, x.dims[-1], keys)
    scores = g.add("MatMul", x, k)
    if g.chance(0.7):
        scores = g.add(g.choose("Div", "Mul"), scores, g.constant(g.choose(0.3, 4), x.dtype))
    if g.chance(0.4):
        scores = g.add("Add", scores, partner(g, scores))
    elif g.chance(0.4):
        hidden = g.constant(g.choose(-np.inf, -1e4), x.dtype)
        scores = g.add("Where", partner(g, scores, bool), scores, hidden)
    weights = g.add("Softmax", scores, axis=-1)
    if g.chance(0.2):
        weights = g.add("Mul", weights, partner(g, weights))
    v = x if is_self else _matrix(g, x, batch, keys, dim(g, g.chance(0.5), 0.1))
    return g.add("MatMul", weights, v)


def window_attributes(g, x, sizes):
    """Attributes with which at least one window fits, and each holds part of the image."""
    strides = [g.choose(1, 1, 2, 3) for _ in sizes] if g.chance(0.4) else [1] * len(sizes)
    dilations = [g.choose(1, 2) for _ in sizes] if g.chance(0.15) else [1] * len(sizes)
    pads = (
        [g.between(0, n - 1) for n in sizes * 2] if g.chance(0.4) else [n // 2 for n in sizes * 2]
    )
    for axis, size in enumerate(sizes):
        least = min(x.dims[2 + axis])
        need(least >= dilations[axis])
        need(least + pads[axis] + pads[axis + len(sizes)] > (size - 1) * dilations[axis])
    return {"kernel_shape": sizes, "strides": strides, "dilations": dilations, "pads": pads}


@move(8)
def conv(g, x):
    need(x.dtype == np.float32 and 3 <= x.rank <= 5 and is_fixed(x.dims[1]) and x.dims[1][0])
    channels = x.dims[1][0]
    groups = g.choose(1, 1, 1, channels, g.choose(*(n for n in (1, 2, 4) if channels % n == 0)))
    each = extent(g, g.chance(0.6)) if groups == 1 else g.choose(1, 1, 1, 2, 5)
    size = g.choose(1, 3, 3, None)
    sizes = [size or g.between(1, 5) for _ in x.dims[2:]]
    need(x.is_finite or sizes != [3, 3])  # Winograd may spread NaN and infinity over a tile.
    shape = fixed(groups * each, channels // groups, *sizes)
    scale = (channels // groups * np.prod(sizes)) ** -0.5
    weights = data(g, shape, x.dtype, g.chance(0.15), scale)
    bias = data(g, shape[:1], x.dtype, g.chance(0.1)) if g.chance(0.6) else None
    return g.add("Conv", x, weights, bias, group=groups, **window_attributes(g, x, sizes))


@move(10)
def wide_3x3_conv(g, x):
    """The kind that Winograd's algorithm is chosen for."""
    need(x.dtype == np.float32 and x.rank == 4 and is_fixed(x.dims[1]) and x.is_finite)
    channels = x.dims[1][0]
    need(channels >= 16)
    shape = fixed(extent(g, large=True), channels, 3, 3)
    weights = data(g, shape, x.dtype, fed=False, scale=(9 * channels) ** -0.5)
    pads = window_attributes(g, x, [3, 3])["pads"]
    return g.add("Conv", x, weights, data(g, shape[:1], x.dtype), pads=pads)


@move(4)
def pool(g, x):
    need(x.is_float and 3 <= x.rank <= 5 and all(array.size for array in x.arrays))
    name = g.choose("MaxPool", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
    need(x.is_finite or "Max" not in name)
    if name.startswith("Global"):
        return g.add(name, x, exact="Max" in name)
    window = window_attributes(g, x, [g.between(1, 3) for _ in x.dims[2:]])
    need(max(array.size for array in x.arrays) <= _MOST_POOLED * np.prod(window["strides"]))
    if name == "AveragePool":
        window["count_include_pad"] = g.between(0, 1)
    return g.add(name, x, ceil_mode=int(g.chance(0.2)), exact="Max" in name, **window)


@move(3)
def conv_block(g, x):
    """A layer with an epilogue that is folded into its weights or fused into its stores."""
    y = g.choose(conv, conv, wide_3x3_conv, matmul)(g, x)
    for finish in (channel_norm, binary, unary, binary):
        y = (g.chance(0.6) and g.attempt(finish, y)) or y
    return y


@move(1)
def conv_transpose(g, x):
    need(x.dtype == np.float32 and x.rank in (3, 4) and is_fixed(x.dims[1]) and x.is_finite)
    need(all(0 < array.size < 3000 for array in x.arrays))
    sizes = [g.between(2, 4) for _ in x.dims[2:]]
    weights = data(g, (x.dims[1], *fixed(extent(g), *sizes)), x.dtype, scale=0.2)
    strides, pads = [g.between(1, 3) for _ in sizes], [g.between(0, n // 3) for n in sizes * 2]
    return g.add("ConvTranspose", x, weights, strides=strides, pads=pads)


@move(1)
def resize(g, x):
    need(x.dtype == np.float32 and x.rank == 4 and x.is_finite)
    need(all(0 < array.size < 2000 for array in x.arrays))
    scales = g.constant([1, 1, g.choose(1, 2), g.choose(2, 4)], np.float32)
    return g.add("Resize", x, None, scales, mode=g.choose("nearest", "linear"))


@move(2)
def along_an_axis(g, x):
    """The operators that are written as loops, which no neighbour can be fused into."""
    axis = axis_of(g, x)
    if g.chance(0.4):
        flags = {"exclusive": g.between(0, 1), "reverse": g.between(0, 1)}
        return g.add("CumSum", x, g.constant(axis), **flags)
    if g.chance(0.5):
        need(x.is_exact and x.is_finite)
        count = g.constant([g.between(1, min(x.dims[axis]))])
        return g.add("TopK", x, count, axis=axis, largest=g.between(0, 1), results=2, exact=True)
    need(x.is_finite)
    dims = list(x.dims)
    dims[axis] = dim(g)
    where_to, updates = positions(g, dims, x.dims[axis]), data(g, dims, x.dtype)
    return g.add("ScatterElements", x, where_to, updates, axis=axis, reduction="add")


@move(1)
def compress(g, x):
    """Its result has an extent that only the data tells."""
    axis = axis_of(g, x)
    return g.add("Compress", x, data(g, [x.dims[axis]], bool), axis=axis, exact=True)


@move(1)
def rearrange(g, x):
    need(x.rank > 1)
    if x.rank == 4 and all(size % 4 == 0 for size in x.dims[1]):
        return g.add("DepthToSpace", x, blocksize=2, mode=g.choose("DCR", "CRD"), exact=True)
    return g.add("Trilu", x, g.constant(g.between(-2, 2)), upper=g.between(0, 1), exact=True)

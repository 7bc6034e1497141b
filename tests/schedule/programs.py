"""Small tensor expressions to schedule. Each function returns its inputs and its outputs."""

from tensorkiln.base.dtypes import FLOAT32, INT8, INT32
from tensorkiln.graph.operator import operators
from tensorkiln.ir.expr import call, cast
from tensorkiln.ir.tensor import Tensor, compute, reduce
from tensorkiln.ops.movement import padded
from tensorkiln.ops.reduction import softmax


def tensor(name, *shape, dtype=FLOAT32):
    return Tensor(name, shape, dtype)


def product(name, a, b):
    shape = (a.shape[0], b.shape[1])
    return reduce(
        name,
        shape,
        a.shape[1:],
        lambda i, k: a[i[0], k[0]] * b[k[0], i[1]],
        axes="m n",
        reduce_axes="k",
    )


def dense(m=13, n=21, k=10, dtype=FLOAT32):
    a, b, bias = (
        tensor("a", m, k, dtype=dtype),
        tensor("b", k, n, dtype=dtype),
        tensor("bias", n, dtype=dtype),
    )
    sums = product("sums", a, b)
    return [a, b, bias], [
        compute("out", (m, n), lambda i: call("max", sums[i] + bias[i[1]], 0), "m n")
    ]


def integer_dense(m=13):
    return dense(m, 9, 7, INT32)


def narrow_dense(m=13, n=21, k=10):
    """Its weights are stored as bytes, with a scale for each column."""
    a, codes, scales = tensor("a", m, k), tensor("codes", k, n, dtype=INT8), tensor("scales", n)
    weights = compute("weights", (k, n), lambda i: cast(codes[i], FLOAT32) * scales[i[1]] / 32)
    return [a, codes, scales], [product("sums", a, weights)]


def blur(h=11, w=14):
    x = tensor("x", h, w)
    framed = padded(x, (1, 2), (1, 0), 0)
    rows = compute("rows", (h + 2, w), lambda i: framed[i] + framed[i[0], i[1] + 2], "y x")
    out = reduce(
        "out", ((h + 1) // 2, w), (3,), lambda i, k: rows[2 * i[0] + k[0], i[1]], axes="y x"
    )
    return [x], [out]


def normalised(h=7, w=19):
    x = tensor("x", h, w)
    probabilities = softmax.compute(x, axes=(1,))
    return [x], [probabilities, compute("flipped", (w, h), lambda i: probabilities[i[::-1]] * 2)]


def arg_max(h=5, w=18):
    x = tensor("x", h, w, dtype=INT32)
    return [x], [operators()["arg_extremum"].compute(x, axis=1, op="max", last=True)]


def separable(h, w, channels, filters):
    """A depthwise 3x3 convolution and then a 1x1, channels last."""
    x, taps, mix = (
        tensor("x", h, w, channels),
        tensor("taps", 3, 3, channels),
        tensor("mix", channels, filters),
    )
    framed = padded(x, (1, 1, 0), (1, 1, 0), 0)
    depthwise = reduce(
        "depthwise",
        x.shape,
        (3, 3),
        lambda i, k: framed[i[0] + k[0], i[1] + k[1], i[2]] * taps[k[0], k[1], i[2]],
        axes="y x c",
        reduce_axes="ky kx",
    )
    band = compute("band", x.shape, lambda i: call("max", depthwise[i], 0), "y x c")
    sums = reduce(
        "sums",
        (h, w, filters),
        (channels,),
        lambda i, k: band[i[0], i[1], k[0]] * mix[k[0], i[2]],
        axes="y x n",
        reduce_axes="k",
    )
    return [x, taps, mix], [compute("out", sums.shape, lambda i: sums[i], "y x n")]

"""What the library is given, what it is not, and that the answer is right either way."""

import numpy as np

from tests.offload.acl.nets import outcomes
from tests.support.models import ints, random, reference
from tests.support.tools import needs_acl

pytestmark = needs_acl

BORDER, ONES = ints(0, 0, 1, 2, 0, 0, 2, 1), [1, 1, 1, 1]
WINDOW = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": ONES}


def padded_conv(n, filters, group=1, ceiling=None):
    padded = n.Pad(n.floats(2, 6, 7, 9), BORDER)
    y = n.Conv(padded, random(filters, 6 // group, 3, 3), random(filters), group=group)
    return n.Clip(y, 0.0, ceiling) if ceiling else n.Relu(y)


def qdq_conv(n, filters, group=1, dtype=np.uint8, pad_scale=0.02):
    padded = n.reals(n.coded(n.Pad(n.reals(n.codes(1, 6, 7, 9)), BORDER), pad_scale), pad_scale)
    w = n.weights(filters, 6 // group, 3, 3, dtype=dtype)
    return n.coded(n.Relu(n.Conv(padded, w, random(filters), group=group)), zero=30)


def qlinear_conv(n, fill=120, w_scale=0.002):
    x = n.Pad(n.codes(1, 5, 6, 6), BORDER, np.uint8(fill)), 0.02, np.uint8(120)
    w = random(7, 5, 3, 3, dtype=np.uint8), w_scale, np.full(np.shape(w_scale), 131, np.uint8)
    return n.QLinearConv(*x, *w, 0.03, np.uint8(90), np.arange(-9000, 12000, 3000, np.int32))


def dense(n, terms, outputs):
    return n.Relu(n.Gemm(n.floats(3, terms), random(outputs, terms), random(outputs), transB=1))


def qdq_dense(n, outputs):
    y = n.Gemm(n.reals(n.codes(3, 48)), n.weights(48, outputs), random(outputs))
    return n.coded(y)


def qdq_average(n, channels=16, **attributes):
    return n.coded(
        n.AveragePool(n.reals(n.codes(1, channels, 8, 8)), **WINDOW, **attributes), 0.015, 99
    )


def residual_block(n):
    """One region with two results, tensors of its own, and a constant in two roles."""
    w = n.constant(random(8, 1, 3, 3))
    x = n.Relu(n.Conv(n.floats(1, 1, 9, 9), w, pads=ONES))
    y = n.Conv(n.Conv(x, w, group=8, pads=ONES), random(8, 8, 1, 1), random(8))
    total = n.Add(n.Add(x, y), random(1, 8, 9, 9))
    return [y, n.Gemm(n.Flatten(n.GlobalAveragePool(total)), random(8, 12))]


OFFLOADED = {
    "convolution": lambda n: padded_conv(n, 5),
    "convolution with ReLU6": lambda n: padded_conv(n, 5, ceiling=6.0),
    "Winograd": lambda n: n.Conv(n.floats(1, 16, 9, 9), random(16, 16, 3, 3), pads=ONES),
    "depthwise": lambda n: padded_conv(n, 6, group=6),
    "depthwise with a multiplier": lambda n: padded_conv(n, 12, group=6),
    "QDQ convolution": lambda n: qdq_conv(n, 5),
    "QDQ convolution with int8 weights": lambda n: qdq_conv(n, 5, dtype=np.int8),
    "QDQ depthwise": lambda n: qdq_conv(n, 6, group=6),
    "QLinearConv": qlinear_conv,
    # With one channel the input is not converted, so it ends at the emulator's page that faults.
    "uint8 1x1 of a part of a vector": lambda n: n.coded(
        n.Conv(n.reals(n.codes(1, 1, 5, 4)), n.weights(2, 1, 1, 1))
    ),
    "dense": lambda n: dense(n, 20, 12),
    "uint8 dense": lambda n: qdq_dense(n, 32),
    "max pool": lambda n: n.MaxPool(n.floats(2, 8, 8, 7), **WINDOW, ceil_mode=1),
    "uint8 max pool": lambda n: n.MaxPool(n.codes(1, 16, 8, 7), **WINDOW),
    "average of 1000 channels": lambda n: n.AveragePool(n.floats(1, 1000, 13, 13), **WINDOW),
    "global average of 1000 channels": lambda n: n.GlobalAveragePool(n.floats(1, 1000, 13, 13)),
    "average that counts padding": lambda n: n.AveragePool(
        n.floats(1, 4, 8, 8), **WINDOW, count_include_pad=1
    ),
    "average that counts some padding": lambda n: n.AveragePool(
        n.floats(2, 4, 8, 6), **WINDOW, count_include_pad=1, ceil_mode=1
    ),
    "uint8 average": qdq_average,
    "uint8 average that counts some padding": lambda n: qdq_average(
        n, count_include_pad=1, ceil_mode=1
    ),
    "global maximum": lambda n: n.GlobalMaxPool(n.floats(2, 8, 5, 3)),
    "uint8 global maximum": lambda n: n.coded(n.GlobalMaxPool(n.reals(n.codes(1, 16, 2, 2)))),
    "uint8 global average": lambda n: n.coded(
        n.GlobalAveragePool(n.reals(n.codes(1, 32, 4, 4))), 0.01
    ),
    "add": lambda n: n.Add(n.floats(2, 8, 3, 5), n.floats(2, 8, 3, 5)),
    "uint8 add": lambda n: n.coded(
        n.Add(n.reals(n.codes(3, 32)), n.reals(n.codes(3, 32), 0.01, 7)), 0.03, 60
    ),
    "reshape": lambda n: n.Reshape(n.floats(3, 5, 7), ints(21, 5)),
    "uint8 reshape": lambda n: n.Reshape(n.codes(2, 1001, 1, 1), ints(14, 143)),
    "residual block": residual_block,
}

DECLINED = {
    "average of 1001 channels": (
        lambda n: n.AveragePool(n.floats(1, 1001, 13, 13), **WINDOW),
        "would pad an input, whose innermost dimension of 4004 bytes",
    ),
    "global average of 1001 channels": (
        lambda n: n.GlobalAveragePool(n.floats(1, 1001, 13, 13)),
        "would pad an input",
    ),
    "uint8 average of 8 channels": (lambda n: qdq_average(n, 8), "of 8 bytes"),
    "max pool of 3 channels": (lambda n: n.MaxPool(n.floats(1, 3, 8, 8), **WINDOW), "would pad"),
    "pool that widens": (
        lambda n: n.MaxPool(n.floats(1, 4, 5, 5), kernel_shape=[2, 2], pads=ONES),
        "narrower than the result",
    ),
    "dense with one output": (lambda n: dense(n, 32, 1), "would pad the result"),
    "uint8 dense with one output": (lambda n: qdq_dense(n, 1), "would pad the result"),
    "dense of an odd input": (lambda n: dense(n, 31, 8), "would pad an input"),
    "odd add": (lambda n: n.Add(n.floats(4, 7), n.floats(4, 7)), "would pad"),
    "uint8 average that counts padding": (
        lambda n: qdq_average(n, count_include_pad=1),
        "rejects quantised average pooling that counts padding",
    ),
    "pool with a far finer result": (
        lambda n: n.coded(n.GlobalMaxPool(n.reals(n.codes(4, 16, 1, 2), 1e6)), 1e-3),
        "too much finer",
    ),
    "broadcast": (lambda n: n.Add(n.floats(4, 8), n.floats(8)), "differ in shape"),
    "int32": (lambda n: n.Add(*[n.fed(np.arange(8, dtype=np.int32))] * 2), "int32"),
    "groups": (lambda n: padded_conv(n, 4, group=2), "no grouped convolution"),
    "padded 1x1": (
        lambda n: n.Conv(n.floats(1, 4, 5, 5), random(4, 4, 1, 1), pads=ONES),
        "ignores the padding",
    ),
    "depthwise padded on the left": (
        lambda n: n.Conv(n.floats(2, 4, 3, 8), random(4, 1, 1, 2), group=4, pads=[0, 1, 0, 0]),
        "only on the left",
    ),
    "depthwise of one row": (
        lambda n: n.Conv(n.floats(1, 8, 1, 9), random(8, 1, 1, 2), group=8),
        "an image of one row",
    ),
    "weights that vary": (lambda n: n.MatMul(n.floats(4, 8), n.floats(8, 4)), "not constant"),
    "scales for each channel": (
        lambda n: qlinear_conv(n, w_scale=np.linspace(1e-3, 2e-3, 7, dtype=np.float32)),
        "not one constant",
    ),
    "dilated pool": (
        lambda n: n.MaxPool(n.floats(1, 4, 8, 8), **WINDOW, dilations=[2, 2]),
        "no dilated pooling",
    ),
    "reshape across channels": (lambda n: n.Flatten(n.floats(1, 4, 2, 2)), "would move elements"),
}

IN_PART = {
    "pad of another code": (lambda n: qlinear_conv(n, fill=3), ["pad"]),
    "pad that requantises": (
        lambda n: qdq_conv(n, 5, pad_scale=0.03),
        ["dequantise", "pad", "quantise"],
    ),
    "floor that is not zero": (
        lambda n: n.Max(n.MatMul(n.floats(2, 8), random(8, 4)), 0.5),
        ["max"],
    ),
    "bias for each row": (
        lambda n: n.Add(n.MatMul(n.floats(4, 8), random(8, 4)), random(4, 1)),
        ["add"],
    ),
}


def test_layers_that_are_offloaded():
    for name, outcome in outcomes(OFFLOADED).items():
        assert (outcome.regions, outcome.ours) == (1, []), (name, outcome.reasons)
        outcome.check()


def test_layers_that_are_declined():
    for name, outcome in outcomes({name: x[0] for name, x in DECLINED.items()}).items():
        assert outcome.regions == 0, name
        assert DECLINED[name][1] in outcome.reasons, name
        outcome.check()


def test_nan_and_infinity_come_through():
    def with_nan(n, *shape):
        x = random(*shape)
        x.flat[0] = x.flat[-1] = np.nan
        return n.fed(x)

    lowest = np.full((2, 4, 4, 6), -np.inf, np.float32)
    lowest[1, 2, 3, 4] = np.finfo(np.float32).min
    builders = {
        "one row": lambda n: n.Relu(n.MatMul(with_nan(n, 1, 8), random(8, 4))),
        "rows": lambda n: n.Relu(n.MatMul(with_nan(n, 5, 8), random(8, 4))),
        "no ReLU": lambda n: n.Conv(with_nan(n, 2, 1, 2, 5), random(3, 1, 2, 1), strides=[2, 1]),
        "ReLU6": lambda n: n.Clip(
            n.Conv(with_nan(n, 1, 3, 6, 5), random(19, 3, 3, 3) * 2, random(19), pads=ONES),
            0.0,
            6.0,
        ),
        "in the bias": lambda n: n.Relu(
            n.Gemm(n.floats(1, 8), random(8, 4), np.float32([1, np.nan, -np.inf, 2]))
        ),
        "one position": lambda n: n.Relu(n.Conv(with_nan(n, 1, 3, 3, 3), random(8, 3, 3, 3))),
        "tail": lambda n: n.Relu(n.Conv(with_nan(n, 1, 5, 6, 6), random(5, 1, 4, 4), group=5)),
        "maximum": lambda n: n.MaxPool(n.fed(lowest), kernel_shape=[2, 2]),
    }
    for name, outcome in outcomes(builders, oracle=reference).items():
        assert (outcome.regions, outcome.ours) == (1, []), name
        assert not np.isfinite(outcome.results[0]).all(), name
        np.testing.assert_allclose(*outcome.results, *outcome.expected, atol=1e-5, err_msg=name)


def test_neighbours_that_do_not_fuse():
    for name, outcome in outcomes({name: x[0] for name, x in IN_PART.items()}).items():
        assert (outcome.regions, outcome.ours) == (1, IN_PART[name][1]), name
        outcome.check()

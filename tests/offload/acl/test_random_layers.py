"""Random shapes and windows. A release build of the library checks few of its own limits."""

from functools import partial

import numpy as np
import pytest

from tests.offload.acl.nets import ACL, outcomes
from tests.support.models import random
from tests.support.tools import needs_acl

pytestmark = needs_acl


def window(rng, most):
    """Half are square and evenly padded, for which the library has special kernels."""
    size, strides = rng.integers(1, most + 1, 2), rng.integers(1, 4, 2)
    pads = rng.integers(0, [*size, *size])
    if rng.random() < 0.5:
        size, strides = (
            np.full(2, rng.choice([1, 2, 3, 3, 3, 5])),
            np.full(2, rng.choice([1, 1, 2])),
        )
        pads = (
            np.full(4, size[0] // 2)
            * np.array([(0, 0, 0, 0), (1, 1, 1, 1), (0, 0, 1, 1)])[rng.integers(3)]
        )
    return {"kernel_shape": size.tolist(), "strides": strides.tolist(), "pads": pads.tolist()}


def slack(rng):
    """Often none: the library drops dimensions of size 1, and some kernels then go astray."""
    return rng.integers(0, 9, 2) * (rng.random(2) < 0.6)


def source(net, is_coded, rng, *shape):
    if not is_coded:
        return net.floats(*shape)
    return net.reals(net.codes(*shape), rng.uniform(0.01, 0.03), rng.integers(60, 200))


def result(net, is_coded, rng, y):
    return net.coded(y, rng.uniform(0.02, 0.05), rng.integers(0, 200)) if is_coded else y


def weights(net, is_coded, rng, *shape):
    """Small enough that a ceiling does not cut off most of the sums."""
    if is_coded:
        return net.weights(*shape, dtype=rng.choice([np.uint8, np.int8]))
    return random(*shape) / 8


def activated(net, rng, y):
    return [lambda: y, lambda: net.Relu(y), lambda: net.Clip(y, 0.0, rng.choice([1.5, 6.0]))][
        rng.integers(3)
    ]()


def convolution(net, is_coded, rng, is_depthwise):
    attributes = window(rng, 5)
    dilations = [(1, 1), (1, 1), (1, 1), (2, 2), (1, 3)][rng.integers(5)]
    spans = (np.array(attributes["kernel_shape"]) - 1) * dilations + 1
    channels, filters = rng.choice([1, 3, 8, 16, 19, 32], 2).tolist()
    group = channels if is_depthwise else 1
    filters = channels * int(rng.choice([1, 1, 1, 2, 3])) if is_depthwise else filters
    x = source(net, is_coded, rng, rng.choice([1, 1, 2]), channels, *spans + slack(rng))
    w = weights(net, is_coded, rng, filters, channels // group, *attributes["kernel_shape"])
    y = net.Conv(x, w, random(filters), group=group, dilations=dilations, **attributes)
    return result(net, is_coded, rng, activated(net, rng, y))


def dense(net, is_coded, rng):
    terms, outputs = rng.integers(1, 7, 2) * (16 if is_coded else 4)
    x = source(net, is_coded, rng, *[(1,), (1,), (2,), (5,), (17,), (2, 3)][rng.integers(6)], terms)
    y = net.Add(net.MatMul(x, weights(net, is_coded, rng, terms, outputs)), random(outputs))
    return result(net, is_coded, rng, activated(net, rng, y))


def pooling(net, is_coded, rng, op_type):
    attributes, channels = window(rng, 4), rng.integers(1, 4) * (16 if is_coded else 4)
    extents = attributes["kernel_shape"] + slack(rng)
    x = source(net, is_coded, rng, rng.choice([1, 1, 3]), channels, *extents)
    attributes["ceil_mode"] = int(rng.integers(2))
    if op_type == "AveragePool":
        attributes["count_include_pad"] = int(rng.integers(2))
    y = getattr(net, op_type)(x, **{} if "Global" in op_type else attributes)
    return result(net, is_coded, rng, y)


def add(net, is_coded, rng):
    shape = rng.integers(1, 5, rng.integers(1, 6))
    shape[1 if len(shape) == 4 else -1] *= 16 if is_coded else 4
    a, b = (source(net, is_coded, rng, *shape) for _ in range(2))
    return result(net, is_coded, rng, net.Add(a, b))


LAYERS = {
    "convolution": partial(convolution, is_depthwise=False),
    "depthwise": partial(convolution, is_depthwise=True),
    "dense": dense,
    "add": add,
    **{
        name: partial(pooling, op_type=name)
        for name in ("MaxPool", "AveragePool", "GlobalMaxPool", "GlobalAveragePool")
    },
}


@pytest.mark.full
@pytest.mark.parametrize("cpu", ["cortex-a72", "neoverse-n1"])
@pytest.mark.parametrize("is_coded", [False, True], ids=["float32", "uint8"])
@pytest.mark.parametrize("layer", LAYERS)
def test_random_layers(layer, is_coded, cpu):
    builders = {
        f"<{seed}>": partial(
            LAYERS[layer], is_coded=is_coded, rng=np.random.default_rng([seed, len(cpu)])
        )
        for seed in range(40)
    }
    found = outcomes(builders, ACL.replace("cortex-a72", cpu))
    assert sum(outcome.regions for outcome in found.values()) >= 20
    for outcome in found.values():
        outcome.check()

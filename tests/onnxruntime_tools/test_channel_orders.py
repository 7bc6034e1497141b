"""Images whose channels ONNX Runtime has put last or in blocks, and the operators between them."""

import platform
from functools import partial, reduce

import numpy as np
import onnx
import pytest
from onnx import helper

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.converters.microsoft import blocked
from tensorkiln.passes.channel_orders import channel_orders
from tensorkiln.pipeline import PASSES
from tests.onnxruntime_tools import tools
from tests.onnxruntime_tools.networks import FLOAT, Draft
from tests.support.interpreter import interpret
from tests.support.models import (
    assert_matches,
    import_model,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
)

pytestmark = pytest.mark.filterwarnings("ignore:ONNX Runtime laid out")
NCHWC = "com.microsoft.nchwc"


def resized(mode, transformation):
    attributes = {"coordinate_transformation_mode": transformation, "nearest_mode": "floor"}
    return lambda d, x: d.add("Resize", x, "", d.constant([1, 1, 2, 3]), mode=mode, **attributes)


def batch_norm(d, x):
    return d.add("BatchNormalization", x, *(d.normal(0.1, 32, mean=1) for _ in range(4)))


def gated(op):
    return lambda d, x: d.add(op, x, d.conv(d.add("GlobalMaxPool", x), 32, 32))


def through_channels_last(d, x):
    last = d.add("Softmax", d.add("Transpose", x, perm=[0, 2, 3, 1]))
    return d.add("Transpose", last, perm=[0, 3, 1, 2])


def padded_and_shared(d, x):
    shared = d.add("Relu", d.conv(x, 32, 20))
    return d.add("Add", d.conv(d.add("Abs", shared), 20, 32), d.conv(shared, 20, 32))


BLOCKED = {
    "batch norm": lambda d, x: d.add("Relu", batch_norm(d, d.add("Relu", x))),
    "channel scale": lambda d, x: d.add("Mul", d.add("Relu", x), d.normal(1, 32, 1, 1)),
    "groups": lambda d, x: d.conv(x, 32, 32, 3, group=2),
    "narrow layer": lambda d, x: d.conv(d.conv(x, 32, 6), 6, 32, 3),
    "padded depthwise": lambda d, x: d.conv(d.conv(d.conv(x, 32, 20), 20, 20, 3, group=20), 20, 32),
    "padded input": lambda d, x: d.conv(d.add("Abs", d.conv(x, 32, 20)), 20, 32),
    "padded alone": lambda d, x: d.conv(
        d.add("Abs", d.conv(d.add("Abs", d.conv(x, 32, 20)), 20, 20, 3, group=20)), 20, 32
    ),
    "padded and shared": padded_and_shared,
    "hard swish": lambda d, x: d.add("HardSwish", x),
    "silu": lambda d, x: d.add("Mul", x, d.add("Sigmoid", x)),
    "gelu": lambda d, x: d.add("Gelu", x, domain="com.microsoft"),
    "sum": lambda d, x: d.add("Sum", x, d.conv(x, 32, 32), d.add("Tanh", x)),
    "broadcast sum": gated("Add"),
    "broadcast product": gated("Mul"),
    "nearest": resized("nearest", "asymmetric"),
    "half pixel": resized("linear", "half_pixel"),
    "corners": resized("linear", "align_corners"),
    "average": lambda d, x: d.add(
        "AveragePool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1] * 4, count_include_pad=1
    ),
    "channels last": through_channels_last,
}
CHANNELS_LAST = {
    "pad": lambda d, x: d.add("Pad", x, d.ints([0, 0, 1, 2, 0, 0, 3, 0])),
    "slice": lambda d, x: d.add("Slice", x, d.ints([1]), d.ints([5]), d.ints([3])),
    "mean": lambda d, x: d.add("Add", x, d.add("ReduceMean", x, axes=[1, 3])),
    "concat": lambda d, x: d.add("Concat", x, d.add("Sigmoid", x), axis=2),
    "channel scale": BLOCKED["channel scale"],
    "hard swish": BLOCKED["hard swish"],
}


def between_convolutions(middle, steps, folder, sides):
    """Checks the saved model, and returns its nodes and the operators that the passes leave."""
    d = Draft()
    y = d.conv(middle(d, d.conv("x", 3, 32, 3)), 32, 16)
    model = d.finish({"x": (FLOAT, (2, 3, *sides))}, {y: (FLOAT, [None] * 4)})
    onnx.save(model, plain := folder / "plain.onnx")
    path = tools.apply([*steps, partial(tools.session_optimiser, level="all")], plain, folder)
    graph, x = (
        reduce(lambda graph, step: step(graph), PASSES, import_model(path)),
        random(2, 3, 5, 6),
    )
    assert_matches(interpret(graph, [x]), onnx_runtime(path, {"x": x}), 5e-2 if steps else 1e-4)
    return onnx.load(path).graph.node, [each.op.name for each in graph.nodes]


def is_a_layer(written):
    """Batch normalisation and scales are saved as convolutions too, under these names."""
    return written.op_type.endswith("Conv") and not written.name.endswith(("bn_nchwc", "mul_nchwc"))


@pytest.mark.parametrize("sides", [(5, 6), pytest.param(("h", "w"), marks=pytest.mark.full)])
@pytest.mark.parametrize("name", BLOCKED)
def test_blocks_are_taken_out(name, sides, tmp_path):
    written, left = between_convolutions(BLOCKED[name], [], tmp_path, sides)
    assert platform.machine() != "x86_64" or any(each.domain == NCHWC for each in written)
    assert not {"channel_blocks", "channels_last"} & set(left)
    assert left.count("conv") == sum(is_a_layer(each) for each in written)
    assert name != "padded alone" or "slice" not in left
    assert left.count("transpose") <= (name == "channels last")


@pytest.mark.parametrize("name", CHANNELS_LAST)
def test_channels_last_are_taken_out(name, tmp_path):
    samples = [{"x": random(2, 3, 5, 6)}]
    quantise = partial(tools.static_quantiser, samples=samples, form="QOperator")
    written, left = between_convolutions(CHANNELS_LAST[name], [quantise], tmp_path, (5, 6))
    assert any(a.name == "channels_last" and a.i for each in written for a in each.attribute)
    assert not {"channels_last", "transpose"} & set(left)


def blocked_model(nodes, x, constants):
    model = make_model(nodes, {"x": x}, constants=constants)
    model.opset_import.append(helper.make_opsetid(NCHWC, 1))
    return model


@pytest.mark.parametrize(
    "middle",
    [
        node("Add", "blocked row", "z"),
        node("Concat", "blocked blocked", "z", axis=2),
        node("CumSum", "blocked one", "z"),
    ],
)
def test_an_operator_that_depends_on_the_order_sees_the_blocks(middle):
    x, block = random(2, 32, 3, 5), blocked.block_size()
    constants = {"row": random(5), "one": ints(1).reshape(())}
    model = blocked_model(
        [node("ReorderInput", "x", "blocked", domain=NCHWC), middle], x, constants
    )
    model.graph.output[0].name = "z"
    stored = {"blocked": x.reshape(2, -1, block, 3, 5).transpose(0, 1, 3, 4, 2).reshape(x.shape)}
    expected = onnx_runtime(make_model([middle], stored, "z", constants), stored)
    assert_matches(interpret(channel_orders(import_model(model)), [x]), expected)


def test_blocks_of_eight_are_read_with_a_warning_or_refused(monkeypatch):
    x, w = random(1, 16, 4, 4), random(24, 16, 3, 3)
    stored = w.reshape(3, 8, 2, 8, 3, 3).transpose(0, 2, 4, 5, 3, 1).reshape(w.shape)
    nodes = [
        node("ReorderInput", "x", "a", domain=NCHWC),
        node("Conv", "a w", "b", domain=NCHWC),
        node("ReorderOutput", "b", "y", domain=NCHWC, channels=20),
    ]
    model = blocked_model(nodes, x, {"w": stored})
    plain = make_model([node("Conv", "x w", "y")], {"x": x}, constants={"w": np.array(w[:20])})
    monkeypatch.setattr(blocked, "block_size", lambda: 8)
    with pytest.warns(UserWarning, match="blocks of 8 channels"):
        assert_matches(interpret(import_model(model), [x]), onnx_runtime(plain, {"x": x}))
    monkeypatch.setattr(blocked, "block_size", lambda: 16)
    with pytest.raises(ModelError, match="optimised for another processor"):
        import_model(model)

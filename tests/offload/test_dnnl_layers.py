"""What oneDNN takes gives the right answers, and what it declines is still right."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.database.history import ChosenKernel, TuningHistory
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.pipeline import build_package, form_kernels, optimise
from tensorkiln.runtime.model import Model
from tensorkiln.strategy.libraries import libraries_for
from tensorkiln.strategy.select import Choice
from tensorkiln.targets.common.problem import Problem
from tests.offload.libraries import DNNL, algorithms, checked, declines, needs_dnnl, sampled
from tests.support.models import (
    Fed,
    assert_matches,
    import_model,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)

pytestmark = needs_dnnl


def fed(*shape):
    return Fed(random(*shape))


def conv(x, w, **attributes):
    return single_node("Conv", fed(*x), random(*w), random(w[0]), **attributes)


def pool(kind, x, size, **attributes):
    return single_node(kind, fed(*x), kernel_shape=size, **attributes)


LAYERS = {
    "odd sizes": conv((2, 5, 11, 7), (13, 5, 3, 2)),
    "uneven padding": conv((1, 19, 9, 9), (7, 19, 3, 3), pads=[0, 2, 1, 0], strides=[2, 1]),
    "dilated": conv((1, 8, 12, 13), (9, 8, 3, 3), dilations=[2, 3], pads=[2, 3, 2, 3]),
    "grouped": conv((1, 12, 6, 7), (15, 4, 3, 3), group=3),
    "depthwise": conv((1, 21, 9, 8), (21, 1, 5, 5), group=21, pads=[2] * 4, strides=[2, 2]),
    "depth multiplier": conv((1, 6, 5, 5), (12, 1, 3, 3), group=6),
    "one filter": conv((1, 7, 5, 5), (1, 7, 1, 1)),
    "1-D": conv((2, 6, 17), (10, 6, 4), pads=[3, 1]),
    "3-D": conv((1, 3, 5, 6, 7), (9, 3, 2, 3, 3), pads=[1] * 6),
    "fed filters": single_node("Conv", fed(1, 9, 6, 6), fed(17, 9, 3, 3)),
    "dense": single_node("Gemm", fed(5, 37), random(11, 37), random(11), transB=1, alpha=0.5),
    "one column": single_node("MatMul", fed(3, 9), random(9, 1)),
    "batched weights": single_node("MatMul", fed(2, 3, 5, 7), random(3, 7, 4)),
    "both broadcast": single_node("MatMul", fed(2, 1, 5, 7), fed(1, 3, 7, 4)),
    "constant on the left": single_node("MatMul", random(6, 7), fed(2, 7, 5)),
    "max": pool("MaxPool", (2, 11, 9, 10), [3, 2], strides=[2, 2], pads=[1, 0, 1, 1]),
    "max, rounded up": pool("MaxPool", (1, 16, 8, 8), [3, 3], strides=[2, 2], ceil_mode=1),
    "max, 1-D": pool("MaxPool", (1, 5, 12), [3]),
    "average": pool("AveragePool", (1, 13, 7, 7), [3, 3], pads=[1] * 4, count_include_pad=1),
    "average, 3-D": pool("AveragePool", (1, 4, 4, 5, 6), [2, 2, 3]),
    "global average": single_node("GlobalAveragePool", fed(2, 1001, 5, 3)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer(name):
    model, feeds = LAYERS[name]
    others = {name: random(*x.shape, seed=1) for name, x in feeds.items()}
    assert algorithms(checked(model, [feeds, others])) == ["dnnl"]


@pytest.mark.parametrize("attributes", [{"pads": [1] * 4}, {"strides": [2, 2], "ceil_mode": 1}])
def test_an_average_that_leaves_out_the_padding(attributes):
    assert "dnnl" in algorithms(checked(*pool("AveragePool", (1, 9, 8, 8), [3, 3], **attributes)))


CONSTANTS = {
    "w": random(11, 11, 3, 3),
    "b": random(11),
    "depthwise": random(11, 1, 3, 3),
    "channels": random(11, 1, 1),
    "rows": random(6, 1),
    "square": random(7, 7),
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "six": np.float32(6),
}
ANCHORS = {
    "convolution": node("Conv", "x w b", "a", pads=[1] * 4),
    "depthwise": node("Conv", "x depthwise", "a", pads=[1] * 4, group=11),
    "matmul": node("MatMul", "x square", "a"),
    "max": node("MaxPool", "x", "a", kernel_shape=[3, 3], pads=[1] * 4),
    "average": node(
        "AveragePool", "x", "a", kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1
    ),
}
TAILS = {
    "relu": [node("Relu", "a", "y")],
    "relu6": [node("Clip", "a zero six", "y")],
    "residual": [node("Add", "other a", "c"), node("Relu", "c", "y")],
    "chain": [
        *(node("Relu", "a", "c"), node("Sub", "c half", "d"), node("Div", "d other", "e")),
        *(node("Mul", "x e", "f"), node("Div", "f six", "g"), node("Sub", "g x", "y")),
    ],
}


def layer_with(anchor, tail):
    feeds = {"x": 3 * random(2, 11, 6, 7), "other": 2 + np.abs(random(2, 11, 6, 7, seed=1))}
    return make_model([ANCHORS[anchor], *tail], feeds, constants=CONSTANTS), feeds


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("anchor", sampled(ANCHORS, ["convolution", "matmul"]))
def test_post_operations_are_fused(anchor, tail):
    assert algorithms(checked(*layer_with(anchor, TAILS[tail]))) == ["dnnl"]


def test_a_post_operation_with_one_number_for_each_channel():
    tail = [node("Relu", "a", "c"), node("Mul", "c channels", "y")]
    assert algorithms(checked(*layer_with("convolution", tail))) == ["dnnl"]


@pytest.mark.parametrize("tail", ["relu", "relu6"])
@pytest.mark.parametrize("anchor", sampled(ANCHORS, ["depthwise", "max"]))
def test_nan_and_infinity_come_out_where_our_own_code_puts_them(anchor, tail):
    """ONNX Runtime is no oracle here, because its max pooling drops some NaNs."""
    model, feeds = layer_with(anchor, TAILS[tail])
    feeds["x"][0, 3, 0, 0], feeds["x"][0, 10, 5, 5] = np.nan, -np.inf
    feeds["x"][1, 4, 2, 3] = np.inf
    (expected,) = tk.compile(model, "llvm -winograd=0").run(feeds)
    assert 0 < np.isnan(expected).mean() < 0.2
    assert algorithms(checked(model, feeds, oracle=lambda *_: [expected])) == ["dnnl"]


def test_the_two_windows_where_max_pooling_differs_from_ours():
    model, feeds = pool("MaxPool", (1, 8, 1, 6), [1, 2], strides=[1, 2])
    feeds["x0"][...] = [-np.inf, -np.inf, -np.inf, np.inf, -np.inf, 1]
    (y,) = tk.compile(model, DNNL).run(feeds)
    np.testing.assert_array_equal(y[0, 0, 0], [np.finfo(np.float32).min, np.nan, 1])


def test_relu6_gives_its_bounds_exactly():
    model, feeds = layer_with("convolution", TAILS["relu6"])
    (y,) = tk.compile(model, DNNL).run(feeds)
    assert (y.min(), y.max()) == (0, 6) and not np.signbit(y).any()


def after_convolution(*tail):
    return layer_with("convolution", tail)


DECLINED = {
    "only float32": ("matmul", single_node("MatMul", Fed(ints([1, 2])), ints([3, 4], [5, 6]))),
    "window is dilated": ("pool", pool("MaxPool", (1, 8, 9, 9), [2, 2], dilations=[2, 2])),
    "wholly in the padding": (
        "conv",
        single_node("Conv", fed(1, 4, 3, 3), random(5, 4, 1, 1), pads=[1] * 4),
    ),
    "a sum over a whole image": ("reduce", single_node("ReduceMax", fed(2, 3, 4, 5))),
    "max with 0.5 would lose NaN": ("max", after_convolution(node("Max", "a half", "y"))),
    "min with 6 would lose NaN": ("min", after_convolution(node("Min", "a six", "y"))),
    "only with a number": ("max", after_convolution(node("Max", "a other", "y"))),
    "neither whole nor": ("add", after_convolution(node("Add", "a rows", "y"))),
    "no pattern matches": ("sub", after_convolution(node("Sub", "other a", "y"))),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_is_declined_has_a_reason_and_is_right(reason):
    operator, (model, feeds) = DECLINED[reason]
    found = declines(checked(model, feeds))
    assert list(found) == [operator]
    assert reason in found[operator]


def test_open_sizes_are_declined():
    model, _ = single_node("MatMul", Fed(random(1, 9), ("rows", 9)), random(9, 5))
    compiled = checked(model, [{"x0": random(rows, 9)} for rows in (1, 7)])
    assert "dnnl" not in algorithms(compiled)
    assert "rows is not known until run time" in declines(compiled)["matmul"]


LAYOUTS = [
    *(Layout.plain(4), Layout.channels_last(4)),
    *(Layout.plain(4).blocked(1, block) for block in (4, 8, 16, 32)),
]


def lone_layer(layer, channels):
    feeds = {"x": random(2, channels, 5, 6), "other": random(2, channels, 5, 6, seed=1)}
    weights = {"w": random(channels, channels, 3, 3), "b": random(channels)}
    model = make_model([ANCHORS[layer], *TAILS["residual"]], feeds, constants=weights)
    return model, feeds, form_kernels(optimise(import_model(model)), tk.Target(DNNL))


def problem_of(kernel, read, written):
    """The residual follows the result."""
    image, *rest = (x.type.layout if x.data is not None else written for x in kernel.inputs)
    assert image is written
    return Problem(Workload.of(kernel)[0], tk.Target(DNNL), (read, *rest), (written,))


@pytest.mark.parametrize("layer", sampled(["convolution", "max"], ["convolution"]))
@pytest.mark.parametrize("number", range(len(LAYOUTS)), ids=lambda n: LAYOUTS[n].name)
def test_a_plan_can_give_it_one_layer_in_any_of_our_layouts(layer, number):
    model, feeds, fused = lone_layer(layer, 64)
    (kernel,) = fused.nodes
    problem = problem_of(kernel, LAYOUTS[number], LAYOUTS[number - 1])
    assert libraries_for(problem) == ["dnnl"]
    history = TuningHistory(planned={kernel: ChosenKernel(KernelRequest(problem, "dnnl"))})
    compiled = build_package(fused, problem.target, history)
    assert Choice(problem, "dnnl") in compiled.selection.choices.values()
    assert_matches(Model(compiled.package).run(feeds), onnx_runtime(model, feeds))


def test_it_is_not_offered_blocks_that_are_padded():
    (kernel,) = lone_layer("convolution", 12)[2].nodes
    offers = [libraries_for(problem_of(kernel, layout, LAYOUTS[0])) for layout in LAYOUTS]
    assert offers == [["dnnl"]] * 3 + [[]] * 3

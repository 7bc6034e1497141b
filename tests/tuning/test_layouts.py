"""Every candidate that the graph tuner may choose computes the same as its workload."""

import numpy as np
import pytest

from tensorkiln.assemble.kernels import KernelRequest, build_kernel
from tensorkiln.database.store import Database
from tensorkiln.ir.layout import Layout
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.layout_options import choices_for, find_images, image_layouts
from tensorkiln.tuning.measurer import Candidate, Measurer
from tests.support.models import make_model, node, random
from tests.tuning.models import branching, choices_of


def between_copies(op, *weights, channels=64, **attributes):
    """The operator between two pools, so that the layouts on both its sides are free."""
    names = [f"w{n}" for n in range(len(weights))]
    nodes = [
        node("MaxPool", "x", "a", kernel_shape=[2, 2]),
        node(op, ["a", *names], "b", **attributes),
        node("MaxPool", "b", "y", kernel_shape=[2, 2]),
    ]
    constants = dict(zip(names, weights, strict=True))
    return make_model(nodes, {"x": random(1, channels, 10, 13)}, constants=constants)


LAYERS = {
    "pointwise": between_copies("Conv", random(96, 64, 1, 1)),
    "3x3": between_copies("Conv", random(64, 64, 3, 3), pads=[1] * 4),
    "strided": between_copies("Conv", random(64, 64, 3, 3), strides=[2, 2]),
    "depthwise": between_copies("Conv", random(64, 1, 3, 3), group=64, pads=[1] * 4),
    "pool": between_copies("MaxPool", kernel_shape=[3, 3], strides=[2, 2]),
    "ragged": between_copies("Conv", random(43, 37, 1, 1), channels=37),
    "grouped": between_copies("Conv", random(64, 16, 1, 1), group=4),
}


def candidates(name, target):
    fused, defaults = choices_of(LAYERS[name], target)
    layer = fused.nodes[1]
    return layer, choices_for(layer, *defaults[layer], find_images(defaults))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.gate
def test_a_layer_is_right_in_channels_last_and_in_two_blockings(name, target, request):
    layer, choices = candidates(name, target)
    layouts = image_layouts(layer.inputs[0], target)
    assert len(layouts) == 3
    pairs = {(x.problem.input_layouts[0], x.problem.output_layouts[0]) for x in choices}
    assert pairs == {(a, b) for a in layouts for b in layouts}

    with LocalDevice() as device:
        measurer = Measurer(device, Database(), 0)
        tried = choices if request.config.getoption("full") else choices[-3::2]
        for built_kernel in measurer.build(Candidate(*choice, ()) for choice in tried):
            assert measurer.check(built_kernel) is None, built_kernel.request


@pytest.mark.parametrize("name", ["pointwise", "3x3", "depthwise", "pool"])
def test_blocks_are_read_and_written_as_whole_vectors(name, target):
    choice = candidates(name, target)[1][-1]
    assert choice.problem.input_layouts[0].is_blocked
    kernel = build_kernel(KernelRequest(*choice), listings=True)
    assert "gather" not in kernel.listings["ll"] and "scatter" not in kernel.listings["ll"]
    assert name == "3x3" or kernel.shared_bytes == kernel.thread_bytes == 0


def test_a_residual_follows_the_layout_of_the_result(target):
    fused, defaults = choices_of(branching()[0], target)
    (layer,) = (x for x in fused.nodes if len(x.subgraphs[0].nodes) == 2)
    problems = [x.problem for x in choices_for(layer, *defaults[layer], find_images(defaults))]
    blocked = [problem for problem in problems if problem.output_layouts[0].is_blocked]
    assert blocked
    for problem in blocked:
        assert problem.input_layouts[2] == problem.output_layouts[0]


@pytest.mark.parametrize("text", ["", "0,1,2", "2,0,1", "0,1,2,1:4", "1,0,2,0:2,1:3,0:2"])
def test_unpacking_undoes_packing(text):
    layout = Layout.parse(text)
    array = random(*(5, 7, 3)[: layout.rank])
    packed = np.ascontiguousarray(layout.pack(array)).reshape(-1)
    np.testing.assert_array_equal(layout.unpack(packed, array.shape), array, strict=True)

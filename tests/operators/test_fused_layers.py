"""Layers large enough, or arranged so, that each special path of the default schedules is taken."""

import numpy as np
import pytest

from tensorkiln import Target
from tensorkiln.from_onnx import compile_model
from tests.support.kernels import innermost_loops, spills
from tests.support.models import Fed, check, ints, make_model, node, random, single_node


def algorithms(model, target):
    return [call.algorithm for call in compile_model(model, target).package.manifest.calls]


@pytest.mark.cpu
@pytest.mark.parametrize(("chain", "stride"), [("pdp", 1), ("pd", 2), ("dp", 1)])
@pytest.mark.gate
def test_depthwise_layers_share_a_kernel_with_their_neighbours(chain, stride, target):
    target = Target({**target.to_json(), "num-cores": 2})
    height = 1 + target.cpu.l2_bytes // (4 * 70 * 61)
    x = random(1, 70 if chain == "dp" else 9, height, 61)
    constants = {"p0": random(70, 9, 1, 1), "d": random(70, 1, 3, 3), "p1": random(9, 70, 1, 1)}
    nodes, value = [], "x"
    for kind in chain:
        if kind == "d":
            conv = node(
                "Conv", [value, "d"], "depthwise", group=70, pads=[1] * 4, strides=[stride] * 2
            )
        else:
            conv = node("Conv", [value, "p1" if nodes else "p0"], f"mixed{len(nodes)}")
        nodes += [conv, node("Relu", conv.output, value := f"active{len(nodes)}")]
    nodes.append(node("Add", [value, "x" if chain == "pdp" else value], "y"))
    model = make_model(nodes, {"x": x}, constants=constants)
    assert algorithms(model, target)[0] == "bands"
    check(model, {"x": x}, target)


@pytest.mark.parametrize(
    ("depth", "window", "activation", "first"),
    [
        (8, 3, "Relu", "bands"),
        (8, 3, "Tanh", "direct"),
        (8, 7, "Relu", "direct"),
        (96, 3, "Relu", "direct"),
    ],
)
def test_no_band_computes_costly_rows_twice(depth, window, activation, first):
    cpu = "llvm -mtriple=x86_64-linux-gnu -mcpu=znver3 -num-cores=2"
    nodes = [
        node("Conv", "x p", "wide"),
        node(activation, "wide", "active"),
        node("Conv", "active d", "y", group=144, pads=[window // 2] * 4),
    ]
    constants = {"p": random(144, depth, 1, 1), "d": random(144, 1, window, window)}
    model = make_model(nodes, {"x": random(1, depth, 56, 56)}, constants=constants)
    assert algorithms(model, Target(cpu))[0] == first


@pytest.mark.cpu
@pytest.mark.parametrize("shape", [(3, 40, 9, 10), ("n", 40, "h", "w")])
@pytest.mark.gate
def test_winograd_tiles_run_across_images(shape, target):
    model, feeds = single_node(
        "Conv", Fed(random(3, 40, 9, 10), shape), random(72, 40, 3, 3), pads=[1] * 4
    )
    assert algorithms(model, target)[0].startswith("winograd")
    check(model, feeds, target)


@pytest.mark.cpu
def test_a_deep_product_is_summed_in_blocks(target):
    depth = 1 + target.cpu.l2_bytes // 32
    check(*single_node("MatMul", Fed(random(41, depth)), random(depth, 70)), target)


@pytest.mark.cpu
def test_a_channel_shuffle_and_a_reversal_need_no_gather(target):
    nodes = [
        node("Reshape", "x groups", "grouped"),
        node("Transpose", "grouped", "turned", perm=[0, 2, 1]),
        node("Reshape", "turned flat", "shuffled"),
        node("Slice", "x last before last last", "reversed"),
        node("Add", "shuffled reversed", "y"),
    ]
    constants = {
        "groups": ints(3, 4, 32),
        "flat": ints(3, 128),
        "last": ints(-1),
        "before": ints(-999),
    }
    model = make_model(nodes, feeds := {"x": random(3, 128)}, constants=constants)
    assert "masked.gather" not in compile_model(model, target, dump=["ll"]).dumps["ll"]
    check(model, feeds, target)


@pytest.mark.cpu
def test_groups_that_end_inside_a_vector_need_no_gather(target):
    nodes = [
        node("Conv", "x w", "a", group=4),
        node("Conv", "a w", "b", group=4),
        node("GlobalMaxPool", "b", "y"),
    ]
    model = make_model(
        nodes, feeds := {"x": random(1, 272, 8, 8)}, constants={"w": random(272, 68, 1, 1)}
    )
    assert "masked.gather" not in compile_model(model, target, dump=["ll"]).dumps["ll"]
    check(model, feeds, target)


@pytest.mark.parametrize("cpu", ["haswell", "skylake-avx512"])
@pytest.mark.parametrize(
    "shape", [(784, 128, 512), (128, 384, 384), ("m", 768, 768), (1, 512, 1000)]
)
def test_default_tiles_do_not_spill(cpu, shape):
    m, k, n = shape
    a = Fed(np.zeros((m if isinstance(m, int) else 1, k), np.float32), (m, k))
    model, _ = single_node("MatMul", a, random(k, n))
    cross = Target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    loops = innermost_loops(compile_model(model, cross, dump=["asm"]).dumps["asm"], "vfmadd")
    assert loops
    assert not any(map(spills, loops))


@pytest.mark.cpu
def test_a_strided_1x1_of_one_channel_is_not_taken_for_depthwise(target):
    target = Target({**target.to_json(), "num-cores": 1})
    feeds = {"x": random(1, 2, 1 + target.cpu.l2_bytes // 1024, 256)}
    nodes = [node("Conv", "x mix", "a"), node("Conv", "a gain", "y", strides=[2, 2])]
    check(
        make_model(nodes, feeds, constants={"mix": random(1, 2, 1, 1), "gain": random(1, 1, 1, 1)}),
        feeds,
        target,
    )

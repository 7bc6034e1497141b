"""Integer products are exact with every instruction, and at the extremes where others saturate."""

import re

import numpy as np
import pytest

from tensorkiln import Target
from tensorkiln.from_onnx import compile_model
from tests.support.kernels import innermost_loops, spills
from tests.support.models import Fed, check, make_model, node, random, reference, single_node

U8, S8 = np.uint8, np.int8


@pytest.fixture(params=["", "-avx512vnni,-avxvnni", "-avx512f", "-avx512f,-avxvnni", "-avx"])
def each_instruction(request, target):
    """The target, and on x86 the same with each dot product in turn as its best."""
    if not request.param or target.has_device or target.cpu.architecture != "x86_64":
        return target
    options = target.to_json()
    return Target({**options, "mattr": [*options.get("mattr", ()), *request.param.split(",")]})


@pytest.mark.parametrize(
    ("left", "right", "right_zero", "shape"),
    [
        (U8, S8, 0, (13, 70, 65)),
        (S8, S8, 0, (5, 3, 1)),
        (U8, U8, 128, (1, 64, 33)),
        (S8, U8, 7, (9, 31, 20)),
    ],
)
def test_matmul(left, right, right_zero, shape, each_instruction):
    m, k, n = shape
    a, b = random(m, k, dtype=left), random(k, n, dtype=right)
    a[0], b[:, 0] = np.iinfo(left).max, np.iinfo(right).min
    operands = Fed(a, ("m", k)), b, Fed(left(100)), right(right_zero)
    check(*single_node("MatMulInteger", *operands), each_instruction, oracle=reference)


def test_matmul_of_two_inputs(each_instruction):
    a, b = (
        Fed(random(2, 7, 9, dtype=U8), (2, 7, "k")),
        Fed(random(2, 9, 18, dtype=S8), (2, "k", 18)),
    )
    check(*single_node("MatMulInteger", a, b, U8(3), S8(-4)), each_instruction, oracle=reference)


@pytest.mark.parametrize(
    ("channels", "groups", "w_zero"), [(3, 1, 0), (24, 2, 0), (6, 2, 0), (8, 1, 5), (22, 22, 5)]
)
def test_conv(channels, groups, w_zero, each_instruction):
    x, w = Fed(random(1, channels, 7, 9, dtype=U8)), random(22, channels // groups, 3, 2, dtype=S8)
    model, feeds = single_node(
        "ConvInteger", x, w, U8(131), S8(w_zero), group=groups, pads=[1, 0, 2, 1]
    )
    check(model, feeds, each_instruction, oracle=reference)


@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [
        ("-mtriple=x86_64-linux-gnu -mcpu=haswell", r"vpmaddwd.*ymm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=alderlake", r"vpdpbusd.*ymm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=skylake-avx512", r"vpmaddwd.*zmm"),
        ("-mtriple=x86_64-linux-gnu -mcpu=cascadelake", r"vpdpbusd.*zmm"),
        ("-mtriple=aarch64-linux-gnu -mcpu=neoverse-n1", r"sdot"),
        ("-mtriple=aarch64-linux-gnu -mcpu=cortex-a72", r"smlal"),
    ],
)
def test_each_cpu_gets_its_instruction_and_no_spill(cpu, instruction):
    operands = Fed(random(48, 256, dtype=U8)), random(256, 192, dtype=S8), Fed(U8(1))
    model, _ = single_node("MatMulInteger", *operands)
    listing = compile_model(model, Target(f"llvm {cpu}"), dump=["asm"]).dumps["asm"]
    loops = innermost_loops(listing, instruction)
    assert loops
    assert not any(map(spills, loops))
    others = {"vpmaddubsw", "vpdpbusd", "sdot"} - {instruction.partition(".")[0]}
    assert not re.search("|".join(others), listing)


def test_a_qdq_block_runs_on_integers(target):
    def through(name, result, scale):
        return [
            node("QuantizeLinear", f"{name} {scale} zero", f"{name}_q"),
            node("DequantizeLinear", f"{name}_q {scale} zero", result),
        ]

    nodes = [
        *through("x", "a", "fine"),
        node("DequantizeLinear", "w w_scale w_zero", "weights", axis=0),
        node("Conv", "a weights bias", "c", pads=[1] * 4),
        *through("c", "d", "coarse"),
        node("MaxPool", "d", "p", kernel_shape=[2, 2]),
        *through("p", "y", "coarse"),
    ]
    constants = {
        "fine": np.float32(1 / 32),
        "coarse": np.float32(1 / 4),
        "zero": U8(120),
        "w": random(20, 8, 3, 3, dtype=S8),
        "w_scale": np.float32(2.0) ** -np.arange(7, 27, dtype=np.float32).clip(max=9),
        "w_zero": np.zeros(20, S8),
        "bias": np.arange(20, dtype=np.float32) / 16,
    }
    feeds = {"x": random(1, 8, 10, 11)}
    model = make_model(nodes, feeds, constants=constants)
    # With scales that are powers of two, the float layer is exact as well.
    check(model, feeds, target, tolerance=0)
    calls = compile_model(model, target).package.manifest.calls
    assert [" ".join(call.operators) for call in calls] == [
        "quantise integer_conv cast mul add quantise",
        "pool dequantise",
        *([] if target.has_device else ["copy"]),  # From channels last.
    ]

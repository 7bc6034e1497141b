"""Normalisations, pools and ranges, on channels-last tensors and on those cut in blocks."""

import re

import numpy as np
import pytest

from tensorkiln import Target
from tensorkiln.assemble.kernels import schedule_of
from tensorkiln.from_onnx import compile_model
from tensorkiln.ir.printer import format_function
from tensorkiln.schedule import lower
from tests.support.kernels import assembly, innermost_loops
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    ints,
    make_model,
    node,
    random,
    reference,
    single_node,
)

MANY_CORES = Target("llvm -mtriple=x86_64-linux-gnu -mcpu=skylake-avx512 -num-cores=16")
OPEN = {"x": ("n", 4, "h", "w")}
gate = pytest.mark.gate
NORMS = {
    "group": [node("GroupNormalization", "a gain shift", "b", num_groups=4)],
    "instance": [node("InstanceNormalization", "a gain shift", "b")],
    "torch": [
        node("Shape", "a", "whole"),
        node("Reshape", "a split", "groups"),
        node("InstanceNormalization", "groups four four", "normal"),
        node("Reshape", "normal whole", "b"),
    ],
    "excited": [node("GlobalAveragePool", "a", "means"), node("Mul", "a means", "b")],
    "peak": [node("GlobalMaxPool", "a", "peaks"), node("Sub", "a peaks", "b")],
}


def between_convolutions(norm, x, channels=20, shapes=None):
    nodes = [node("Conv", "x up gain", "a"), *NORMS[norm], node("Conv", "b down", "y")]
    constants = {"up": random(channels, 4, 1, 1), "down": random(16, channels, 1, 1)}
    constants |= {"gain": random(channels), "shift": random(channels, seed=1)}
    constants |= {"split": ints(0, 4, -1), "four": random(4)}
    return make_model(nodes, {"x": x}, constants=constants, shapes=shapes)


def kernel_with(operator, model):
    (request,) = (
        request
        for kernel, request in compile_model(model, MANY_CORES).launches
        if kernel.subgraphs[0].has_operator(operator)
    )
    return schedule_of(request), request.problem.symbols


def tasks_of(schedule, symbols):
    loops = format_function(lower(schedule, "kernel", symbols))
    return [int(count) for count in re.findall(r"parallel\((\d+)\)", loops)]


def test_groups_between_convolutions(target):
    x = random(1, 4, 17, 19)
    check(between_convolutions("torch", x, channels=32), {"x": x}, target)


@gate
@pytest.mark.parametrize("norm", NORMS)
def test_open_sizes_between_convolutions(norm, target):
    shapes = [(2, 4, 1, 2), (1, 4, 37, 31), (3, 4, 5, 130)]
    feeds = [{"x": random(*shape)} for shape in shapes]
    check(between_convolutions(norm, feeds[0]["x"], shapes=OPEN), feeds, target)


@gate
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("channels", "side"), [(128, 7), (36, 41), (532, 19)])
def test_fixed_sizes_between_convolutions(norm, channels, side, target):
    x = random(2, 4, side, side + 1)
    check(between_convolutions(norm, x, channels), {"x": x}, target)


def test_a_large_mean_does_not_cancel_the_variance(target):
    # Float32 holds every sum of these exactly, so all that can be lost is the variance.
    half = np.round(random(1, 2, 1024) * 4) / 4
    x = np.concatenate([1024 + half, 1024 - half], axis=2)
    x[0, 1] = 1024
    one, zero = np.ones(2, np.float32), np.zeros(2, np.float32)
    wide = x.astype(np.float64)
    expected = (wide - 1024) / np.sqrt(wide.var(axis=2, keepdims=True) + 1e-5)
    model, feeds = single_node("InstanceNormalization", Fed(x), one, zero)
    check(model, feeds, target, expected=[np.float32(expected)])


@gate
def test_a_nan_or_an_infinity_spoils_only_its_own_group(target):
    x, one = random(1, 6, 9, 9), np.ones(6, np.float32)
    x[0, 0, 3, 3], x[0, 5, 0, 0] = np.nan, np.inf
    model, feeds = single_node("GroupNormalization", Fed(x), one, one, num_groups=3)
    check(model, feeds, target, oracle=reference)


@pytest.mark.parametrize("norm", ["torch", pytest.param("group", marks=gate)])
def test_groups_of_channels_are_read_in_order_by_every_core(norm):
    model = between_convolutions(norm, random(1, 4, 64, 64), channels=80)
    schedule, symbols = kernel_with("standardise", model)
    tasks = tasks_of(schedule, symbols)
    assert min(tasks[0], tasks[-1]) >= 32
    listing = assembly(schedule, MANY_CORES, symbols)
    for work in ("vcvtps2pd", "vsubps"):
        loops = innermost_loops(listing, work)
        assert loops and not any("gather" in line for loop in loops for line in loop)


@gate
@pytest.mark.parametrize(
    ("op", "shape", "axes"),
    [
        ("ReduceSum", (200_003,), [0]),
        ("ReduceSum", (3, 70_001), [0, 1]),
        ("ReduceMax", (1, 301, 333), [1, 2]),
        ("ReduceSum", (2, 1001, 35), [1]),
        ("ReduceMin", (259, 3, 1030), [0]),
    ],
    ids=str,
)
@pytest.mark.parametrize("is_open", [False, True])
def test_long_reductions_in_blocks(op, shape, axes, is_open, target):
    x = random(*shape) + 1
    declared = tuple(f"d{axis}" for axis in range(x.ndim)) if is_open else None
    model, _ = single_node(op, Fed(x, declared), ints(*axes))
    run = compile_for(model, target)
    function = {"ReduceSum": np.sum, "ReduceMax": np.max, "ReduceMin": np.min}[op]
    for each in [x, x[..., :1], x[:1, ...]] if is_open else [x]:
        expected = function(each.astype(np.float64), tuple(axes), keepdims=True)
        assert_matches(run({"x0": each}), [np.float32(expected)])


@pytest.mark.parametrize("declared", [None, pytest.param(("n", "rows", 391), marks=gate)])
def test_a_dynamic_range_is_found_in_any_block(declared, target):
    x = random(1, 203, 391)
    model, _ = single_node("DynamicQuantizeLinear", Fed(x, declared), results=3)
    feeds = []
    for position in (0, 40_000, x.size - 1):
        feeds.append({"x0": x.copy()})
        feeds[-1]["x0"].flat[[position, position - 7]] = 30, -20
    check(model, [*feeds, {"x0": np.abs(x)}], target, oracle=reference)


def test_a_dynamic_range_is_one_pass_on_several_cores():
    model, _ = single_node("DynamicQuantizeLinear", Fed(random(1, 128, 1536)), results=3)
    assert len(compile_model(model, MANY_CORES).launches) == 2
    schedule, symbols = kernel_with("quantisation_parameters", model)
    assert len(schedule.readers(schedule.inputs[0])) == 1
    assert tasks_of(schedule, symbols)[0] >= 16

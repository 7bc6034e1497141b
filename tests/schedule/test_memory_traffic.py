"""Schedules that block or prefetch for the caches compute the same, and fetch the right lines."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.codegen.reciprocals import without_division
from tensorkiln.from_onnx import compile_model
from tensorkiln.ir.evaluate import evaluate_index
from tensorkiln.ir.loops import For, Prefetch, children
from tensorkiln.ir.tensor import Tensor, compute
from tensorkiln.schedule import Schedule, lower
from tensorkiln.strategy.select import candidates
from tensorkiln.targets.kind import algorithms_of
from tests.schedule.test_fused_kernels import assert_same_as_unscheduled, one_kernel, replayed
from tests.support.models import Fed, check, compile_for, make_model, node, random, single_node

AVX512 = "llvm -mcpu=icelake-server -mtriple=x86_64-linux-gnu"


def convolution(x, w, target, shape=None, **attributes):
    conv = node("Conv", "x w", "y", **attributes)
    model = make_model([conv], {"x": random(*x)}, "y", {"w": random(*w)}, shape and {"x": shape})
    return one_kernel(model, target)


def assert_right(algorithm, problem, decisions, sizes=((),)):
    s, symbols = replayed(algorithm, problem, decisions), problem.workload.symbols
    plain = algorithms_of(problem.target)["generic"].unscheduled(problem)[0]
    sizes = [dict(zip(symbols, each, strict=True)) for each in sizes]
    assert_same_as_unscheduled(s, plain, problem.target, symbols, sizes)


@pytest.mark.gate
@pytest.mark.parametrize(
    ("x", "w", "block"),
    [
        ((1, 32, 6, 7), (21, 32, 3, 3), 16),
        ((1, 32, 6, 7), (21, 32, 3, 3), 24),
        ((2, 5, 9, 8), (21, 5, 5, 2), 20),
        ((1, 6, 40), (21, 6, 7), 18),
    ],
)
def test_a_window_is_summed_in_blocks(x, w, block, target):
    problem = convolution(x, w, target, pads=[1] * 2 * (len(x) - 2))
    assert_right("direct", problem, {"depth_block": block})


@pytest.mark.gate
@pytest.mark.parametrize("decisions", [{"depth_block": 0}, {"depth_block": 16}])
@pytest.mark.parametrize("share_filters", [0, 1])
def test_compact_winograd_transforms_on_each_run(decisions, share_filters, target):
    problem = convolution((1, 37, 9, 10), (21, 37, 3, 3), target, pads=[1] * 4)
    assert_right("winograd4_compact", problem, {**decisions, "share_filters": share_filters})


@pytest.mark.gate
@pytest.mark.parametrize("share_blocks", [0, 1])
def test_a_thread_takes_every_group_of_its_pixels(share_blocks, target):
    problem = convolution((2, 15, 9, 7), (33, 5, 3, 3), target, group=3, pads=[1] * 4)
    decisions = {"groups_inside": 1, "block_tiles": 2, "share_blocks": share_blocks}
    assert_right("direct", problem, decisions)


@pytest.mark.parametrize(("side", "channels", "is_inside"), [(28, 136, 1), (7, 1024, 0)])
def test_threads_divide_the_groups_only_where_weights_outweigh_pixels(side, channels, is_inside):
    x, w, target = (1, channels, side, side), (channels, channels // 4, 1, 1), tk.Target(AVX512)
    decisions = algorithms_of(target)["direct"].default_decisions(
        convolution(x, w, target, group=4)
    )
    assert decisions["groups_inside"] == is_inside


@pytest.mark.parametrize("channels", [34, 40, 56])
def test_an_odd_count_of_vectors_gets_no_tile_with_a_load_for_each_product(channels):
    target = tk.Target("llvm -mcpu=znver3 -mtriple=x86_64-linux-gnu -num-cores=2")
    problem = convolution((1, 64, 28, 28), (channels, 64, 1, 1), target)
    assert algorithms_of(target)["direct"].default_decisions(problem)["tile_vectors"] > 1


def test_overlapping_windows_are_not_summed_in_blocks_of_rows():
    """Nearly every partial sum would be zero, and their bounds take a minute to work out."""
    sizes = Fed(np.array([5, 5])), Fed(np.array([1, 5]))
    model, _ = single_node("Col2Im", Fed(random(1, 5, 5)), *sizes)
    loops = compile_model(model, tk.Target(AVX512), dump=["loops"]).dumps["loops"]
    assert "overlap_add" in loops and "overlap_add_partial" not in loops


@pytest.mark.gate
@pytest.mark.parametrize("depth_block", [0, 9])
def test_tiles_within_the_rows_of_an_open_image(depth_block, target):
    shape = ("n", 3, "h", "w")
    problem = convolution((1, 3, 4, 4), (20, 3, 3, 3), target, shape, pads=[1] * 4, strides=[2, 2])
    sizes = [(1, 1, 1), (2, 7, 10), (1, 5, 67)]
    assert_right("direct_rows", problem, {"depth_block": depth_block}, sizes)


@pytest.mark.parametrize(
    ("side", "channels", "cores", "stores_filters"),
    [(56, 64, 2, True), (7, 512, 2, False), (14, 256, 16, False)],
)
def test_filters_are_enlarged_only_where_many_tiles_use_them(side, channels, cores, stores_filters):
    target = tk.Target(f"{AVX512} -num-cores={cores}")
    x, w = (1, channels, side, side), (channels, channels, 3, 3)
    best = candidates(convolution(x, w, target, pads=[1] * 4), True)[0].choice.algorithm
    assert (best in ("winograd2", "winograd4")) == stores_filters


def test_a_processor_that_multiplies_at_half_rate_saves_multiplications_sooner():
    x, w = (1, 512, 7, 7), (512, 512, 3, 3)

    def best(cpu):
        target = tk.Target(f"llvm -mcpu={cpu} -mtriple=x86_64-linux-gnu -num-cores=2")
        return candidates(convolution(x, w, target, pads=[1] * 4), True)[0].choice.algorithm

    assert (best("znver4"), best("znver5")) == ("winograd2", "direct")


@pytest.mark.parametrize("dtype", [np.int64, np.float64])
def test_a_vector_of_wide_numbers_stays_in_its_own_block(dtype, target):
    a, b = (np.arange(m * n).reshape(m, n).astype(dtype) % 7 for m, n in ((5, 3), (3, 27)))
    model, feeds = single_node("MatMul", Fed(a), b)
    np.testing.assert_array_equal(compile_for(model, target)(feeds)[0], a @ b)


def test_attention_to_a_single_key(target):
    feeds = {"q": random(2, 13, 8), "k": random(2, 8, 1), "v": random(2, 1, 8)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    check(make_model(nodes, feeds), feeds, target)


def requests(statement, storage, values):
    """The bytes that a program's prefetches ask for, in order."""
    if isinstance(statement, Prefetch):
        element = evaluate_index(storage.offset(statement.indices), values)
        yield 4 * element + evaluate_index(statement.distance, values)
    elif isinstance(statement, For):
        for value in range(evaluate_index(statement.extent, values)):
            yield from requests(statement.body, storage, {**values, statement.var: value})
    else:
        for child in children(statement):
            yield from requests(child, storage, values)


def corner_of_a_matrix():
    x = Tensor("x", (8, 100), FLOAT32)
    s = Schedule([x], [compute("y", (8, 32), lambda i: x[i] + 1)], constants=[x])
    return s, x, *step.split(s, s.nest("y").loops[0], 4)


def test_lines_that_lie_apart_are_fetched_one_tile_ahead():
    s, x, tiles, row = corner_of_a_matrix()
    step.prefetch_lines(s, "x", tiles, row)
    asked = list(requests(lower(s, "f").body, s.storage(x), {}))
    assert asked == [400 * row + 64 * line for row in range(4, 12) for line in range(2)]


def test_what_follows_a_constant_is_fetched_in_a_circle():
    s, x, tiles, row = corner_of_a_matrix()
    step.prefetch_beyond(s, "x", tiles, row, 6 * 64)
    asked = list(requests(lower(s, "f").body, s.storage(x), {}))
    assert asked == [3200 + 64 * line for line in (0, 1, 2, 3, 4, 5, 0, 1)]


@pytest.mark.parametrize(
    ("divisor", "op"), [(3, "mul"), (0, "div"), (1e-39, "div"), (3e38, "div"), (np.nan, "div")]
)
def test_only_an_ordinary_divisor_becomes_a_factor(divisor, op):
    x = Tensor("x", (), FLOAT32)
    assert without_division(x[()] / divisor).op == op

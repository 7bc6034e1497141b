"""The hard kernels, each made from the primitives alone and compared with its unscheduled run."""

import re

import numpy as np
import pytest
from onnx import TensorProto

from tensorkiln import Target
from tensorkiln import schedule as step
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import symbol
from tensorkiln.ir.loops import SCRATCH, Allocate, statements_in
from tensorkiln.pipeline import form_kernels
from tensorkiln.schedule import Schedule, lower, replay
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of
from tests.schedule import programs
from tests.support.kernels import Native, assembly, innermost_loops, random_inputs, spills
from tests.support.models import import_model, make_model, node, random

ROWS = symbol("rows")
CPUS = {
    "llvm -mcpu=haswell -mtriple=x86_64-linux-gnu": r"vfmadd.*ymm",
    "llvm -mcpu=skylake-avx512 -mtriple=x86_64-linux-gnu": r"vfmadd.*zmm",
    "llvm -mcpu=cortex-a72 -mtriple=aarch64-linux-gnu": r"fmla.*\.4s",
}


def assert_same_as_unscheduled(s, plain, target, symbols=(), sizes=({},)):
    scheduled, unscheduled = Native(s, target, symbols), Native(plain, target, symbols)
    for each in sizes:
        arrays = random_inputs(plain.inputs, each)
        (expected,) = unscheduled(arrays, each)
        (result,) = scheduled(dict(zip(s.inputs, arrays.values(), strict=False)), each)
        assert np.isfinite(expected).all()
        np.testing.assert_allclose(result, expected, rtol=0, atol=2e-5 * np.abs(expected).max())


def scratch_shapes(s, symbols=()):
    found = statements_in(lower(s, "f", symbols).body)
    return {
        x.tensor.name: x.storage.shape
        for x in found
        if isinstance(x, Allocate) and x.scope is SCRATCH
    }


def register_tile(s, stage, loop, rows, columns, lanes):
    step.compute_at(s, stage, loop)
    step.store_at(s, stage, scope="local")
    vectors, lane = step.split(s, columns, lanes)
    step.reorder(s, [*s.nest(stage).reduce_roots, rows, vectors, lane])
    step.unroll(s, rows)
    step.unroll(s, vectors)
    step.vectorise(s, lane)


def tiled_gemm(lanes):
    inputs, outputs = programs.dense(ROWS, 6 * lanes, 50)
    s = Schedule(inputs, outputs, constants=inputs[1:])
    step.precompute(s, "b", f"1,0,1:{2 * lanes}")
    tiles, row = step.split(s, "out/m", 6, "peel")
    panel, column = step.split(s, "out/n", 2 * lanes)
    vectors, lane = step.split(s, column, lanes)
    step.reorder(s, [panel, tiles, row, vectors, lane])
    step.parallel(s, panel)
    step.unroll(s, row)
    step.unroll(s, vectors)
    step.vectorise(s, lane)
    register_tile(s, "sums", tiles, "sums/m", "sums/n", lanes)
    return s


def test_gemm_with_symbolic_rows(target):
    lanes = target.cpu.vector_bytes // 4
    plain, sizes = Schedule(*programs.dense(ROWS, 6 * lanes, 50)), [{ROWS: n} for n in range(1, 15)]
    assert_same_as_unscheduled(tiled_gemm(lanes), plain, target, [ROWS], sizes)


@pytest.mark.parametrize(("description", "fma"), CPUS.items())
def test_the_main_tile_and_every_tail_stay_in_registers(description, fma):
    cross = Target(description)
    loops = innermost_loops(assembly(tiled_gemm(cross.cpu.vector_bytes // 4), cross, [ROWS]), fma)
    counts = sorted(sum(bool(re.search(fma, line)) for line in loop) for loop in loops)
    assert counts == [2 * rows for rows in range(1, 7)]
    for loop in loops:
        assert not spills(loop)
        assert not [line for line in loop if re.search(r"vmov.*, -?\d*\(|^\tst[rp1]", line)]


def test_depthwise_into_pointwise_by_row_bands(target):
    lanes = target.cpu.vector_bytes // 4
    shape = (ROWS, 9, 2 * lanes, 2 * lanes)
    s = Schedule(*programs.separable(*shape))
    band, _ = step.split(s, "out/y", 4)
    tiles, _ = step.split(s, "out/x", 5, "peel")
    step.parallel(s, band)
    register_tile(s, "sums", tiles, "sums/x", "sums/n", lanes)
    step.compute_at(s, "band", band)
    step.vectorise(s, step.split(s, "band/c", lanes)[1])
    register_tile(s, "depthwise", "band/y", "depthwise/x", "depthwise/c", lanes)
    step.compute_at(s, "padded", band)
    step.partition(s, "padded/i1")
    step.vectorise(s, step.split(s, "padded/i2", lanes)[1])

    assert scratch_shapes(s, [ROWS]) == {"band": (4, 9, 2 * lanes), "padded": (6, 11, 2 * lanes)}
    sizes = [{ROWS: n} for n in (1, 4, 11)]
    assert_same_as_unscheduled(s, Schedule(*programs.separable(*shape)), target, [ROWS], sizes)


def one_kernel(model, target):
    (kernel,) = (
        n for n in form_kernels(import_model(model), target).nodes if n.op.name == "kernel"
    )
    layouts = (tuple(x.type.layout for x in values) for values in (kernel.inputs, kernel.outputs))
    return Problem(Workload.of(kernel)[0], target, *layouts)


def replayed(algorithm, problem, decisions):
    """The trace alone carries the schedule."""
    s, _ = algorithms_of(problem.target)[algorithm].unscheduled(problem)
    replay(s, algorithms_of(problem.target)[algorithm].scheduled(problem, decisions).trace)
    return s


@pytest.mark.gate
def test_attention_by_blocks_of_queries(target):
    inputs = {"q": random(2, 5, 24), "k": random(2, 24, 5), "v": random(2, 5, 40)}
    shapes = {"q": (2, "queries", 24), "k": (2, 24, "keys"), "v": (2, "keys", 40)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    problem = one_kernel(make_model(nodes, inputs, shapes=shapes), target)
    queries, keys = symbols = problem.workload.symbols
    s = replayed("attention", problem, {"group_rows": 8, "task_groups": 2})

    assert not any(queries in shape for shape in scratch_shapes(s, symbols).values())
    assert (1, 8, keys) in scratch_shapes(s, symbols).values()
    sizes = [{queries: m, keys: n} for m, n in ((1, 1), (37, 70), (16, 129))]
    plain = algorithms_of(problem.target)["generic"].unscheduled(problem)[0]
    assert_same_as_unscheduled(s, plain, target, symbols, sizes)


@pytest.mark.parametrize("tile", [2, 4])
@pytest.mark.parametrize("share_input", [0, 1])
@pytest.mark.gate
def test_winograd_by_blocks_of_tiles(tile, share_input, target):
    conv = node("Conv", "x w", "y", pads=[1, 0, 1, 2])
    model = make_model([conv], {"x": random(2, 19, 13, 18)}, constants={"w": random(37, 19, 3, 3)})
    problem = one_kernel(model, target)
    decisions = {"tile_rows": 3, "tile_vectors": 2, "block_tiles": 2, "share_input": share_input}
    s = replayed(f"winograd{tile}", problem, decisions)

    shapes = scratch_shapes(s)
    assert shapes["products"][:3] == (tile + 2, tile + 2, 6)
    is_per_block = shapes.get("spread") == (tile + 2, tile + 2, 6, 19)
    assert is_per_block == (not share_input)
    assert_same_as_unscheduled(
        s, algorithms_of(problem.target)["generic"].unscheduled(problem)[0], target
    )


def with_float16_weights(op_type, x, w, target):
    nodes = [node("Cast", "stored", "w", to=TensorProto.FLOAT), node(op_type, "x w", "y")]
    constants = {"stored": random(*w).astype(np.float16)}
    return one_kernel(make_model(nodes, {"x": random(*x)}, constants=constants), target)


@pytest.mark.parametrize(
    ("algorithm", "decisions", "decoded"),
    [
        ("direct", {"decode_ahead": 0}, None),
        ("direct", {"decode_ahead": 1}, "columns"),
        ("winograd2", {"share_filters": 1, "block_tiles": 1}, "filters"),
        ("winograd4", {"share_filters": 0, "block_tiles": 1}, "filters"),
    ],
)
def test_stored_weights_are_decoded_where_it_is_decided(algorithm, decisions, decoded, target):
    problem = with_float16_weights("Conv", (1, 19, 13, 10), (37, 19, 3, 3), target)
    s = replayed(algorithm, problem, {"tile_rows": 3, "tile_vectors": 1, **decisions})

    assert {x.dtype.name for x in s.constants if s.readers(x)} == {"float16"}
    assert scratch_shapes(s).keys() & {"columns", "filters"} == {decoded} - {None}
    plain = algorithms_of(problem.target)["generic"].unscheduled(problem)[0]
    assert_same_as_unscheduled(s, plain, target)


@pytest.mark.parametrize(("description", "fma"), CPUS.items())
@pytest.mark.parametrize("rows", [12, 120])
def test_decoding_leaves_the_tile_in_registers(rows, description, fma):
    cross = Target(description)
    problem = with_float16_weights("MatMul", (rows, 256), (256, 192), cross)
    loops = innermost_loops(assembly(replayed("gemm", problem, {}), cross), fma)
    assert loops
    for loop in loops:
        assert not spills(loop)
        is_converting = any(re.search("vcvtph2ps|fcvtl", line) for line in loop)
        assert is_converting == (rows == 12)

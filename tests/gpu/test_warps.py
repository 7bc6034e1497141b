"""Warps, shuffles, pipelines and the declared instructions, as single steps of a schedule."""

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT16, FLOAT32, INT64
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.tensor import MAX, SUM, Tensor, compute, reduce
from tensorkiln.schedule import Schedule
from tensorkiln.targets.gpu import fragments
from tensorkiln.targets.gpu.instructions import LOADS, PRODUCTS
from tensorkiln.targets.gpu.steps import bind_blocks, cooperate, reduce_by_shuffles
from tensorkiln.targets.gpu.vocabulary import CUDA_VOCABULARY
from tests.gpu.launching import check_schedule, launch, source_of
from tests.gpu.layers import scheduled
from tests.support.kernels import random_inputs
from tests.support.models import Fed, check, random, single_node

HOPPER = tk.Target("cuda -arch=sm_90")


def copied_out(stage, layouts=None):
    """A schedule in which one warp computes the stage in registers, and then stores it."""
    (own,) = stage.outputs
    result = compute("result", (1, *own.shape), lambda i: own[i[1:]])
    whole = compute("whole", (2, *own.shape), lambda i: result[(0, *i[1:])])
    s = Schedule(stage.inputs, [whole], layouts=layouts, vocabulary=CUDA_VOCABULARY)
    step.inline(s, "result")
    bind_blocks(s, ["whole/i0"])
    step.compute_at(s, stage.name, "whole/i0")
    step.store_at(s, stage.name, scope="spread")
    return s


def one_product(instruction, run=fragments.PAIR):
    s = copied_out(instruction.meaning().stage)
    fragments.deal_sums(s, "whole/i1", "whole/i2", run)
    step.tensorise(s, "sums/i0", instruction.name)
    return s


def one_load(instruction, padding=0):
    stage = instruction.meaning().stage
    s = copied_out(stage)
    fragments.deal_sums(s, "whole/i1", "whole/i2", 4 // stage.outputs[0].dtype.size)
    step.tensorise(s, "loaded/i0", instruction.name)
    slab = step.cache_read(s, "stored", ["loaded"])
    step.compute_at(s, slab, "whole/i0")
    step.store_at(s, slab, scope="shared", padding=[[0, padding]])
    cooperate(s, s.nest(slab).loops, 32)
    return s


@pytest.mark.cuda
@pytest.mark.parametrize("name", CUDA_VOCABULARY.instructions)
def test_an_instruction_computes_its_meaning(name, target):
    instruction = CUDA_VOCABULARY.instructions[name]
    s = (one_load if instruction.reads_rows else one_product)(instruction)
    inputs = random_inputs(s.inputs)
    (result,), (expected,) = launch(s, target, inputs, {}), evaluate(s.outputs, inputs)
    assert np.ptp(expected.astype(np.float64)) > 1
    np.testing.assert_allclose(result.astype(np.float64), expected.astype(np.float64), 0, 1e-5)


def test_an_instruction_is_refused_where_it_would_be_wrong():
    product, load = PRODUCTS[FLOAT16, FLOAT16], LOADS[FLOAT16, "left"]
    for schedule, target, words in [
        (one_product(product, run=1), HOPPER, "do not give each element to the same thread"),
        (one_product(product), tk.Target("cuda -arch=sm_75"), "needs sm_80 or later"),
        (one_load(load, padding=4), HOPPER, "aligned rows of 16 bytes"),
    ]:
        with pytest.raises(ScheduleError, match=words):
            source_of(schedule, target)
    s = copied_out(product.meaning().stage)
    with pytest.raises(ScheduleError, match="from bfloat16 and bfloat16"):
        step.tensorise(s, "sums/i0", "mma.bf16.bf16")
    step.reorder(s, ["sums/i1", "sums/i0"])
    step.tensorise(s, "sums/i1", product.name)
    with pytest.raises(ScheduleError, match="whole loops of 16 by 8 by 16"):
        source_of(s, HOPPER)


def centred(length, dtype=FLOAT32, reducer=SUM):
    x = Tensor("x", (5, length), dtype)
    total = reduce("total", (5,), (length,), lambda i, k: x[i + k], reducer)
    y = compute("y", x.shape, lambda i: x[i] - total[i[0]])
    return Schedule([x], [y], vocabulary=CUDA_VOCABULARY)


def by_warps(s):
    blocks, warp = step.split(s, "y/i0", 2)
    bind_blocks(s, [blocks])
    step.annotate(s, warp, "warp")
    cooperate(s, ["y/i1"], 32)
    return warp


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "reducer"), [(FLOAT32, SUM), (FLOAT32, MAX), (INT64, SUM)])
@pytest.mark.parametrize("length", [3, 32, 77])
def test_a_warp_reduces_a_row_with_no_barrier(length, dtype, reducer, target):
    s = centred(length, dtype, reducer)
    reduce_by_shuffles(s, "total", by_warps(s), 32)
    body = source_of(s, target).text.rpartition("#endif")[2]
    assert (body.count("TK_SHUFFLE"), body.count("TK_BARRIER")) == (5, 0)
    check_schedule(s, target)


@pytest.mark.cuda
@pytest.mark.unsampled
def test_the_warps_of_a_block_meet_at_one_barrier(target):
    s = centred(300)
    bind_blocks(s, ["y/i0"])
    cooperate(s, ["y/i1"], 128)
    reduce_by_shuffles(s, "total", "y/i0", 128)
    assert source_of(s, target).text.rpartition("#endif")[2].count("TK_BARRIER") == 1
    check_schedule(s, target)


@pytest.mark.cuda
@pytest.mark.parametrize("shape", [(3, 40), (600, 700), (2, 5000)])
@pytest.mark.parametrize("is_open", [False, True])
def test_rows_of_any_length_are_normalised(shape, is_open, target):
    x = Fed(random(*shape), ("n", "m") if is_open else None)
    check(*single_node("LogSoftmax", x), target)


def test_lanes_that_would_meet_in_memory_are_refused():
    s = centred(64)
    step.compute_at(s, "total", by_warps(s))
    with pytest.raises(ScheduleError, match="write and read total: make it spread"):
        source_of(s, HOPPER)


def test_only_a_reduction_is_shuffled():
    s = centred(32)
    bind_blocks(s, ["y/i0"])
    step.annotate(s, "y/i1", "shuffled")
    with pytest.raises(ScheduleError, match="must reduce by a single operation"):
        source_of(s, HOPPER)


@pytest.mark.parametrize(("arch", "is_in_background"), [("sm_75", False), ("sm_80", True)])
def test_a_pipelined_product_has_one_barrier_in_its_loop(arch, is_in_background):
    target = tk.Target(f"cuda -arch={arch}")
    schedule, _ = scheduled("deep matmul", target, lambda *_: {"stages": 3, "depth_parts": 1})
    body = source_of(schedule, target).text.rpartition("#endif")[2]
    assert body.count("TK_BARRIER") == 2 and "TK_AWAIT_COPIES(((i32)1))" in body
    assert ("tk_copy<" in body) == is_in_background


def test_a_pipelined_loop_must_start_by_filling_shared_memory():
    s = centred(64)
    step.annotate(s, "total/k0", "pipelined.2")
    with pytest.raises(ScheduleError, match="does not start by filling shared memory"):
        source_of(s, HOPPER)


@pytest.mark.cuda
@pytest.mark.unsampled
def test_a_block_may_have_over_48_kib_of_shared_memory(target):
    x = Tensor("x", (2, 20_000), FLOAT32)
    doubled = compute("doubled", x.shape, lambda i: x[i] * 2)
    y = compute("y", x.shape, lambda i: doubled[i[0], 19_999 - i[1]])
    s = Schedule([x], [y], vocabulary=CUDA_VOCABULARY)
    bind_blocks(s, ["y/i0"])
    step.compute_at(s, "doubled", "y/i0")
    step.store_at(s, "doubled", scope="shared")
    for loop in ("y/i1", "doubled/i1"):
        cooperate(s, [loop], 128)
    assert source_of(s, target).entries[0].dynamic_shared_bytes == 80_000
    check_schedule(s, target)

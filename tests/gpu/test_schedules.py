import json
import random

import pytest

import tensorkiln as tk
from tensorkiln import schedule as step
from tensorkiln.base.dtypes import DTYPES, FLOAT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.tensor import Tensor, compute, reduce
from tensorkiln.schedule import Schedule, long_sums
from tensorkiln.targets.gpu.steps import bind_blocks, cooperate
from tensorkiln.targets.kind import algorithms_of, kind_of
from tensorkiln.tuning.space import Space
from tests.gpu.launching import check_schedule, source_of
from tests.gpu.layers import LAYERS, OPEN_SIZE, scheduled
from tests.tuning.models import choices_of

OPENCL = tk.Target("opencl")


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("seed", range(4))
def test_any_point_of_a_space_is_right(name, seed, target, monkeypatch):
    if seed == 3:  # These short sums are then cut into blocks, as long ones are.
        monkeypatch.setattr(long_sums, "_block_terms", lambda *_: 3)

    def draw(problem, algorithm):
        space = Space(problem, (OPEN_SIZE,) * len(problem.workload.symbols))
        points = (space.draw(random.Random(f"{seed} {attempt}")) for attempt in range(100))
        return dict(next(point for point in points if point.algorithm == algorithm).decisions)

    schedule, sizes = scheduled(name, target, draw)
    check_schedule(schedule, target, sizes)


@pytest.mark.parametrize("name", LAYERS)
def test_a_trace_replays_to_the_same_source(name):
    ((problem, algorithm),) = choices_of(LAYERS[name]()[0], OPENCL)[1].values()
    first = algorithms_of(problem.target)[algorithm].scheduled(problem, {})
    second, _ = algorithms_of(problem.target)[algorithm].unscheduled(problem)
    step.replay(second, json.loads(json.dumps(first.trace)))
    symbols = problem.workload.symbols
    assert source_of(first, OPENCL, symbols).text == source_of(second, OPENCL, symbols).text


def test_a_product_is_staged_by_vectors_between_two_barriers():
    sides = {f"{side}_{what}": 4 for side in ("row", "column") for what in ("threads", "each")}
    schedule, _ = scheduled("matmul", OPENCL, lambda *_: {**sides, "depth_parts": 1})
    emitted = source_of(schedule, OPENCL)
    body = emitted.text.partition("#endif")[2]
    assert (body.count("TK_SHARED"), body.count("TK_BARRIER"), body.count("TK_LOAD(float, 4")) == (
        2,
        2,
        2,
    )
    assert "[16];" in body and emitted.entries[0].threads == (4, 4)


def neighbours(size=4096):
    x = Tensor("x", (size,), FLOAT32)
    doubled = compute("doubled", x.shape, lambda i: x[i] * 2)
    y = compute("y", x.shape, lambda i: doubled[i] + doubled[size - 1 - i[0]])
    return Schedule([x], [y], vocabulary=kind_of(OPENCL).vocabulary)


def tiled(s, threads, scope):
    block, thread = step.split(s, "y/i0", threads)
    bind_blocks(s, [block])
    step.annotate(s, thread, "thread.x")
    step.compute_at(s, "doubled", block)
    step.store_at(s, "doubled", scope=scope)
    cooperate(s, ["doubled/i0"], threads)
    return s


@pytest.mark.gpu
@pytest.mark.unsampled
@pytest.mark.parametrize("scope", ["shared", "scratch"])
def test_threads_read_what_others_wrote(scope, target):
    check_schedule(tiled(neighbours(200), 64, scope), target)


@pytest.mark.gpu
@pytest.mark.unsampled
@pytest.mark.parametrize(
    "dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "float32"]
)
def test_every_type_is_loaded_and_stored_by_vectors(dtype, target):
    x = Tensor("x", (64,), DTYPES[dtype])
    y = compute("y", x.shape, lambda i: x[i] + 1)
    s = Schedule([x], [y], vocabulary=kind_of(OPENCL).vocabulary)
    thread, lane = step.split(s, "y/i0", 4)
    block, thread = step.split(s, thread, 8)
    bind_blocks(s, [block])
    step.annotate(s, thread, "thread.x")
    step.vectorise(s, lane)
    body = source_of(s, OPENCL).text.partition("#endif")[2]
    assert "TK_LOAD(" in body and "TK_STORE(" in body
    check_schedule(s, target)


@pytest.mark.parametrize(
    ("size", "threads", "scope", "words"),
    [
        (4096, 512, "shared", "512 threads in a block, and the limit is 256"),
        (1 << 14, 64, "shared", "65536 bytes of shared memory, and the limit is 32768"),
        (64, 64, "spread", "do not give each element to the same thread"),
        (64, 64, "local", "threads would share the local buffer"),
    ],
)
def test_the_verifier_refuses_before_any_launch(size, threads, scope, words):
    with pytest.raises(ScheduleError, match=words):
        source_of(tiled(neighbours(size), threads, scope), OPENCL)


def test_steps_that_would_race_are_refused():
    s = neighbours()
    outer, inner = step.split(s, "y/i0", 64)
    step.annotate(s, outer, "thread.y")
    for loop, kind, words in [(inner, "thread.y", "two thread.y"), (inner, "block", "top level")]:
        with pytest.raises(ScheduleError, match=words):
            step.annotate(s, loop, kind)
    step.annotate(s, inner, "thread.x")
    with pytest.raises(ScheduleError, match="outside every thread loop, or inside all"):
        step.compute_at(s, "doubled", outer)

    x = Tensor("x", (64, 64), FLOAT32)
    s = Schedule(
        [x],
        [reduce("y", (64,), (64,), lambda i, k: x[i + k])],
        vocabulary=kind_of(OPENCL).vocabulary,
    )
    with pytest.raises(ScheduleError, match="update the same element"):
        step.annotate(s, "y/k0", "thread.x")
    step.reorder(s, ["y/k0", "y/i0"])
    bind_blocks(s, ["y/i0"])
    with pytest.raises(ScheduleError, match="block loops must be outermost"):
        source_of(s, OPENCL)

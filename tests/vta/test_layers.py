import json
import random

import pytest

import tensorkiln as tk
from tensorkiln import schedule as step
from tensorkiln.assemble.kernels import KernelRequest, build_kernel
from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.pipeline import form_kernels
from tensorkiln.targets.vta import tiles
from tensorkiln.targets.vta.layers import hardware_of, layer_of
from tests.vta.models import GEMM, TARGETS, built_kernel_of, check_kernel, layer, problem_of

LAYERS = {
    "3x3": lambda: layer((1, 32, 9, 7), (48, 32, 3, 3)),
    "ragged residual": lambda: layer((3, 21, 5, 6), (37, 21, 3, 3), INT8),
    "int32 residual": lambda: layer((1, 8, 4, 4), (8, 8, 1, 1), INT32),
    "strided 1x1": lambda: layer((1, 40, 7, 7), (20, 40, 1, 1), strides=(2, 2)),
    "dilated": lambda: layer((2, 3, 11, 9), (5, 3, 3, 2), strides=(2, 1), dilations=(2, 3)),
    "mostly padding": lambda: layer((1, 17, 2, 3), (18, 17, 2, 2), before=(4, 0), after=(0, 15)),
    "1-D": lambda: layer((2, 18, 23), (19, 18, 5)),
    "3-D": lambda: layer((1, 6, 3, 4, 5), (17, 6, 3, 1, 3)),
    "vector": lambda: layer((1, 200), (200, 10)),
    "dense": lambda: layer((2, 7, 70), (70, 50), INT8),
}


def random_tiling(problem, generator):
    """Of any sizes that fit, and not only those that a tuner is offered."""
    hardware = hardware_of(problem.target)
    shape = layer_of(problem.workload, hardware)
    while True:
        sizes = {k: generator.randint(1, max(x)) for k, x in tiles.choices(shape, 2).items()}
        if tiles.cycles(shape, hardware, tiles.Tiling(**sizes)):
            return sizes


@pytest.mark.parametrize("hardware", TARGETS)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "seed", [None, 0, *(pytest.param(n, marks=pytest.mark.full) for n in range(1, 6))]
)
def test_a_layer_is_exact(name, hardware, seed):
    problem = problem_of(LAYERS[name](), TARGETS[hardware])
    tiling = {} if seed is None else random_tiling(problem, random.Random(f"{name} {seed}"))
    check_kernel(built_kernel_of(problem, tiling))


@pytest.mark.gate
def test_virtual_threads_hide_the_transfers():
    graph = layer((1, 128, 14, 14), (128, 128, 3, 3))
    alone, paired = (
        check_kernel(built_kernel_of(problem_of(graph, f"vta -virtual-threads={n}"), {}))
        for n in (1, 2)
    )
    results = 14 * 14 * 8
    assert paired.counters["gemm_counter"] == alone.counters["gemm_counter"] == results * 8 * 9
    assert paired.cycles < 1.1 * results * (8 * 9 + 5) < alone.cycles


def test_a_trace_replays_to_the_same_bytes():
    problem = problem_of(LAYERS["ragged residual"](), "vta")
    trace = GEMM.scheduled(problem, {}).trace
    assert {x["instruction"] for _, x in trace if "instruction" in x} == {
        "vta.dma",
        "vta.gemm",
        "vta.alu",
    }
    replayed = build_kernel(KernelRequest(problem, GEMM.name, json.dumps(trace)))
    assert replayed.code == built_kernel_of(problem, {}).kernel.code


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ('"vta.gemm"', '"vta.dma"', "vta.dma copies a tensor"),
        ('"vta.wgt"', '"vta.inp"', "steps over entries|needs in1_copy in the WGT buffer"),
        ('"vta.inp"', '"local"', "local, which VTA lacks"),
        ('"0,1,2,3,0:16,1:16"', '"0,1,2,3,1:16,0:16"', "neither steps over entries"),
    ],
)
def test_a_trace_that_the_hardware_cannot_run_is_refused(old, new, words):
    problem = problem_of(LAYERS["3x3"](), "vta")
    trace = json.dumps(GEMM.scheduled(problem, {}).trace)
    with pytest.raises(ScheduleError, match=words):
        build_kernel(KernelRequest(problem, GEMM.name, trace.replace(old, new)))


def test_tiles_must_fit_and_everything_must_be_tensorised():
    problem = problem_of(layer((1, 16, 64, 64), (16, 16, 1, 1)), "vta")
    with pytest.raises(ScheduleError, match="4096 entries of the ACC buffer, which has 2048"):
        built_kernel_of(problem, {"rows": 64, "columns": 64})
    with pytest.raises(ScheduleError, match="which VTA lacks"):
        build_kernel(KernelRequest(problem, GEMM.name, "[]"))
    with pytest.raises(ScheduleError, match=r"vta\.alu applies"):
        step.tensorise(GEMM.unscheduled(problem)[0], "conv/i0", "vta.alu")


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        (lambda: layer((1, 8, 4, 4), (8, 4, 1, 1), groups=2), "grouped"),
        (lambda: layer((1, 8, 4, 4), (8, 8, 1, 1), before=(16, 0)), "pads by 0 to 15"),
        (lambda: layer((1, 1, 40, 40), (2, 1, 33, 33), before=(0, 0), after=(0, 0)), "of the WGT"),
    ],
)
def test_what_it_cannot_run_is_left_to_the_host_with_a_reason(graph, words):
    (kernel,) = form_kernels(graph(), tk.Target("vta")).nodes
    assert words in kernel.place.reason

"""The replay deals tasks as the pool does, and schedules give many cores enough of them."""

import numpy as np
import pytest

import tensorkiln as tk
from benchmarks.replay import SimulatedMachine
from benchmarks.task_times import KernelTimes, TaskClock
from tensorkiln.runtime.model import package_of
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random


@pytest.mark.parametrize(
    ("tasks", "cores", "seconds"),
    [
        ([3, 4], 1, 7),
        ([5], 8, 5),
        ([1] * 17, 16, 2 * 1.01 + 4 * 0.1),
        ([1] * 4, 16, 1.01 + 2 * 0.1),
        ([5, 1, 1, 1, 1, 1], 2, 5 * 1.01 + 0.1),  # The second thread takes the first's others.
    ],
)
def test_a_loop_ends_with_its_last_task_and_a_barrier(tasks, cores, seconds):
    machine = SimulatedMachine(cores, barrier=0.1, claim=0.01, bandwidth=1)
    assert machine.loop_seconds(np.array(tasks, float)) == pytest.approx(seconds)


def test_a_kernel_waits_for_its_weights():
    machine = SimulatedMachine(4, barrier=0, claim=0, bandwidth=10)
    kernel = KernelTimes(None, 1, (np.ones(8),))
    assert [machine.seconds(kernel, size) for size in (10, 70)] == [3, 7]


def convolution(channels, filters, side, window, groups=1):
    weights = {"w": random(filters, channels // groups, window, window) / (window * channels)}
    nodes = [node("Conv", "x w", "y", pads=[window // 2] * 4, group=groups)]
    feeds = {"x": random(1, channels, side, side)}
    return make_model(nodes, feeds, "y", weights), feeds


def attention():
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    feeds = {"q": random(3, 200, 32), "k": random(3, 32, 200), "v": random(3, 200, 32, seed=1)}
    return make_model(nodes, feeds, "y"), feeds


@pytest.mark.gate
@pytest.mark.parametrize(
    ("case", "option"),
    [
        (lambda: convolution(256, 256, 14, 3), "-num-cores=16"),
        (lambda: convolution(128, 128, 28, 3), "-num-cores=16"),
        (lambda: convolution(960, 160, 7, 1), "-num-cores=16"),
        (lambda: convolution(1920, 1920, 7, 3, groups=1920), "-num-cores=16"),
        (attention, "-num-cores=16"),
        (attention, ""),
        (lambda: convolution(256, 64, 14, 1), ""),
    ],
)
def test_a_small_map_still_has_tasks_for_many_cores(case, option):
    model, feeds = case()
    clock = TaskClock(package_of(compiled := tk.compile(model, f"llvm {option}")))
    clock.record(lambda: assert_matches(clock.model.run(feeds), onnx_runtime(model, feeds)))
    assert_matches(compiled.run(feeds), clock.model.run(feeds), tolerance=0)
    kernel = next(x for x in clock.medians() if {"conv", "matmul"} & set(x.call.operators))
    assert len(kernel.loops[-1]) >= (14 if option else 8)

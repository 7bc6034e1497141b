"""Small layers and models for the accelerator, and ways to run one kernel of them."""

import numpy as np

import tensorkiln as tk
from tensorkiln.assemble.kernels import KernelRequest, build_schedule
from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import TensorType
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.pipeline import form_kernels
from tensorkiln.runtime.executable import Executable
from tensorkiln.runtime.model import package_of
from tensorkiln.strategy.select import select
from tensorkiln.targets.vta.gemm import VtaGemm
from tensorkiln.tuning.harness import BuiltKernel, checking_trial
from tensorkiln.tuning.operands import seeded_operands
from tests.support.models import make_model, node, random

GEMM = VtaGemm()
TARGETS = {
    "default": "vta",
    "block 32": "vta -log-block=5",
    "batch 2": "vta -log-batch=1",
    "tiny": "vta -log-batch=1 -log-block=2 -log-uop-buff-size=6 -log-inp-buff-size=10 "
    "-log-wgt-buff-size=10 -log-acc-buff-size=10",
}


def layer(x, w, residual=None, **window):
    """The fused graph's builder, for a convolution if the weights have more than two axes."""
    b, count = Builder(), len(w) - 2
    operands = b.input("x", TensorType(INT8, x)), b.constant(random(*w, dtype=np.int8))
    operands += (b.constant(0, INT8),) * 2
    ones, pads = (1,) * count, tuple(size // 2 for size in w[2:])
    window = {
        "groups": 1,
        "strides": ones,
        "dilations": ones,
        "before": pads,
        "after": pads,
    } | window
    sums = (
        b.apply("integer_conv", *operands, **window)
        if count
        else b.apply("integer_matmul", *operands)
    )
    channels = b.constant(np.ones((w[0], *ones) if count else w[1], np.int32))
    sums = b.apply("add", sums, b.apply("add", channels, 1))
    if residual:
        skip = b.input("skip", TensorType(residual, sums.shape))
        skip = skip if residual is INT32 else b.apply("cast", skip, to=INT32)
        sums = b.apply("add", b.apply("shl", skip, b.apply("add", channels, 2)), sums)
    clipped = b.apply("min", b.apply("max", b.apply("shr", sums, channels), -100), 127)
    return b.finish([b.apply("cast", clipped, to=INT8)], ["y"])


def problem_of(graph, target):
    target = tk.Target(target)
    choices = select(form_kernels(graph, target), target).choices.values()
    (problem,) = (choice.problem for choice in choices if choice.algorithm == GEMM.name)
    return problem


def built_kernel_of(problem, decisions):
    request = KernelRequest(problem, GEMM.name)
    return BuiltKernel(request, (), build_schedule(request, GEMM.scheduled(problem, decisions)))


def check_kernel(built_kernel):
    """Against the NumPy evaluator. Returns the simulator's account of the run."""
    workload = built_kernel.request.problem.workload
    operands, expression = seeded_operands(workload, ()), workload.reference
    (expected,) = evaluate(expression.outputs, dict(zip(expression.inputs, operands, strict=True)))
    assert np.mean((expected > -100) & (expected < 127)) > 0.3, "saturation would hide faults"
    trial, clock = checking_trial(built_kernel, operands, 0), np.zeros(2, np.int64)
    executable = Executable(trial.packages[0], 1)
    (found,) = built_kernel.unpack(executable.run(trial.feeds, clock.ctypes.data))
    np.testing.assert_array_equal(found, expected)
    return executable.device.functions[built_kernel.request.symbol].activity


def network(batch=1):
    """A stem, a residual block, a pool, one more convolution and two dense layers."""
    shapes = {"w0": (20, 3), "w1": (24, 20), "w2": (20, 24), "w3": (40, 20)}
    constants = {k: random(*x, 3, 3) / np.float32(2 * x[1] ** 0.5) for k, x in shapes.items()}
    constants |= {"b1": random(24), "w4": random(640, 30) / 20, "w5": random(30, 10) / 4}
    steps = [
        ("stem", "Conv", "x w0"),
        ("a", "Relu", "stem"),
        ("first", "Conv", "a w1 b1"),
        ("b", "Relu", "first"),
        ("second", "Conv", "b w2"),
        ("sum", "Add", "second a"),
        ("c", "Relu", "sum"),
        ("pool", "MaxPool", "c"),
        ("third", "Conv", "pool w3"),
        ("flat", "Flatten", "third"),
        ("hidden", "MatMul", "flat w4"),
        ("d", "Relu", "hidden"),
        ("y", "MatMul", "d w5"),
    ]
    attributes = {"Conv": {"pads": [1] * 4}, "MaxPool": {"kernel_shape": [2, 2], "strides": [2, 2]}}
    nodes = [node(op, x, y, name=y, **attributes.get(op, {})) for y, op, x in steps]
    return make_model(nodes, FEEDS, constants=constants, shapes={"x": (batch, 3, 8, 8)})


FEEDS = {"x": random(1, 3, 8, 8)}
CALIBRATION = [{"x": random(1, 3, 8, 8, seed=seed)} for seed in range(1, 9)]


def on_device(compiled):
    """The name of the first node of each kernel there."""
    calls = package_of(compiled).manifest.calls
    return [call.nodes[0].split("'")[1] for call in calls if call.device != "llvm"]

"""Hardware without the instructions that only some designs have gives the same bits."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

import tensorkiln as tk
from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import TensorType
from tensorkiln.pipeline import compile_graph
from tensorkiln.runtime.devices.vta.isa import AluOp, Opcode
from tensorkiln.runtime.devices.vta.program import Program
from tensorkiln.runtime.model import Model, executable_of, package_of
from tensorkiln.targets.vta.layers import hardware_of
from tests.support.models import assert_matches, make_model, node, random, reference
from tests.vta.models import (
    CALIBRATION,
    FEEDS,
    built_kernel_of,
    layer,
    network,
    on_device,
    problem_of,
)

XILINX = tk.Target("vta -acc8-load=0 -alu-mul=0 -wide-shift=0")
X, W = random(3, 40, dtype=np.int8), random(40, 32, dtype=np.int8)


def reasons(compiled):
    return " ".join(call.on_host_because or "" for call in package_of(compiled).manifest.calls)


def test_the_host_widens_a_residual_and_every_layer_stays_on_the_device():
    compiled, on_cpu = (tk.compile(network(), x, calibration=CALIBRATION) for x in (XILINX, "llvm"))
    assert_matches(compiled.run(FEEDS), on_cpu.run(FEEDS), 0)
    assert on_device(compiled) == ["first", "second", "third", "hidden"]
    assert "-acc8-load=0" in reasons(compiled)


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    ("op", "factors", "left"),
    [
        ("shl", np.arange(32), np.arange(32)),
        ("mul", 1 << np.arange(32) % 31, np.arange(32) % 31),
        ("mul", 1 << 20, 20),
        ("mul", 1 << np.arange(32)[None] % 31, np.arange(32)[None] % 31),
    ],
)
def test_long_shifts_and_powers_of_two_become_short_shifts(op, factors, left, rows):
    b = Builder()
    x, zero = b.input("x", TensorType(INT8, (rows, 40))), b.constant(0, INT8)
    sums = b.apply("integer_matmul", x, b.constant(W), zero, zero)
    right = np.minimum(np.add(left, 3), 31)
    sums = b.apply("shr", b.apply(op, sums, b.constant(factors, INT32)), b.constant(right, INT32))
    graph = b.finish([b.apply("cast", sums, to=INT8)], ["y"])
    compiled = Model(compile_graph(graph, XILINX).package)
    wanted = (X[:rows].astype(np.int32) @ W << np.int32(left)) >> right
    assert_matches(compiled.run({"x": X[:rows]}), [wanted.astype(np.int8)])
    assert executable_of(compiled).device.launches == 1


def test_any_other_factor_leaves_its_layer_to_the_host():
    nodes = [node("MatMulInteger", "x w", "sums"), node("Mul", "sums three", "scaled")]
    nodes.append(node("Cast", "scaled", "y", to=TensorProto.INT8))
    model = make_model(nodes, {"x": X}, constants={"w": W, "three": np.int32(3)})
    with pytest.warns(UserWarning, match="No layer can run on vta.*-alu-mul=0"):
        compiled = tk.compile(model, XILINX)
    assert "-alu-mul=0" in reasons(compiled)
    for each in (compiled, tk.compile(model, "vta")):
        assert_matches(each.run({"x": X}), reference(model, {"x": X}))


def test_a_kernel_that_needs_a_missing_instruction_is_not_built():
    problem = problem_of(layer((1, 16, 4, 4), (16, 16, 1, 1), INT8), "vta")
    with pytest.raises(ScheduleError, match="cannot load int8"):
        built_kernel_of(replace(problem, target=XILINX), {})


def test_the_sign_of_the_immediate_gives_the_direction_of_a_shift_by_a_vector():
    problem = problem_of(layer((1, 16, 4, 4), (16, 16, 1, 1), INT8), "vta")
    program = Program.from_bytes(built_kernel_of(problem, {"threads": 1}).kernel.code)
    alu = [x for x in program.decoded(hardware_of(problem.target)) if x.opcode == Opcode.ALU]
    shifts = [(x.use_imm, x.imm < 0) for x in alu if x.alu_opcode == AluOp.SHR]
    assert shifts == [(0, True), (0, False)]

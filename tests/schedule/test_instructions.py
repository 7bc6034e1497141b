"""Each declared instruction computes its own meaning, and is matched only against that."""

import subprocess

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln import schedule as step
from tensorkiln.base import host
from tensorkiln.base.dtypes import INT8, INT16, INT32, UINT8
from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.llvm.statements import emit_kernel
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.export.qemu import qemu_command
from tensorkiln.export.toolchain import system_compiler
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.expr import cast
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import MAX, SUM, Tensor, reduce
from tensorkiln.runtime.devices.vta.core import Core
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import Opcode, VtaInstruction
from tensorkiln.schedule import Schedule, lower
from tensorkiln.targets.cpu.instructions import INSTRUCTIONS
from tensorkiln.targets.cpu.kind import LLVM
from tensorkiln.targets.vta.vocabulary import GEMM, GEMM_MEMORIES
from tests.support.kernels import Native, assembly
from tests.support.models import random
from tests.support.tools import NEOVERSE_N1, needs_emulator

X86 = "llvm -mtriple=x86_64-linux-gnu -mcpu="
TARGETS = [X86 + cpu for cpu in ("x86-64", "haswell", "alderlake", "cascadelake")] + [NEOVERSE_N1]
PAIRS = [
    pytest.param(dot, target, id=f"{dot.name} {target.cpu.name}")
    for target in map(tk.Target, TARGETS)
    for dot in INSTRUCTIONS
    if dot.runs_on(target.cpu)
]
MAIN = """
#include <stdio.h>
_Alignas(64) char left[%d], right[%d], sums[%d];
void kernel(void *, void *, void *, void *, void *);
int main(void) {
    if (!fread(left, sizeof left, 1, stdin) || !fread(right, sizeof right, 1, stdin)) return 1;
    kernel(0, 0, left, right, sums);
    return !fwrite(sums, sizeof sums, 1, stdout);
}
"""


def operand_sets(stage):
    """Random operands, and then each pairing of extremes, where a saturating one would differ."""
    left, right = stage.inputs
    yield {x: random(*x.shape, dtype=x.dtype.numpy) for x in stage.inputs}
    for a in (left.dtype.lowest, left.dtype.highest):
        for b in (right.dtype.lowest, right.dtype.highest):
            yield {x: np.full(x.shape, n, x.dtype.numpy) for x, n in ((left, a), (right, b))}


def tensorised(stage, name, layouts=None):
    s = Schedule(stage.inputs, stage.outputs, layouts=layouts, vocabulary=LLVM.vocabulary)
    lanes = s.nest(stage.name).spatial_roots[-1]
    step.separate_init(s, lanes)
    step.tensorise(s, lanes, name)
    return s


def one_execution(dot, target):
    stage = dot.meaning(target.cpu.vector_bytes // INT32.size).stage
    return stage, tensorised(stage, dot.name)


def runs_here(target):
    cpu = target.cpu
    return cpu.architecture == host.architecture() and host.cpu_features() >= set(cpu.features)


@pytest.mark.parametrize(("dot", "machine"), PAIRS)
def test_a_dot_product_is_spelled_as_it_is_named(dot, machine):
    assert dot.name.removeprefix("v") in assembly(one_execution(dot, machine)[1], machine)


@pytest.mark.parametrize(("dot", "machine"), [x for x in PAIRS if runs_here(x.values[1])])
def test_a_dot_product_computes_its_meaning(dot, machine):
    stage, s = one_execution(dot, machine)
    kernel = Native(s, machine)
    for operands in operand_sets(stage):
        np.testing.assert_array_equal(kernel(operands), evaluate(stage.outputs, operands))


@needs_emulator
@pytest.mark.parametrize(("dot", "machine"), [x for x in PAIRS if "aarch64" in str(x.values[1])])
def test_a_dot_product_for_arm_computes_its_meaning(dot, machine, tmp_path):
    stage, s = one_execution(dot, machine)
    code = compile_ir(emit_kernel(lower(s, "kernel"), machine.cpu).text, machine.cpu).data
    sizes = tuple(np.prod(x.shape) * x.dtype.size for x in (*stage.inputs, *stage.outputs))
    (tmp_path / "kernel.o").write_bytes(code)
    (tmp_path / "main.c").write_text(MAIN % sizes)
    compiler = system_compiler("aarch64").command
    subprocess.run([*compiler, "main.c", "kernel.o"], cwd=tmp_path, check=True)
    for operands in operand_sets(stage):
        given = b"".join(x.tobytes() for x in operands.values())
        command = [*qemu_command(machine.cpu.features), tmp_path / "a.out"]
        sums = subprocess.run(command, input=given, capture_output=True, check=True).stdout
        assert sums == evaluate(stage.outputs, operands)[0].tobytes()


@pytest.mark.parametrize("options", [{}, {"log-batch": 1, "log-block": 5}])
def test_the_gemm_of_vta_computes_its_meaning(options):
    hardware = Vta.of(options)
    stage, core = GEMM.stage(hardware.batch, hardware.block), Core(hardware)
    sums, *held = (core.buffers[memory][0] for memory in GEMM_MEMORIES)
    for operands in operand_sets(stage):
        for entry, memory, x in zip(held, GEMM_MEMORIES[1:], operands.values(), strict=True):
            entry[...] = x.T if memory is Memory.WGT else x  # The simulator's loads turn it so.
        expected = sums + evaluate(stage.outputs, operands)[0]
        core.compute(VtaInstruction(Opcode.GEMM, uop_end=1, iter_out=1, iter_in=1))
        np.testing.assert_array_equal(sums, expected)


def product(term, left=UINT8, right=INT8, reducer=SUM):
    a, b = Tensor("a", (4,), left), Tensor("b", (16, 4), right)
    return reduce(
        "y", (16,), (4,), lambda i, k: term(cast(a[k], INT32), cast(b[i + k], INT32)), reducer
    ).stage


def test_factors_match_in_either_order():
    target = tk.Target(X86 + "cascadelake")
    assert "vpdpbusd" in assembly(tensorised(product(lambda a, b: b * a), "vpdpbusd"), target)


@pytest.mark.parametrize(
    "stage",
    [
        product(lambda a, b: a + b),
        product(lambda a, b: a * b + 1),
        product(lambda a, b: a * b, left=INT8),
        product(lambda a, b: a * b, right=INT16),
        product(lambda a, b: a * b, reducer=MAX),
    ],
)
def test_another_expression_is_refused(stage):
    with pytest.raises(ScheduleError, match=r"vpdpbusd computes .* from uint8 and int8"):
        tensorised(stage, "vpdpbusd")


def test_operands_that_lie_otherwise_and_cpus_without_it_are_refused():
    stage = product(lambda a, b: a * b)
    turned = tensorised(stage, "vpdpbusd", {stage.inputs[1]: Layout.permuted([1, 0])})
    with pytest.raises(ScheduleError, match="do not lie in groups"):
        assembly(turned, tk.Target(X86 + "cascadelake"))
    with pytest.raises(ScheduleError, match="this CPU has no vpdpbusd"):
        assembly(tensorised(stage, "vpdpbusd"), tk.Target(X86 + "skylake-avx512"))

"""Adds the target `abacus`: a toy accelerator that multiplies matrices, a row at a time."""

import ctypes
import json
from contextlib import nullcontext
from functools import partial
from typing import ClassVar

import numpy as np

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.target_syntax import CPU_OPTIONS, read_count
from tensorkiln.ir.loops import For, LoopKind, statements_in
from tensorkiln.runtime.devices.driver import POISON, DeviceKind, Driver
from tensorkiln.targets.common.algorithm import Algorithm
from tensorkiln.targets.common.kernel import Kernel, KernelLaunch
from tensorkiln.targets.kind import TargetKind

ROD = LoopKind("abacus.rod", concurrent=True)
"""Each iteration gives one row of a product."""


class RowByRow(Algorithm):
    name = "abacus_matmul"

    def applies(self, problem):
        return problem.has_anchors("matmul")

    def estimate(self, problem):
        return 1

    def schedule(self, s, expression, problem, decisions):
        rows, _columns = s.nest(expression.outputs[0].name).spatial_roots
        step.annotate(s, rows, ROD.name)


class Abacus(TargetKind):
    options: ClassVar = {**CPU_OPTIONS, "beads": partial(read_count, 1, 1024)}
    algorithms = (RowByRow(),)
    vocabulary = step.Vocabulary(loop_kinds=[ROD])
    runs_any_kernel = False

    def refuse_node(self, node, target):
        if node.op.name != "matmul":
            return f"an abacus has no {node.op.name}"
        left, right = node.inputs
        shapes = left.shape + right.shape
        if left is right or left.dtype is not FLOAT32 or list(map(type, shapes)) != [int] * 4:
            return "an abacus multiplies two float32 matrices of fixed size"
        return (
            "it has too few beads" if right.shape[1] > target.to_json().get("beads", 64) else None
        )

    def emit(self, function, target, listings):
        """A program is the shape of the right matrix, and is launched once for each rod."""
        (rods,) = (x for x in statements_in(function.body) if isinstance(x, For) and x.kind is ROD)
        _, (right, _), _ = function.buffers
        launch = KernelLaunch(function.name, blocks=rods.extent)
        return Kernel(json.dumps(right.shape).encode(), launches=[launch])


class AbacusDriver(Driver):
    name, max_threads, shared_bytes = "The abacus", 1, 0

    def __init__(self):
        self._memory = {}

    def load(self, target, programs, code):
        names = (program.entries[0].name for program in programs)
        return nullcontext(dict(zip(names, map(json.loads, code), strict=True)))

    def allocate(self, size, starts=()):
        block = np.full(size + 1, POISON, np.uint8)
        self._memory[block.ctypes.data] = block
        return block.ctypes.data

    def free(self, address):
        del self._memory[address]

    def copy(self, destination, source, size):
        ctypes.memmove(destination, source, size)

    upload = download = copy

    def launch(self, grids, pointers, words, timed):
        (((depth, columns), _, rods),), (_status, _workspace, left, right, result) = grids, pointers
        left, right = _matrix(left, rods, depth), _matrix(right, depth, columns)
        for rod, row in enumerate(_matrix(result, rods, columns)):
            row[:] = left[rod] @ right

    def finish(self):
        """Nothing is ever queued."""


def _matrix(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)


KIND, DEVICE = Abacus(), DeviceKind(AbacusDriver)

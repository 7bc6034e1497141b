"""Computes a convolution or a dense layer on VTA, a tile of the result at a time.

A tile's sums are reset, grow by one step of the depth for each pair of loads, pass through the ALU
and are stored. Two virtual threads take tiles in turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import INT32
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression, Workload
from tensorkiln.ir.expr import Expr, call, cast, const
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Indices, Tensor, compute
from tensorkiln.ops.elementwise import common_shape
from tensorkiln.ops.matmul import matmul
from tensorkiln.ops.window import Window, conv
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Footprints, Sizer
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.kind import OperandLayouts
from tensorkiln.targets.vta import tiles, vocabulary
from tensorkiln.targets.vta.layers import GemmLayer, hardware_of, immediate_of, layer_of
from tensorkiln.targets.vta.tiles import Tiling

_VECTOR = "per_channel"
_NEGATED = "negated"


def packed_layouts(workload: Workload, hardware: Vta) -> OperandLayouts | None:
    """Returns the layouts of a workload's inputs and outputs, if VTA can run it.

    The schedule packs the constants.
    """
    if isinstance(layer := layer_of(workload, hardware), str):
        return None
    expression, layout = workload.reference, layer.layout(hardware)
    inputs = (
        Layout.plain(x.rank) if x in expression.constants else layout for x in expression.inputs
    )
    return tuple(inputs), (layout,)


def _parts(problem: Problem) -> tuple[GemmLayer, Vta]:
    layer = layer_of(problem.workload, hardware_of(problem.target))
    assert isinstance(layer, GemmLayer)
    return layer, hardware_of(problem.target)


def _most_threads(problem: Problem) -> int:
    return int(problem.target.to_json().get("virtual-threads", 2))


class VtaGemm(Algorithm):
    name = "vta_gemm"

    def applies(self, problem: Problem) -> bool:
        hardware, layouts = (
            hardware_of(problem.target),
            (problem.input_layouts, problem.output_layouts),
        )
        return packed_layouts(problem.workload, hardware) == layouts

    def estimate(self, problem: Problem) -> float:
        return tiles.cycles(*_parts(problem), Tiling(**self.default_decisions(problem))) or 0

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        arithmetic = {op: partial(_on_alu, op, *_parts(problem)) for op in vocabulary.ALU_OPERATORS}
        return {"integer_conv": _conv, "integer_matmul": _matmul, **arithmetic}

    def default_decisions(self, problem: Problem) -> Decisions:
        return tiles.best_tiling(*_parts(problem), _most_threads(problem))._asdict()

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        return tiles.choices(_parts(problem)[0], _most_threads(problem))

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        cycles = tiles.cycles(*_parts(problem), Tiling(**decisions))
        is_hopeless = cycles is None or cycles > 1.5 * self.estimate(problem)
        return None if is_hopeless else {"cost": cycles or 0}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        (layer, hardware), tiling = _parts(problem), Tiling(**decisions)
        (anchor,), result, layout = (
            expression.anchors,
            expression.outputs[0].name,
            layer.layout(hardware),
        )
        sums, (image, weights) = anchor.results[0].name, anchor.operands[:2]
        filters, depth = (0, 1) if anchor.op.name == "integer_conv" else (1, 0)
        order = Layout.permuted((filters, depth, *range(2, weights.rank)))
        step.precompute(
            s,
            weights.name,
            str(order.blocked(filters, hardware.block).blocked(depth, hardware.block)),
        )
        for vector in [name for name in s.nests if name.startswith(_VECTOR)]:
            step.precompute(s, vector, f"0,1,0:{hardware.batch},1:{hardware.block}")
        for amounts in [name for name in s.nests if name.startswith(_NEGATED)]:
            step.precompute(s, amounts, str(layout))
        inline_all_but(s, ["padded"])
        operands = [x for x in s.nest(result).inputs if x.name != sums]
        for operand in (x for x in operands if x in expression.constants):
            step.precompute(s, operand.name, str(layout))

        outer, inner = [], []
        blocks = dict(part for part in layout.parts if part[1])
        for axis, loop in enumerate(s.nest(result).spatial_roots):
            halves = step.split(s, loop, tiling.tile(layer)[axis] * blocks.get(axis, 1))
            outer.append(halves[0])
            inner.append(halves[1])
        entries, lanes = _cut_into_entries(s, inner, layout)
        arrange(s, result, [*outer, *entries, *lanes])
        _, thread = step.split(s, step.fuse(s, outer), tiling.threads)
        step.annotate(s, thread, vocabulary.VIRTUAL_THREAD.name)
        step.tensorise(s, entries[0], vocabulary.ALU.name)
        for operand in operands:
            copy = step.cache_read(s, operand.name, [result])
            _load(s, copy, thread, Memory.ACC, s.layout(operand))

        steps = _accumulate(s, sums, thread, layout, tiling.depth, hardware.block)
        source = "padded" if "padded" in s.nests else step.cache_read(s, image.name, [sums])
        _load(s, source, steps, Memory.INP, layout)
        _load(s, step.cache_read(s, weights.name, [sums]), steps, Memory.WGT, s.layout(weights))


def _cut_into_entries(
    s: Schedule, loops: Sequence[str], layout: Layout
) -> tuple[list[str], list[str]]:
    """Cuts each axis's loop into those over entries and those within one, in memory order."""
    cut = {axis: step.split(s, loops[axis], block) for axis, block in layout.parts if block}
    entries = [cut[axis][0] if axis in cut else loops[axis] for axis in layout.order]
    return entries, [lane for _, lane in cut.values()]


def _on_chip(
    s: Schedule, stage: str, loop: str, memory: Memory, layout: Layout
) -> tuple[list[str], list[str]]:
    step.compute_at(s, stage, loop)
    step.transform_layout(s, stage, str(layout))
    step.store_at(s, stage, scope=vocabulary.BUFFERS[memory].name)
    return _cut_into_entries(s, s.nest(stage).spatial_roots, layout)


def _load(s: Schedule, stage: str, loop: str, memory: Memory, layout: Layout) -> None:
    entries, lanes = _on_chip(s, stage, loop, memory, layout)
    arrange(s, stage, [*entries, *lanes])
    step.tensorise(s, entries[0], vocabulary.DMA.name)


def _accumulate(s: Schedule, sums: str, loop: str, layout: Layout, depth: int, block: int) -> str:
    """Schedules a tile's sums on the GEMM unit. Returns the loop over the steps of the depth."""
    entries, lanes = _on_chip(s, sums, loop, Memory.ACC, layout)
    channels, *taps = s.nest(sums).reduce_roots
    steps, channels = step.split(s, channels, depth * block)
    channels, lane = step.split(s, channels, block)
    arrange(s, sums, [steps, *entries, channels, *taps, *lanes, lane])
    step.tensorise(s, entries[0], vocabulary.GEMM.name)
    return steps


def _widened(x: Tensor) -> Tensor:
    return compute("widened", x.shape, lambda i: cast(x[i], INT32))


def _negative(x: Tensor, i: Indices) -> Expr:
    return -x[i]


def _matmul(a: Tensor, b: Tensor, *zeros: Tensor) -> Any:
    return matmul.compute(_widened(a), _widened(b))


def _conv(x: Tensor, w: Tensor, *zeros: Tensor, groups: int, **attributes: Any) -> Any:
    """Expresses a convolution whose image is padded while it is still int8, as a load pads it."""
    image = Window(w.shape[2:], **attributes).padded(x, 0)
    unpadded = attributes | dict.fromkeys(("before", "after"), (0,) * (x.rank - 2))
    return conv.compute(_widened(image), _widened(w), groups=groups, **unpadded)


def _on_alu(op: str, layer: GemmLayer, hardware: Vta, *operands: Tensor) -> Tensor:
    """Expresses an elementwise operation as the ALU computes it.

    A constant becomes an immediate, or a row of entries with its values in every batch lane.
    """
    shape = common_shape([x.shape for x in operands])

    def sign(value: Expr) -> Expr:
        """Negates the amount of a left shift, which the ALU does as a right shift."""
        return -value if op == "shl" else value

    def spread(x: Tensor) -> Tensor:
        def element(i: Indices) -> Expr:
            return sign(x[[0 if extent == 1 else i[1] for extent in x.shape]])

        return compute(_VECTOR, (hardware.batch, shape[layer.channel_axis]), element)

    vectors = {
        x: spread(x) for x in operands if x.shape != shape or (x.stage and not x.stage.inputs)
    }

    amounts = [x for x in operands[1:] if op == "shl" and x not in vectors]
    negated = {x: compute(_NEGATED, shape, partial(_negative, x)) for x in amounts}

    def read(x: Tensor, i: Indices) -> Expr:
        if x not in vectors:
            return -negated[x][i] if x in negated else x[i]
        if (immediate := immediate_of(x)) is not None:
            return const(immediate, INT32)
        return sign(vectors[x][i[layer.batch_axis] % hardware.batch, i[layer.channel_axis]])

    return compute(op, shape, lambda i: call(op, *(read(x, i) for x in operands)))

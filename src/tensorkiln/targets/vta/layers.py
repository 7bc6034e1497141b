"""Says which workloads VTA can run, and the shapes and layouts that they then have."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache

from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.base.target import Target
from tensorkiln.graph.workload import Expression, Step, Workload
from tensorkiln.ir.expr import Const
from tensorkiln.ir.index import Shape
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Stage, Tensor
from tensorkiln.ops.window import Window
from tensorkiln.runtime.devices.vta.hardware import Memory, Vta
from tensorkiln.runtime.devices.vta.isa import IMMEDIATES, MOST_PADDING
from tensorkiln.targets.vta.vocabulary import ALU_OPERATORS

PRODUCTS = ("integer_conv", "integer_matmul")
OPERATORS = (*PRODUCTS, *ALU_OPERATORS, "cast")
NO_MULTIPLY = "this VTA's ALU cannot multiply (-alu-mul=0), and the factor is not a power of two"


@dataclass(frozen=True)
class GemmLayer:
    """Describes a product and its epilogue. Sizes count entries."""

    batch_axis: int
    channel_axis: int
    sizes: tuple[int, ...]
    """Of the result."""
    depth: int
    windows: tuple[tuple[int, int], ...]
    """For each axis of the result, the stride and the span of what it reads."""
    taps: int
    alu_steps: int
    residuals: tuple[Memory, ...]
    """How each operand of the result's own shape is loaded."""
    vectors: int
    """The count of its operands that have one value for each channel."""

    @property
    def free_axes(self) -> list[int]:
        return [axis for axis in range(len(self.sizes)) if axis != self.channel_axis]

    def entries(self, tile: tuple[int, ...], depth: int) -> dict[Memory, int]:
        """Counts the entries that a result tile and one step of its sums take on the chip."""
        filters = tile[self.channel_axis]
        spans = (
            self.windows[axis][0] * (tile[axis] - 1) + self.windows[axis][1]
            for axis in self.free_axes
        )
        return {
            Memory.INP: depth * math.prod(spans),
            Memory.WGT: depth * filters * self.taps,
            Memory.ACC: math.prod(tile) * (1 + len(self.residuals)) + filters * self.vectors,
        }

    def layout(self, hardware: Vta) -> Layout:
        return packed(len(self.sizes), hardware, self.batch_axis, self.channel_axis)


@lru_cache(maxsize=32)
def hardware_of(target: Target) -> Vta:
    return Vta.of(target.to_json())


def packed(rank: int, hardware: Vta, batch_axis: int = 0, channel_axis: int = 1) -> Layout:
    """Returns the layout that blocks the batch and the channels: by default, `NCHW{b}n{c}c`."""
    return (
        Layout.plain(rank).blocked(batch_axis, hardware.batch).blocked(channel_axis, hardware.block)
    )


def immediate_of(tensor: Tensor) -> int | None:
    value = tensor.stage.values[0] if isinstance(tensor.stage, Stage) else None
    return int(value.value) if isinstance(value, Const) and int(value.value) in IMMEDIATES else None


@lru_cache(maxsize=1024)
def layer_of(workload: Workload, hardware: Vta) -> GemmLayer | str:
    """Returns a workload as a layer, or else the reason why VTA cannot run it."""
    expression = workload.reference
    if workload.symbols:
        return "a size is not known until run time; give input shapes to fix it"
    if [step.op.name in PRODUCTS for step in expression.anchors] != [True]:
        return "VTA runs arithmetic only after a convolution or a dense layer"
    (anchor,), shape = expression.anchors, _fixed(expression.outputs[0].shape)
    is_conv, weights = anchor.op.name == "integer_conv", _fixed(anchor.operands[1].shape)
    batch, channel = (0, 1) if is_conv else (len(shape) - 2, len(shape) - 1)
    if reason := _product_refusal(expression, anchor) or _epilogue_refusal(
        expression, anchor, channel
    ):
        return reason
    window = _window(anchor) if is_conv else Window((), (), (), (), ())
    windows = tuple(zip(window.strides, _fixed(window.spans), strict=True))
    lanes = {batch: hardware.batch, channel: hardware.block}
    steps = [step for step in expression.steps if step.op.name in ALU_OPERATORS]
    if not hardware.has_alu_mul and any(step.op.name == "mul" for step in steps):
        return NO_MULTIPLY
    loaded = [x for x in expression.inputs if x not in anchor.operands[:2] and x.shape == shape]
    loaded += [x for x in anchor.operands[:1] if _readers(expression)[x] > 1]
    others = [x for step in steps for x in step.operands if _is_vector(expression, x, shape)]
    layer = GemmLayer(
        batch,
        channel,
        tuple(-(-extent // lanes.get(axis, 1)) for axis, extent in enumerate(shape)),
        -(-weights[1 if is_conv else 0] // hardware.block),
        ((1, 1),) * (len(shape) - len(windows)) + windows,
        math.prod(_fixed(window.size)),
        len(steps),
        tuple(Memory.ACC8 if x.dtype is INT8 else Memory.ACC for x in loaded),
        sum(immediate_of(x) is None for x in others),
    )
    for memory, count in layer.entries((1,) * len(shape), 1).items():
        if count > hardware.entries(memory):
            return f"one result needs {count} entries of the {memory.name} buffer"
    return layer


def _fixed(shape: Shape) -> tuple[int, ...]:
    return tuple(extent for extent in shape if isinstance(extent, int))


def _window(anchor: Step) -> Window:
    attributes = {name: x for name, x in anchor.attributes.items() if name != "groups"}
    return Window(anchor.operands[1].shape[2:], **attributes)


def _readers(expression: Expression) -> Counter[Tensor]:
    return Counter(operand for step in expression.steps for operand in step.operands)


def _is_vector(expression: Expression, x: Tensor, shape: Shape) -> bool:
    is_full = x.stage is not None and not x.stage.inputs
    return is_full or (x in expression.constants and x.shape != shape)


def _product_refusal(expression: Expression, anchor: Step) -> str | None:
    x, w, *zeros = anchor.operands
    if (x.dtype, w.dtype) != (INT8, INT8) or any(immediate_of(zero) != 0 for zero in zeros):
        return "VTA multiplies int8 without zero points"
    if w not in expression.constants or x not in set(expression.inputs) - expression.constants:
        return "VTA multiplies a tensor by constant weights"
    if 0 in x.shape + w.shape:
        return "a tensor is empty"
    if anchor.op.name == "integer_matmul":
        return None if w.rank == 2 else "its weights are more than one matrix"
    if anchor.attributes["groups"] != 1:
        return "grouped convolution is not offered on VTA"
    if any(
        not 0 <= n <= MOST_PADDING for n in _fixed(_window(anchor).before + _window(anchor).after)
    ):
        return f"VTA pads by 0 to {MOST_PADDING} elements"
    return None


def _epilogue_refusal(expression: Expression, anchor: Step, channel: int) -> str | None:
    (*steps, last), readers = expression.steps, _readers(expression)
    shape = anchor.results[0].shape
    if last.op.name != "cast" or (last.operands[0].dtype, last.results[0].dtype) != (INT32, INT8):
        return "VTA stores only int8"
    for step in (step for step in steps if step is not anchor and step.op.name != "full"):
        is_widening = step.op.name == "cast" and step.operands[0].dtype is INT8
        if step.results[0].dtype is not INT32 or not (is_widening or step.op.name in ALU_OPERATORS):
            return f"the ALU has no {step.op.name} to {step.results[0].dtype}"
        if is_widening and step.operands[0] not in expression.inputs:
            return "the ALU cannot wrap a value to int8"
        for position, x in enumerate(step.operands):
            aligned = (1,) * (len(shape) - x.rank) + x.shape
            if not _is_vector(expression, x, shape):
                if x.shape != shape or readers[x] > 1 + (x is anchor.operands[0]):
                    return "the ALU works in place, and an operand is broadcast or used twice"
            elif any(n != 1 for axis, n in enumerate(aligned) if axis != channel):
                return "a constant varies along more than the channels"
            elif step.op.name in ("shr", "shl") and position == 0:
                return "the ALU cannot shift a constant"
    return None

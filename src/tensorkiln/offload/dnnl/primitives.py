"""Turns a region's layers into primitives, each in the layouts that oneDNN prefers for it."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.errors import InternalError
from tensorkiln.codegen.llvm.writer import Register, literal
from tensorkiln.ir.layout import Layout
from tensorkiln.offload.calls import NULL
from tensorkiln.offload.dnnl import api
from tensorkiln.offload.dnnl.layers import DnnlLayer, keeping_nan, layer_of
from tensorkiln.offload.dnnl.post_ops import Binary
from tensorkiln.offload.dnnl.program import Argument, DnnlProgram, ReusedBuffer
from tensorkiln.offload.epilogues import aligned
from tensorkiln.offload.interface import Region, Tensor

Dims: TypeAlias = tuple[int, ...]


class _Held(NamedTuple):
    """Holds a tensor in one layout."""

    memory: Register
    descriptor: Register


def region_ir(region: Region, cpu: Cpu) -> str:
    layers = []
    for match in region.matches:
        if isinstance(layer := layer_of(match), str):
            raise InternalError(f"oneDNN was given a match that it declines: {layer}")
        layers += keeping_nan(layer)
    network = _Network(region, DnnlProgram(cpu))
    reads = Counter(x for layer in layers for x in layer.operands)
    for layer in layers:
        network.add(layer)
        reads.subtract(layer.operands)
        network.forget([x for x in (*layer.operands, layer.result) if not reads[x]])
    return network.program.finish()


class _Network:
    def __init__(self, region: Region, program: DnnlProgram) -> None:
        self.program, self._region = program, region
        self._positions = {x: n for n, x in enumerate(region.inputs + region.outputs)}
        self._computed: dict[Tensor, tuple[_Held, list[ReusedBuffer]]] = {}
        self._free: list[ReusedBuffer] = []
        self._temporary: list[ReusedBuffer] = []
        self._reorder_attributes = self._attributes()

    def add(self, layer: DnnlLayer) -> None:
        p, shape = self.program, layer.result.shape
        operands: list[tuple[Register | int, Tensor, Dims]] = []
        post_ops = p.load(p.create("post_ops", "post_ops"))
        for number, each in enumerate(layer.post_ops, 1):
            if isinstance(each, Binary):
                dims = aligned(each.operand.shape, len(shape))
                follows_result = dims == shape and layer.kind != "matmul"
                descriptor = self._any(dims) if follows_result else self._described(dims)
                p.call("post_ops_append_binary", post_ops, each.algorithm, descriptor)
                base = p.w.binary("mul", self._post_op_base, literal("i32", number))
                argument = p.w.binary("or", base, literal("i32", api.ARG_SRC_1))
                operands.append((argument, each.operand, dims))
            else:
                alpha, beta = (
                    literal("float", float(np.float32(x))) for x in (each.alpha, each.beta)
                )
                p.call("post_ops_append_eltwise", post_ops, each.algorithm, alpha, beta)
        describe = {"convolution": self._convolution, "matmul": self._matmul, "pooling": self._pool}
        maker, fields, dims_of = describe[layer.kind](layer)
        description = self._description(maker, p.engine, *fields, self._attributes(post_ops))
        tensors = {
            api.ARG_SRC: layer.source,
            api.ARG_WEIGHTS: layer.weights,
            api.ARG_BIAS: layer.bias,
        }
        operands += [(argument, x, dims_of[argument]) for argument, x in tensors.items() if x]
        read = [
            (argument, self._read(x, dims, p.wanted(description, argument)))
            for argument, x, dims in operands
        ]
        self._write(layer.result, description, read)

    def forget(self, tensors: list[Tensor]) -> None:
        """Lets later layers use the memory of these, and of the last layer's conversions."""
        self._free += self._temporary
        self._temporary = []
        for tensor in tensors:
            if tensor in self._computed:
                self._free += self._computed.pop(tensor)[1]

    def _convolution(self, layer: DnnlLayer) -> tuple[str, list[Argument], dict[int, Dims]]:
        assert layer.weights
        groups, (filters, *rest) = layer.attributes["groups"], layer.weights.shape
        weights = (groups, filters // groups, *rest) if groups > 1 else layer.weights.shape
        dims = {api.ARG_SRC: layer.source.shape, api.ARG_WEIGHTS: weights, api.ARG_BIAS: (filters,)}
        fields: list[Argument] = [api.FORWARD_INFERENCE, api.CONVOLUTION_DIRECT]
        fields += [self._any(layer.source.shape), self._any(weights)]
        fields += [self._described((filters,)) if layer.bias else NULL]
        fields += [self._any(layer.result.shape), layer.attributes["strides"], *_borders(layer)]
        return "convolution_forward", fields, dims

    def _matmul(self, layer: DnnlLayer) -> tuple[str, list[Argument], dict[int, Dims]]:
        shape = layer.result.shape
        left, right = (aligned(x.shape, len(shape)) for x in layer.anchor.operands)
        bias = aligned(shape[-1:], len(shape))
        is_packed = layer.anchor.operands[1].is_constant
        fields: list[Argument] = [self._described(left)]
        fields += [self._any(right) if is_packed else self._described(right)]
        fields += [self._described(bias) if layer.bias else NULL, self._described(shape)]
        return "matmul", fields, {api.ARG_SRC: left, api.ARG_WEIGHTS: right, api.ARG_BIAS: bias}

    def _pool(self, layer: DnnlLayer) -> tuple[str, list[Argument], dict[int, Dims]]:
        window, source = layer.attributes, layer.source
        algorithm = api.POOLING_MAX if window["op"] == "max" else api.POOLING_AVG_INCLUDE_PADDING
        # Pooling has no preference of its own: it writes the layout that it is given. Only some
        # layouts have fast code, and channels-last does on every CPU.
        if source in self._computed:
            given = self._computed[source][0].descriptor
        else:
            given = self._described(source.shape, Layout.channels_last(len(source.shape)))
        fields: list[Argument] = [api.FORWARD_INFERENCE, algorithm, given]
        fields += [self._any(layer.result.shape), window["strides"], window["size"]]
        return "pooling_forward", [*fields, *_borders(layer)], {api.ARG_SRC: source.shape}

    def _read(self, tensor: Tensor, dims: Dims, wanted: Register) -> Register:
        """Returns a tensor's memory in the wanted layout. A constant is reordered only once."""
        p, held = self.program, self._viewed(tensor, dims)
        differs = self._differ(held.descriptor, wanted)
        with p.when(differs):
            if tensor.is_constant:
                word = p.own_memory(wanted)
            else:
                word = p.memory_in(self._temporary_buffer(), wanted)
            self._reorder(held, _Held(p.load(word), wanted), once=tensor.is_constant)
        memory = p.w.select(differs, p.load(word), held.memory)
        if tensor in self._computed and dims == tensor.shape:
            # Its other readers are likely to want the same layout.
            buffers = [*self._computed[tensor][1], self._temporary.pop()]
            self._computed[tensor] = _Held(memory, wanted), buffers
        return memory

    def _write(
        self, result: Tensor, description: Register, read: list[tuple[Register | int, Register]]
    ) -> None:
        p, buffer = self.program, self._buffer()
        chosen = p.wanted(description, api.ARG_DST)
        own = _Held(p.load(p.memory_in(buffer, chosen)), chosen)
        if result not in self._positions:
            p.add_step(description, [*read, (api.ARG_DST, own.memory)])
            self._computed[result] = own, [buffer]
            return
        output = self._at_boundary(result, self._described(result.shape, self._layout(result)))
        differs = self._differ(output.descriptor, chosen)
        written = p.w.select(differs, own.memory, output.memory)
        p.add_step(description, [*read, (api.ARG_DST, written)])
        with p.when(differs):
            self._reorder(own, output)
        self._computed[result] = _Held(written, chosen), [buffer]

    def _viewed(self, tensor: Tensor, dims: Dims) -> _Held:
        """Returns the tensor as it is, or reshaped to other dimensions."""
        p = self.program
        if tensor in self._computed:
            held = self._computed[tensor][0]
        elif self._layout(tensor).is_row_major(tensor.shape):
            return self._at_boundary(tensor, self._described(dims))
        else:
            held = self._at_boundary(tensor, self._described(tensor.shape, self._layout(tensor)))
        if dims == tensor.shape:
            return held
        buffer, plain, view = self._temporary_buffer(), *map(self._described, (tensor.shape, dims))
        self._reorder(held, _Held(p.load(p.memory_in(buffer, plain)), plain))
        return _Held(p.load(p.memory_in(buffer, view)), view)

    def _layout(self, tensor: Tensor) -> Layout:
        return Layout.parse(self._region.layouts[tensor])

    def _at_boundary(self, tensor: Tensor, descriptor: Register) -> _Held:
        p = self.program
        return _Held(p.load(p.memory_at(self._positions[tensor], descriptor)), descriptor)

    def _buffer(self) -> ReusedBuffer:
        return self._free.pop() if self._free else self.program.new_buffer()

    def _temporary_buffer(self) -> ReusedBuffer:
        self._temporary.append(self._buffer())
        return self._temporary[-1]

    def _differ(self, first: Register, second: Register) -> Register:
        equal = self.program.ask("i32", "memory_desc_equal", first, second)
        return self.program.w.compare("icmp eq", equal, literal("i32", 0))

    def _reorder(self, source: _Held, destination: _Held, once: bool = False) -> None:
        engine = self.program.engine
        ends = source.descriptor, engine, destination.descriptor, engine
        description = self._description("reorder", *ends, self._reorder_attributes)
        arguments = [(api.ARG_SRC, source.memory), (api.ARG_DST, destination.memory)]
        self.program.add_step(description, arguments, once)

    def _description(self, maker: str, *fields: Argument) -> Register:
        p = self.program
        return p.load(p.create("primitive_desc", f"{maker}_primitive_desc", *fields))

    def _attributes(self, post_ops: Register | None = None) -> Register:
        p = self.program
        attributes = p.load(p.create("primitive_attr", "primitive_attr"))
        # The library's own scratchpad belongs to the thread that made the primitive.
        p.call("primitive_attr_set_scratchpad_mode", attributes, api.SCRATCHPAD_MODE_USER)
        if post_ops:
            p.call("primitive_attr_set_fpmath_mode", attributes, api.FPMATH_MODE_STRICT)
            p.call("primitive_attr_set_post_ops", attributes, post_ops)
        return attributes

    def _any(self, dims: Dims) -> Register:
        return self._descriptor("tag", dims, api.FORMAT_ANY)

    def _described(self, dims: Dims, layout: Layout | None = None) -> Register:
        layout = layout or Layout.plain(len(dims))
        if layout.is_blocked:
            block = layout.parts[-1][1]
            return self._descriptor("tag", dims, api.CHANNEL_BLOCKED[len(dims)][block])
        inside = (layout.order[layout.order.index(axis) + 1 :] for axis in range(len(dims)))
        strides = tuple(math.prod(dims[axis] for axis in axes) for axes in inside)
        return self._descriptor("strides", dims, strides)

    def _descriptor(self, by: str, dims: Dims, format: Argument) -> Register:
        p, maker = self.program, f"memory_desc_create_with_{by}"
        return p.load(p.create("memory_desc", maker, len(dims), dims, api.F32, format))

    @cached_property
    def _post_op_base(self) -> Register:
        """Finds the number from which the installed oneDNN counts post-operations' arguments.

        It asks a primitive with one post-operation for that operand, by the newer number.
        """
        p, matrix = self.program, self._described((2, 2))
        post_ops = p.load(p.create("post_ops", "post_ops"))
        p.call("post_ops_append_binary", post_ops, api.BINARY["add"], matrix)
        fields = p.engine, matrix, matrix, NULL, matrix, self._attributes(post_ops)
        found = p.wanted(self._description("matmul", *fields), api.NEW_POST_OP_BASE | api.ARG_SRC_1)
        old, new = (literal("i32", n) for n in (api.OLD_POST_OP_BASE, api.NEW_POST_OP_BASE))
        return p.w.select(self._differ(found, matrix), old, new)


def _borders(layer: DnnlLayer) -> list[Argument]:
    """Returns the gaps between a window's taps, and the padding before and after."""
    window = layer.attributes
    return [tuple(n - 1 for n in window["dilations"]), window["before"], window["after"]]

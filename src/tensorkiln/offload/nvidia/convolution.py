"""Writes the calls that run one convolution, through cuDNN's graph interface."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.writer import Register, literal
from tensorkiln.ir.layout import Layout
from tensorkiln.offload.interface import Code, Region, Tensor
from tensorkiln.offload.nvidia import cudnn_api as api
from tensorkiln.offload.nvidia.layers import OPERAND_ALIGNMENT, Epilogue, stored
from tensorkiln.offload.nvidia.program import NO_KERNEL, NvidiaProgram

_TYPES = {"float32": api.DATA_FLOAT, "float16": api.DATA_HALF, "bfloat16": api.DATA_BFLOAT16}
_ELEMENTS = {
    api.TYPE_BACKEND_DESCRIPTOR: "ptr",
    api.TYPE_BOOLEAN: "i8",
    api.TYPE_FLOAT: "float",
    api.TYPE_HANDLE: "ptr",
    api.TYPE_INT64: "i64",
    api.TYPE_VOID_PTR: "ptr",
}
"""Attributes of the other types are enumerators."""
_UNWANTED_NOTES = (
    api.NUMERICAL_NOTE_DOWN_CONVERT_INPUTS,
    api.NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION,
    api.NUMERICAL_NOTE_NONDETERMINISTIC,
    api.NUMERICAL_NOTE_FFT,  # This and the next spread a NaN beyond its windows.
    api.NUMERICAL_NOTE_WINOGRAD,
)
_LEAST_WORKSPACE_BYTES = 16 << 20
_MOST_CONFIGURATIONS = 128
"""Those without tensor cores come after some 30 that have them."""
_ERRORS = {
    api.STATUS_NOT_INITIALIZED: "it could not start, which needs a driver for CUDA 13",
    api.STATUS_SUBLIBRARY_VERSION_MISMATCH: "this process has parts of two releases of it",
    api.STATUS_SUBLIBRARY_LOADING_FAILED: "one of its libcudnn_*.so.9 files does not load",
    api.STATUS_NOT_SUPPORTED_ARCH_MISMATCH: "it does not support this GPU",
    api.STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED: "there is no memory on the GPU",
}

Attribute: TypeAlias = tuple[int, int, Sequence[Register | float]]
"""A name, a type and the values."""


def convolution_code(region: Region, anchor: Tensor, epilogue: Epilogue, target: Target) -> Code:
    p, result = _CudnnProgram(region, target), epilogue.result
    image, weights = map(stored, anchor.operands)
    # An engine may want the three in another layout, and with their channels padded.
    elements = sum(math.prod(x.shape) for x in (image, weights, result))
    workspace = _LEAST_WORKSPACE_BYTES + 2 * elements * (4 if image.dtype == "float32" else 2)
    is_exact = image.dtype == "float32" and not target.is_fast
    notes = (*_UNWANTED_NOTES, *[api.NUMERICAL_NOTE_TENSOR_CORE] * is_exact)

    p.call("SetStream", p.handle, p.stream)
    plan = p.plan(p.graph(anchor, epilogue), sum(1 << note for note in notes), workspace)
    relu = None if epilogue.limit is None else p.relu(result, epilogue.limit)
    p.end_function("build")

    p.call("SetStream", p.handle, p.stream)
    p.execute(plan)
    if relu:
        # The fast engines that fuse a ReLU do not promise to keep NaN, and this function does.
        activation, shape = map(p.load, relu)
        one, zero, y = p.array("float", [1.0]), p.array("float", [0.0]), p.address(result)
        p.call("ActivationForward", p.handle, activation, one, shape, y, zero, shape, y)
    p.end_function("compute")
    constants = {name: value for name, value in vars(api).items() if name.isupper()}
    constants |= {"MOST": _MOST_CONFIGURATIONS, "NO_KERNEL": NO_KERNEL}
    return p.code(workspace, _ERRORS, ["nvidia/engines.ll"], **constants)


class _CudnnProgram(NvidiaProgram):
    def __init__(self, region: Region, target: Target) -> None:
        super().__init__(region, target.cpu, "cudnn")
        self._layouts = region.layouts
        self._in_memory: dict[int, Tensor] = {}
        """By the number that cuDNN knows each as."""
        self._tensor_count = 0

    def graph(self, anchor: Tensor, epilogue: Epilogue) -> Register:
        """Describes the convolution and its sums. The engines want the residual added first."""
        result, (image, weights) = epilogue.result, map(stored, anchor.operands)
        layout, addends = self._layouts[result], []
        if residual := epilogue.residual:
            addends.append(self._tensor(residual, residual.shape, layout))
        if bias := epilogue.bias:
            along = (1, result.shape[1], *[1] * (len(result.shape) - 2))
            addends.append(self._tensor(bias, along, layout))
        sums = [self._tensor(None, result.shape, layout) for _ in addends]
        sums.append(self._tensor(result, result.shape, layout))
        x, w = (self._tensor(each, each.shape, self._layouts[each]) for each in (image, weights))
        convolve = self._descriptor(
            api.BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
            _link(api.ATTR_OPERATION_CONVOLUTION_FORWARD_X, x),
            _link(api.ATTR_OPERATION_CONVOLUTION_FORWARD_W, w),
            _link(api.ATTR_OPERATION_CONVOLUTION_FORWARD_Y, sums[0]),
            _link(api.ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC, self._window(anchor)),
            (api.ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, api.TYPE_FLOAT, [1.0]),
            (api.ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, api.TYPE_FLOAT, [0.0]),
        )
        return self._descriptor(
            api.BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            _link(api.ATTR_OPERATIONGRAPH_OPS, convolve, *map(self._add, sums, addends, sums[1:])),
            (api.ATTR_OPERATIONGRAPH_HANDLE, api.TYPE_HANDLE, [self.handle]),
        )

    def plan(self, graph: Register, unwanted_notes: int, workspace_bytes: int) -> int:
        """Plans the graph with the best engine within these limits, and returns the plan's word."""
        configuration, plan = (self.word_for("BackendDestroyDescriptor") for _ in range(2))
        limits = literal("i64", unwanted_notes), literal("i64", workspace_bytes)
        self.helper(
            "choose_plan", self.handle, graph, *limits, *map(self.at, (configuration, plan))
        )
        return plan

    def execute(self, plan: int) -> None:
        numbers = self.array("i64", list(self._in_memory))
        addresses = self.array("ptr", list(map(self.address, self._in_memory.values())))
        operands = literal("i64", len(self._in_memory)), numbers, addresses, self.workspace
        self.helper("execute", self.handle, self.load(plan), *operands)

    def relu(self, tensor: Tensor, limit: float) -> tuple[int, int]:
        """Returns the words of an activation, and of a shape for it that serves any layout."""
        activation = self.word_for("DestroyActivationDescriptor")
        self.call("CreateActivationDescriptor", self.at(activation))
        mode, cap = api.ACTIVATION_CLIPPED_RELU, limit
        if limit == math.inf:
            mode, cap = api.ACTIVATION_RELU, 0.0
        settings = mode, api.PROPAGATE_NAN, literal("double", cap)
        self.call("SetActivationDescriptor", self.load(activation), *settings)
        shape = self.word_for("DestroyTensorDescriptor")
        self.call("CreateTensorDescriptor", self.at(shape))
        sizes = *tensor.shape[:2], math.prod(tensor.shape[2:-1]), tensor.shape[-1]
        form = api.TENSOR_NCHW, _TYPES[tensor.dtype]
        self.call("SetTensor4dDescriptor", self.load(shape), *form, *sizes)
        return activation, shape

    def _descriptor(self, kind: int, *attributes: Attribute) -> Register:
        word = self.word_for("BackendDestroyDescriptor")
        self.call("BackendCreateDescriptor", kind, self.at(word))
        descriptor = self.load(word)
        for name, type, values in attributes:
            array, count = self.array(_ELEMENTS.get(type, "i32"), values), len(values)
            self.call("BackendSetAttribute", descriptor, name, type, literal("i64", count), array)
        self.call("BackendFinalize", descriptor)
        return descriptor

    def _tensor(self, tensor: Tensor | None, shape: tuple[int, ...], layout: str) -> Register:
        """Describes a tensor in memory, or else float32 sums between two operations."""
        order = Layout.parse(layout).order
        if len(shape) == 3:  # cuDNN convolves over two axes or three.
            is_plain, shape = order == (0, 1, 2), (*shape[:2], 1, shape[2])
            order = (Layout.plain(4) if is_plain else Layout.channels_last(4)).order
        inner = (order[order.index(axis) + 1 :] for axis in range(len(shape)))
        strides = [math.prod(shape[axis] for axis in axes) for axes in inner]
        self._tensor_count += 1
        if tensor:
            self._in_memory[self._tensor_count] = tensor
        dtype = _TYPES[tensor.dtype] if tensor else api.DATA_FLOAT
        return self._descriptor(
            api.BACKEND_TENSOR_DESCRIPTOR,
            (api.ATTR_TENSOR_DATA_TYPE, api.TYPE_DATA_TYPE, [dtype]),
            (api.ATTR_TENSOR_DIMENSIONS, api.TYPE_INT64, shape),
            (api.ATTR_TENSOR_STRIDES, api.TYPE_INT64, strides),
            (api.ATTR_TENSOR_UNIQUE_ID, api.TYPE_INT64, [self._tensor_count]),
            (api.ATTR_TENSOR_BYTE_ALIGNMENT, api.TYPE_INT64, [OPERAND_ALIGNMENT]),
            (api.ATTR_TENSOR_IS_VIRTUAL, api.TYPE_BOOLEAN, [tensor is None]),
        )

    def _window(self, anchor: Tensor) -> Register:
        """Describes how the window moves. cuDNN tells the groups from the shapes."""
        axes = max(len(anchor.shape) - 2, 2)

        def along_axes(name: int, ours: str, neutral: int) -> Attribute:
            return name, api.TYPE_INT64, (neutral, *anchor.attributes[ours])[-axes:]

        return self._descriptor(
            api.BACKEND_CONVOLUTION_DESCRIPTOR,
            (api.ATTR_CONVOLUTION_COMP_TYPE, api.TYPE_DATA_TYPE, [api.DATA_FLOAT]),
            (api.ATTR_CONVOLUTION_CONV_MODE, api.TYPE_CONVOLUTION_MODE, [api.CROSS_CORRELATION]),
            (api.ATTR_CONVOLUTION_SPATIAL_DIMS, api.TYPE_INT64, [axes]),
            along_axes(api.ATTR_CONVOLUTION_PRE_PADDINGS, "before", 0),
            along_axes(api.ATTR_CONVOLUTION_POST_PADDINGS, "after", 0),
            along_axes(api.ATTR_CONVOLUTION_DILATIONS, "dilations", 1),
            along_axes(api.ATTR_CONVOLUTION_FILTER_STRIDES, "strides", 1),
        )

    def _add(self, sums: Register, addend: Register, result: Register) -> Register:
        add = self._descriptor(
            api.BACKEND_POINTWISE_DESCRIPTOR,
            (api.ATTR_POINTWISE_MODE, api.TYPE_POINTWISE_MODE, [api.POINTWISE_ADD]),
            (api.ATTR_POINTWISE_MATH_PREC, api.TYPE_DATA_TYPE, [api.DATA_FLOAT]),
        )
        return self._descriptor(
            api.BACKEND_OPERATION_POINTWISE_DESCRIPTOR,
            _link(api.ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, add),
            _link(api.ATTR_OPERATION_POINTWISE_XDESC, sums),
            _link(api.ATTR_OPERATION_POINTWISE_BDESC, addend),
            _link(api.ATTR_OPERATION_POINTWISE_YDESC, result),
        )


def _link(name: int, *descriptors: Register) -> Attribute:
    return name, api.TYPE_BACKEND_DESCRIPTOR, descriptors

"""Defines the target `vta`, an accelerator for int8 convolutions and dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

from tensorkiln.base.dtypes import INT8, INT32
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import CPU_OPTIONS, OptionReaders, read_count, read_name
from tensorkiln.graph.ir import Graph, Node, TensorType
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import Function
from tensorkiln.passes.fuse import workload_of
from tensorkiln.runtime.abi import ALIGNMENT
from tensorkiln.runtime.devices.vta.disassembler import disassemble
from tensorkiln.runtime.devices.vta.hardware import DEFAULTS, HARDWARE_OPTIONS, Vta
from tensorkiln.targets.common.kernel import Kernel, KernelLaunch
from tensorkiln.targets.kind import IS_FLOAT, DeviceMemory, OperandLayouts, TargetKind
from tensorkiln.targets.vta.config import read_config
from tensorkiln.targets.vta.gemm import VtaGemm, packed_layouts
from tensorkiln.targets.vta.layers import NO_MULTIPLY, OPERATORS, hardware_of, layer_of, packed
from tensorkiln.targets.vta.lowering import emit_program
from tensorkiln.targets.vta.substitutes import with_substitutes
from tensorkiln.targets.vta.vocabulary import VOCABULARY


class VtaKind(TargetKind):
    options: ClassVar[OptionReaders] = {
        **CPU_OPTIONS,
        **HARDWARE_OPTIONS,
        "config": read_name,
        "virtual-threads": partial(read_count, 1, 2),
    }
    algorithms = (VtaGemm(),)
    vocabulary = VOCABULARY
    runs_any_kernel = False
    needs_fixed_shapes = True
    tolerated_refusals = (NO_MULTIPLY,)

    def canonical(self, options: dict[str, Any]) -> dict[str, Any]:
        """Replaces a file's name with its content, so that a package or a record needs no file."""
        if "config" in options:
            options = read_config(options.pop("config")) | options
        Vta.of(options)
        return {name: value for name, value in options.items() if value != DEFAULTS.get(name)}

    def emit(self, function: Function, target: Target, listings: bool) -> Kernel:
        hardware, texts = hardware_of(target), {}
        program = emit_program(function, hardware)
        if listings:
            names = [tensor.name for tensor, _ in function.buffers]
            texts["asm"] = f"{function.name}:\n{disassemble(program, hardware, names)}"
        return Kernel(program.to_bytes(), texts, launches=[KernelLaunch(function.name)])

    def memory(self, target: Target) -> DeviceMemory:
        return DeviceMemory(max(hardware_of(target).alignment, ALIGNMENT))

    def legalise(self, graph: Graph, target: Target) -> Graph:
        return with_substitutes(graph, hardware_of(target))

    def refuse_node(self, node: Node, target: Target) -> str | None:
        if any(value.dtype.is_float for value in node.inputs + node.outputs):
            return IS_FLOAT
        if node.op.name not in OPERATORS:
            return f"VTA has no {node.op.name}"
        types = [value.dtype for value in node.inputs + node.outputs]
        if (node.op.name, types) == ("cast", [INT8, INT32]) and not hardware_of(
            target
        ).has_acc8_load:
            return "this VTA cannot load int8 into its accumulators (-acc8-load=0)"
        return None

    def refuse_layer(self, members: Sequence[Node], target: Target) -> str | None:
        for amount in (node.inputs[1].data for node in members if node.op.name in ("shr", "shl")):
            if amount is None or ((amount < 0) | (amount > 31)).any():
                return "the ALU shifts by constants from 0 to 31"
        layer = layer_of(workload_of(members), hardware_of(target))
        return layer if isinstance(layer, str) else None

    def layer_layouts(self, workload: Workload, target: Target) -> OperandLayouts:
        layouts = packed_layouts(workload, hardware_of(target))
        assert layouts
        return layouts

    def packed_layout(self, type: TensorType, target: Target) -> Layout | None:
        return (
            packed(4, hardware_of(target)) if (type.dtype, len(type.shape)) == (INT8, 4) else None
        )


VTA = VtaKind()

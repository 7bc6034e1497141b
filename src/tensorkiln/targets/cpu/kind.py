"""Defines the target `llvm`. Its emitter, in `codegen/llvm`, also writes every host program."""

from tensorkiln.base.dtypes import DType
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import HostSyntax
from tensorkiln.codegen.llvm.statements import emit_kernel
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.graph.ir import Graph
from tensorkiln.ir.index_json import index_to_json
from tensorkiln.ir.loops import Function
from tensorkiln.ops.blocks import CODE_TYPES
from tensorkiln.passes.block_products import round_for_blocks
from tensorkiln.passes.early_rounding import round_early
from tensorkiln.passes.half_constants import half_tables, half_weights
from tensorkiln.schedule import Vocabulary
from tensorkiln.targets.common.kernel import Kernel, checks_of
from tensorkiln.targets.cpu.attention import Attention
from tensorkiln.targets.cpu.bands import Bands
from tensorkiln.targets.cpu.block_attention import BlockAttention
from tensorkiln.targets.cpu.block_gemm import BlockGemm, byte_product
from tensorkiln.targets.cpu.direct_conv import DirectConv, RowConv
from tensorkiln.targets.cpu.gemm import Gemm
from tensorkiln.targets.cpu.generic import Generic
from tensorkiln.targets.cpu.instructions import INSTRUCTIONS
from tensorkiln.targets.cpu.machine import Machine
from tensorkiln.targets.cpu.rounded_products import RoundedConv, RoundedGemm
from tensorkiln.targets.cpu.rounded_steps import pair_product
from tensorkiln.targets.cpu.rounded_winograd import RoundedWinograd
from tensorkiln.targets.cpu.stencil import Stencil
from tensorkiln.targets.cpu.thin_conv import ThinConv
from tensorkiln.targets.cpu.winograd import Winograd
from tensorkiln.targets.kind import TargetKind


class CpuKind(HostSyntax, TargetKind):
    view_alignment = 1
    algorithms = (
        Generic(),
        Gemm(),
        DirectConv(),
        RowConv(),
        ThinConv(),
        Stencil(),
        Winograd(2),
        Winograd(4),
        Winograd(4, is_compact=True),
        Attention(),
        BlockAttention(),
        Bands(),
        RoundedGemm(),
        RoundedConv(),
        BlockGemm(),
        RoundedWinograd(2),
        RoundedWinograd(4),
    )
    vocabulary = Vocabulary(instructions=INSTRUCTIONS)

    def emit(self, function: Function, target: Target, listings: bool) -> Kernel:
        emitted = emit_kernel(function, target.cpu)
        code = compile_ir(emitted.text, target.cpu, listings=listings)
        shared, each = map(index_to_json, emitted.workspace)
        return Kernel(code.data, code.listings, shared, each, checks_of(emitted.checks))

    def lower_precision(self, graph: Graph, target: Target) -> Graph:
        """Rounds the rows that meet block-quantised weights, as far as the model allows.

        With `-precision=fast` it halves the tables, and any weights that no algorithm can round.
        """
        if target.insists_on_full:
            return graph
        widths = [bits for bits in CODE_TYPES if byte_product(target, bits)]
        graph = round_for_blocks(graph, widths, 16 if target.is_fast else 32)
        if not target.is_fast:
            return graph
        graph = half_tables(graph)
        if target.libs:  # A library knows only plain products.
            return graph
        return round_early(graph) if pair_product(target) else half_weights(graph)

    def vector_lanes(self, dtype: DType, target: Target) -> int:
        return Machine.of(target).lanes(dtype)


LLVM = CpuKind()

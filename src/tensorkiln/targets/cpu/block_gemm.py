"""Multiplies rounded rows by block-quantised weights, which stay packed.

Each lane of a vector is a column, so no sum crosses lanes. One row unpacks the weights in registers
as they stream past. Many rows share a panel that is unpacked once. Each vector of columns is packed
by itself, so a tile of any width reads the same weights.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.base.dtypes import FLOAT32, INT8, INT16, INT32, DType
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.dot_products import DotProduct
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import high
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.blocks import (
    BYTES,
    CODES,
    DOTS,
    OFFSETS,
    PEAKS,
    STEPS,
    SUMS,
    TOTALS,
    WORD,
    BlockFormat,
    block_product,
)
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Decisions, Sizer, Version
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu.arithmetic import Arithmetic
from tensorkiln.targets.cpu.contraction import shared_out
from tensorkiln.targets.cpu.gemm import Gemm
from tensorkiln.targets.cpu.instructions import DOT_PRODUCTS, NIBBLE_PRODUCT, low_nibble
from tensorkiln.targets.cpu.machine import MEMORY_BYTES_PER_CYCLE, TASK_CYCLES, Machine, Tile
from tensorkiln.targets.cpu.product_caching import Sizes
from tensorkiln.targets.cpu.sharing import ProductWork, fastest, finish_cycles, likely_extents
from tensorkiln.targets.cpu.tiles import accumulate_tile

_PREFETCH_BYTES = 3072
"""How far ahead a tile asks for weights, in all. The hardware's prefetcher stops at each page."""
_MOST_STREAMS, _LONE_STREAM = 6, 0.3
"""A core reads memory faster from several places at once. One alone takes this much longer."""
_TASK_BYTES = 16384
"""One row takes at least so many bytes of weights in a task."""
_SCALING = 11 / 8
"""A chunk takes three instructions to scale for its eight that multiply."""
_CHUNK_CYCLES = 10
"""Each of the three passes that round a row takes about so long for a chunk."""


def byte_product(target: Target, bits: int) -> DotProduct | None:
    """Returns the CPU's best way to multiply codes of so many bits by bytes, if it has one."""
    exact = (dot for dot in DOT_PRODUCTS if dot.group == WORD)
    offered = (*exact, NIBBLE_PRODUCT) if bits <= 4 else exact
    return next((dot for dot in offered if dot.runs_on(target.cpu)), None)


class BlockGemm(Gemm):
    name = "gemm_blocks"
    packing_decisions = ()

    def applies(self, problem: Problem) -> bool:
        return (
            problem.has_anchors("block_matmul")
            and byte_product(problem.target, _format(problem).bits) is not None
            and all(map(problem.is_constant, problem.anchors[0].operands[1:]))
            and has_work(problem)
        )

    def arithmetic(self, problem: Problem) -> Arithmetic:
        return Arithmetic(INT8, INT32, _dot(problem), is_quantised=True)

    def operand_type(self, problem: Problem) -> DType:
        return (INT8, INT16, INT32)[_format(problem).passes - 1]

    def decodes(self, problem: Problem) -> bool:
        return True

    def flattens(self, problem: Problem) -> bool:
        return True

    def sizes(self, problem: Problem) -> Sizes:
        sizes = super().sizes(problem)
        bytes_in_row = sizes.depth * _format(problem).passes
        return replace(sizes, inner_depth=_format(problem).chunk, row_elements=bytes_in_row)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        dot, form = _dot(problem), _format(problem)
        multiply = partial(block_product, form=form, code_type=dot.operand_types[0])
        if dot is NIBBLE_PRODUCT:
            multiply = partial(multiply, widen=low_nibble)

        def expression(*operands: Tensor, **attributes: Any) -> Tensor:
            return multiply(*operands)

        return {"block_matmul": expression}

    def _decisions(self, problem: Problem, sizes: Sizes) -> Decisions:
        machine, form = Machine.of(problem.target), _format(problem)
        lanes, depth, rows = machine.lanes(INT32), high(sizes.depth), typical(sizes.rows)
        vectors = parts(high(sizes.columns), lanes)
        tile = _tile(machine, _dot(problem), vectors)
        tile = tile._replace(rows=min(tile.rows, rows))
        if rows == 1:
            tile = Tile(1, _streams(machine, vectors, lanes * depth // form.planes))
        panels, panel_bytes = (
            parts(vectors, tile.vectors),
            tile.vectors * lanes * depth // form.planes,
        )
        cycles = max(rows * vectors * depth / WORD, panels * panel_bytes / MEMORY_BYTES_PER_CYCLE)
        is_small = isinstance(sizes.rows, int) and cycles < TASK_CYCLES
        block = max(machine.block_bytes // (high(sizes.row_elements) * tile.rows), 1)
        tasks: Decisions = {
            "block_tiles": block,
            "task_panels": min(
                parts(_TASK_BYTES, panel_bytes * rows), parts(panels, machine.cores)
            ),
            "share_blocks": 0,
        }
        if rows > 1:
            work = ProductWork(
                machine,
                batch=1,
                rows=likely_extents(sizes.rows),
                vectors=vectors,
                steps=form.passes * depth / WORD * _SCALING,
                row_bytes=form.passes * depth,
                vector_bytes=lanes * depth / form.planes,
                decoding=1 / form.passes,
            )
            _, tasks = shared_out(work, tile, tasks, ())
        return {
            "tile_rows": tile.rows,
            "tile_vectors": tile.vectors,
            "tile_panels": 1,
            **tasks,
            "decode_ahead": int(rows > tile.rows and _dot(problem) is not NIBBLE_PRODUCT),
            "prefetch": 1,
            "threaded": int(machine.is_threaded and not is_small),
            "share_rounding": int(machine.is_threaded and rows > 1),
            "unroll": 1,
            "depth_block": 0,
        }

    def versions(self, problem: Problem) -> Sequence[Version]:
        """Gives one row a tile of any width, since the packed weights do not depend on that."""
        sizes = self.sizes(problem)
        one = Version(sizes.rows, 1, self._decisions(problem, replace(sizes, rows=1)))
        return [one, *super().versions(problem)[1:]] if sizes.may_have_one_row else ()

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        space = dict(super().space(problem, size))
        del space["unroll"], space["depth_block"], space["tile_panels"]
        return {**space, "share_rounding": space["threaded"]}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine, form, dot = Machine.of(problem.target), _format(problem), _dot(problem)
        lanes = machine.lanes(FLOAT32)
        _, packed, *parameters = expression.anchors[0].operands
        panels = Layout.plain(2).blocked(0, lanes)
        step.precompute(s, packed.name, str(panels.blocked(1, WORD)))
        for parameter in dict.fromkeys(parameters):
            step.precompute(s, parameter.name, str(panels))
        inline_all_but(s, [STEPS, BYTES, OFFSETS, CODES])

        panel, tiles, *_ = self.tile_result(s, expression, problem, decisions, lanes)
        last = accumulate_tile(s, SUMS, tiles, lanes, 1)
        chunk = s.nest(SUMS).reduce_roots[0]
        step.unroll(s, last)
        words = accumulate_tile(s, DOTS, last, lanes, 1, dot)
        step.unroll(s, words)

        ahead = decisions["decode_ahead"]
        vector = _unpack(s, panel if ahead else chunk, decisions["tile_vectors"], lanes)
        if not ahead:
            step.store_at(s, CODES, scope="local")
        distance, vectors = decisions["prefetch"], decisions["tile_vectors"]
        chunks = distance * parts(_PREFETCH_BYTES, vectors * lanes * form.chunk // form.planes)
        for tensor in dict.fromkeys((packed, *parameters)) if distance else ():
            if ahead:
                at, lines = (chunk, 1) if tensor is packed else (tiles, 4)
                step.prefetch(s, tensor.name, panel, at, distance, lines=lines)
            elif tensor is packed or vectors == 1:
                loop = vector if tensor is packed else chunk
                step.prefetch(s, tensor.name, loop, loop, chunks)
            else:  # Each vector's scales are too short a stream, so the next tile's come whole.
                step.prefetch(s, tensor.name, panel, chunk, distance, lines=4)
        _round_rows(s, lanes, bool(decisions["share_rounding"]))


def _format(problem: Problem) -> BlockFormat:
    return BlockFormat(**problem.anchors[0].attributes)


def _dot(problem: Problem) -> DotProduct:
    dot = byte_product(problem.target, _format(problem).bits)
    assert dot
    return dot


def _tile(machine: Machine, dot: DotProduct, vectors: int) -> Tile:
    """Returns a tile whose integer and float sums both fit in the registers."""
    if dot is NIBBLE_PRODUCT:  # It keeps a whole chunk of weights, and one row's integer sums.
        return Tile(4 if machine.registers <= 16 else 8, 1)
    if machine.registers <= 16:
        return Tile(3, min(vectors, 2))
    # The squarer tile loads less, but a ragged last panel would double the code.
    return Tile(4, 3) if vectors % 3 == 0 else Tile(6, min(vectors, 2))


def _streams(machine: Machine, vectors: int, vector_bytes: int) -> int:
    """Chooses how many vectors of columns one row reads at once, each a stream from memory."""

    def cycles(streams: int, cores: int) -> float:
        each = vector_bytes / MEMORY_BYTES_PER_CYCLE * (1 + _LONE_STREAM / streams)
        return finish_cycles(parts(vectors, streams), streams * each, vectors * each, cores)

    most = min(vectors, _MOST_STREAMS, machine.registers // 4)
    return fastest(machine, range(most, 0, -1), cycles)


def _unpack(s: Schedule, loop: str, vectors: int, lanes: int) -> str:
    """Unpacks the codes that an iteration of `loop` reads. Returns the loop over its vectors."""
    width = vectors * lanes
    step.compute_at(s, CODES, loop)
    step.transform_layout(s, CODES, str(Layout.plain(3).blocked(0, width).blocked(2, WORD)))
    column, chunk, term = s.nest(CODES).loops
    vector, lane = step.split(s, column, lanes)
    word, byte = step.split(s, term, WORD)
    arrange(s, CODES, [chunk, vector, word, lane, byte])
    step.unroll(s, word)
    step.unroll(s, vector)
    step.vectorise(s, step.fuse(s, [lane, byte]))
    return vector


def _round_rows(s: Schedule, lanes: int, is_shared: bool) -> None:
    """Rounds every row before the product, in passes for the steps, the bytes and the offsets."""
    for name, reduction in ((STEPS, PEAKS), (BYTES, None), (OFFSETS, TOTALS)):
        row, chunk, turn, *terms = s.nest(name).loops
        if is_shared:
            rows = parts(TASK_CYCLES // 4, high(s.tensor(name).shape[1]) * _CHUNK_CYCLES)
            step.parallel(s, step.split(s, row, rows)[0])
        step.unroll(s, turn)
        if reduction:
            step.compute_at(s, reduction, chunk)
            step.store_at(s, reduction, scope="local")
            step.vectorise(s, s.nest(reduction).reduce_roots[0])
        else:
            vector, lane = step.split(s, terms[0], max(lanes, 16))
            step.unroll(s, vector)
            step.vectorise(s, lane)

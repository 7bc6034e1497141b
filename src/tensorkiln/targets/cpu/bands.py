"""Computes a depthwise convolution and the 1x1 convolutions beside it, a band of rows at a time.

What passes between them stays in the cache. The price is the rows that neighbouring bands of the
depthwise window share, which a 1x1 before it computes twice.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from tensorkiln import schedule as step
from tensorkiln.base.target import Target
from tensorkiln.codegen.vector_math import FLOAT32_FUNCTIONS
from tensorkiln.graph.chain import Chain
from tensorkiln.graph.encoding import is_encoded_constant
from tensorkiln.graph.ir import Node, Value
from tensorkiln.graph.operator import Compute, Kind
from tensorkiln.graph.workload import Expression, Step
from tensorkiln.ir.index import Index, Shape, low, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor, compute, reduce
from tensorkiln.ops import window
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Footprints, Sizer
from tensorkiln.targets.common.constants import pack_constant
from tensorkiln.targets.common.extents import parts, typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.products import has_work
from tensorkiln.targets.common.stages import arrange, inline_all_but
from tensorkiln.targets.cpu import spaces
from tensorkiln.targets.cpu.channels import scatter_cycles, stage_channels_last
from tensorkiln.targets.cpu.images import planned_size
from tensorkiln.targets.cpu.machine import Machine, Tile, even_size
from tensorkiln.targets.cpu.rounded_steps import pair_product
from tensorkiln.targets.cpu.sharing import fastest, finish_cycles, smaller_blocks
from tensorkiln.targets.cpu.stencil import accumulate_window, staged, tile_pixels
from tensorkiln.targets.cpu.tiles import accumulate_tile, reduction_unroll, store_tile


def _is_pointwise(conv: Step) -> bool:
    return conv.attributes["groups"] == 1 and conv.operands[1].shape[2:] == (1, 1)


def _role_of(conv: Node) -> str | None:
    shape, attributes = conv.inputs[1].shape, conv.attributes
    if len(shape) != 4:
        return None
    if shape[2:] == (1, 1) and attributes["groups"] == 1:
        is_dense = set(attributes["before"] + attributes["after"]) == {0}
        return "pointwise" if is_dense and attributes["strides"] == (1, 1) else None
    return "depthwise" if shape[:2] == (attributes["groups"], 1) else None


def _have_their_roles(convs: Mapping[str, Node]) -> bool:
    return all(_role_of(conv) == _ROLES[name] for name, conv in convs.items())


_WIDE = 64
_STARTING_ROWS = 0.25
"""A band starts with nothing in the cache, which costs about as much as this many of its rows."""
_SAVED_CYCLES = 0.6
"""What is gained for each element that stays in the cache between two convolutions."""
_FUNCTION_TERMS = 24
"""An exponential or its like takes as long as this many terms of a product."""
_ROLES = {"expand": "pointwise", "depthwise": "depthwise", "project": "pointwise"}
_CHAINS = [
    Chain(dict.fromkeys(names, "conv"), _have_their_roles)
    for names in (_ROLES, ("expand", "depthwise"), ("depthwise", "project"))
]


def _convs(problem: Problem, expression: Expression | None = None) -> dict[str, Step]:
    found = (chain.parts_of(problem.workload, expression) for chain in _CHAINS)
    return next(filter(None, found), {})


def _planned(problem: Problem, extent: Index) -> int:
    return planned_size(extent, problem.anchors[0].results[0].shape)


def _terms(problem: Problem, conv: Step) -> int:
    return _planned(problem, product(conv.results[0].shape + conv.operands[1].shape[1:]))


def _shared_rows(taps: Shape, *, groups: int, **attributes: Any) -> float:
    """Counts the rows that a band's window shares with the next band's, in rows of its result."""
    own = window.Window(taps[2:], **attributes)
    span, stride = typical(own.spans[0]), own.strides[0]
    return max(span - stride, 0) / stride


def _most_rows(machine: Machine, source: Shape, element_bytes: int, height: int) -> int:
    """Gives the height of the bands whose part of the depthwise operand fits in the cache."""
    row_bytes = planned_size(product(source[1:]), source) * element_bytes // height
    return even_size(height, max(machine.block_bytes // max(row_bytes, 1), 2))


def _repeated_cycles(machine: Machine, expand: Node, depthwise: Node) -> float:
    """Estimates what computing the shared rows twice adds to each element that `expand` gives."""
    (source, taps, *_), shape = depthwise.inputs, depthwise.outputs[0].shape
    height = max(planned_size(shape[2], shape), 1)
    rows = min(_most_rows(machine, source.shape, source.dtype.size, height), parts(height, 2))
    repeated = (parts(height, rows) - 1) * _shared_rows(taps.shape, **depthwise.attributes) / height
    terms = typical(expand.inputs[1].shape[1]) + _FUNCTION_TERMS * _has_function(source)
    return repeated * terms / (machine.lanes(source.dtype) * machine.fma_ports)


def _has_function(value: Value) -> bool:
    """Says whether the elementwise work that gives this value includes a long function."""
    waiting, seen = [value], {value}
    while waiting:
        node = waiting.pop().node
        if node and node.op.kind is Kind.ELEMENTWISE:
            if node.op.name in FLOAT32_FUNCTIONS:
                return True
            waiting += [x for x in node.inputs if x not in seen]
            seen.update(node.inputs)
    return False


def _sums(x: Tensor, w: Tensor, **attributes: Any) -> Any:
    if attributes["groups"] != 1 or w.shape[2:] != (1, 1):
        return window.conv.compute(x, w, **attributes)
    sums = reduce(
        "sums",
        (x.shape[0], *x.shape[2:], w.shape[0]),
        (x.shape[1],),
        lambda i, k: x[i[0], k[0], i[1], i[2]] * w[i[3], k[0], 0, 0],
    )
    shape = (x.shape[0], w.shape[0], *x.shape[2:])
    return compute("conv", shape, lambda i: sums[i[0], i[2], i[3], i[1]])


class Bands(Algorithm):
    name = "bands"

    def patterns(self, target: Target) -> list[Chain]:
        """Offers chains of convolutions, only where what passes between would leave the cache."""
        machine, cache_bytes = Machine.of(target), target.cpu.l2_bytes * target.cores // 2

        def pays(convs: Mapping[str, Node]) -> bool:
            _, *between = (conv.inputs[0].type for conv in convs.values())
            is_large = all(planned_size(x.bytes, x.shape) >= cache_bytes for x in between)
            weights = (conv.inputs[1] for conv in convs.values())
            # A band multiplies in float32, which costs a wide layer more than the cache saves.
            ends = (conv for name, conv in convs.items() if name != "depthwise")
            if (
                target.is_fast
                and pair_product(target)
                and any(low(min(x.inputs[1].shape[:2], key=low)) >= _WIDE for x in ends)
            ):
                return False
            expand, depthwise = convs.get("expand"), convs["depthwise"]
            if expand and _repeated_cycles(machine, expand, depthwise) > _SAVED_CYCLES:
                return False
            return is_large and all(w.data is not None or is_encoded_constant(w) for w in weights)

        return [chain.where(pays) for chain in _CHAINS]

    def applies(self, problem: Problem) -> bool:
        return bool(_convs(problem)) and has_work(problem)

    def natural_layout(self, problem: Problem) -> Layout:
        return Layout.channels_last(4)

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        return {"conv": staged(_sums)}

    def estimate(self, problem: Problem) -> float:
        terms = sum(_terms(problem, conv) for conv in problem.anchors)
        lanes = Machine.of(problem.target).lanes(problem.anchors[0].results[0].dtype)
        return terms / lanes + scatter_cycles(problem, 1)

    def default_decisions(self, problem: Problem) -> Decisions:
        machine, decisions = Machine.of(problem.target), dict[str, int]()
        for number, conv in enumerate(problem.anchors):
            result = conv.results[0]
            channels, width = typical(result.shape[1]), result.shape[3]
            if _is_pointwise(conv):
                tile = machine.best_tile(width, parts(channels, machine.lanes(result.dtype)), 14)
                decisions |= {f"pixels{number}": tile.rows, f"vectors{number}": tile.vectors}
                decisions[f"unroll{number}"] = reduction_unroll(conv.operands[1].shape[1], tile)
            else:
                decisions[f"pixels{number}"] = tile_pixels(width)
        images, _, height, _ = (_planned(problem, n) for n in problem.anchors[-1].results[0].shape)
        convs, extra_rows = _convs(problem), _STARTING_ROWS
        source, taps, *_ = convs["depthwise"].operands
        rows = _most_rows(machine, source.shape, source.dtype.size, height)
        each = self.estimate(problem) / (images * height)
        if "expand" in convs:
            share = _terms(problem, convs["expand"]) / sum(
                _terms(problem, x) for x in convs.values()
            )
            extra_rows += share * _shared_rows(taps.shape, **convs["depthwise"].attributes)

        def cycles(rows: int, cores: int) -> float:
            count, band = parts(height, rows), (rows + extra_rows) * each
            total = (height + count * extra_rows) * each
            return finish_cycles(images * count, band, images * total, cores)

        options = smaller_blocks(height, rows, machine.most_cores)
        return decisions | {"band_rows": fastest(machine, options, cycles)}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        machine, space = Machine.of(problem.target), dict[str, Sequence[int]]()
        for number, conv in enumerate(problem.anchors):
            result = conv.results[0]
            space[f"pixels{number}"] = spaces.tile_heights(machine, result.shape[3], size)[:16]
            if _is_pointwise(conv):
                vectors = parts(size(result.shape[1]), machine.lanes(result.dtype))
                space[f"vectors{number}"] = spaces.tile_widths(vectors)
                space[f"unroll{number}"] = spaces.unrollings(conv.operands[1].shape[1])
        return space | {
            "band_rows": spaces.block_sizes(size(problem.anchors[-1].results[0].shape[2]))
        }

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        machine, rows = Machine.of(problem.target), decisions["band_rows"]
        images, _, height, _ = map(size, problem.anchors[-1].results[0].shape)
        bands = parts(height, rows)
        found = spaces.task_footprints(machine, images * bands, height / (bands * rows))
        for number, conv in enumerate(problem.anchors):
            result, unroll = conv.results[0], decisions.get(f"unroll{number}", 1)
            tile = Tile(decisions[f"pixels{number}"], decisions.get(f"vectors{number}", 1))
            if not spaces.is_worth_trying(machine, tile, unroll):
                return None
            vectors = parts(size(result.shape[1]), machine.lanes(result.dtype))
            width = size(result.shape[3])
            found |= spaces.tile_footprints(machine, tile, unroll, width, vectors, f"conv{number}_")
            if not _is_pointwise(conv):
                source = conv.operands[0]
                band_bytes = size(product(source.shape[1:])) * source.dtype.size * rows / height
                found["block_l2"] = band_bytes / machine.l2_bytes
        return found

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        machine, convs = Machine.of(problem.target), list(_convs(problem, expression).values())
        lanes = machine.lanes(convs[0].results[0].dtype)
        results = [conv.operands[0].name for conv in convs[1:]] + [expression.outputs[0].name]
        image, reductions = s.readers(convs[0].operands[0])[0].name, []
        for number, conv in enumerate(convs):
            sums = s.nest(conv.results[0].name).inputs[0]
            sums = s.nest(sums.name).inputs[0] if _is_pointwise(conv) else sums
            width = decisions.get(f"vectors{number}", 1) * lanes
            taps = s.nest(sums.name).inputs[1]
            pack_constant(s, taps, Layout.plain(4).blocked(0, width))
            reductions.append(sums.name)
        inline_all_but(s, [image, *results])
        stage_channels_last(s, machine, image)

        task = row = ""
        for number in reversed(range(len(convs))):
            name = results[number]
            batch, channels, rows, pixels = s.nest(name).loops
            tiles, pixel = step.split(s, pixels, decisions[f"pixels{number}"], "peel")
            if task:
                # A depthwise row goes straight into the next product, from the first-level cache.
                step.compute_at(s, name, task if _is_pointwise(convs[number]) else row)
                step.transform_layout(s, name, str(Layout.channels_last(4)))
                arrange(s, name, [rows, channels, tiles, pixel])
            else:
                band, row = step.split(s, rows, decisions["band_rows"])
                arrange(s, name, [batch, band, row, channels, tiles, pixel])
                task = step.fuse(s, [batch, band])
            if _is_pointwise(convs[number]):
                panel, column = step.split(
                    s, channels, decisions[f"vectors{number}"] * lanes, "peel"
                )
                arrange(s, name, [tiles, panel, pixel, column])
                store_tile(s, pixel, column, lanes)
                accumulate_tile(s, reductions[number], panel, lanes, decisions[f"unroll{number}"])
            else:
                vectors, lane = step.split(s, channels, lanes)
                arrange(s, name, [tiles, vectors, pixel, lane])
                step.partition(s, tiles)
                step.unroll(s, pixel)
                step.vectorise(s, lane)
                accumulate_window(s, reductions[number], vectors, lanes)
        if machine.is_threaded:
            step.parallel(s, task)

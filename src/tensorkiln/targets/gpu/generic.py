"""Schedules any kernel at all: elementwise work, and reductions with what surrounds them.

A row that is reduced gets a block, whose threads share its terms, so a softmax or a normalisation
is one launch. Short or strided reductions stay within a thread.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tensorkiln import schedule as step
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Index, low, product
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import LOCAL
from tensorkiln.schedule import Nest, Schedule
from tensorkiln.targets.common.algorithm import Algorithm, Decisions, Sizer
from tensorkiln.targets.common.extents import typical
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.common.stages import (
    Family,
    arrange,
    family,
    inline_cheap_stages,
    is_repeated,
    memory_order,
    reduces_along_memory,
    work_stage,
)
from tensorkiln.targets.gpu.codegen.dialects import VECTOR
from tensorkiln.targets.gpu.instructions import LANES
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.steps import (
    bind_blocks,
    can_shuffle,
    cooperate,
    reduce_across_threads,
    reduce_by_shuffles,
)
from tensorkiln.targets.gpu.vocabulary import SHARED, SPREAD, THREAD_X, WARP

_UNTILED_SLOWDOWN = 100
"""Makes it the last resort for an anchor operator."""
_BLOCK_WORK = 1 << 14
"""One block gets through this many terms in about the time of a launch."""
_ENOUGH_BLOCKS = 16
_ENOUGH_THREADS = 1 << 14
_PARTS = 4096
_MOST_REPEATS = 4
_TERMS_OF_A_LANE, _MOST_TERMS_OF_A_LANE = 8, 32
"""A warp takes a row by itself if its lanes get the first, or the second when rows are many."""
_MOST_PRIVATE, _MOST_SHARED = 32, 64
"""Elements of one stage. Larger ones go to the workspace."""


def block_sizes(gpu: Gpu) -> list[int]:
    return [size for size in (32, 64, 128, 256, 512, 1024) if size <= gpu.max_threads]


def inherited_layout(problem: Problem) -> Layout | None:
    """Returns channels-last for a result that is computed from such an image."""
    expression = problem.workload.reference
    shape, operands = (
        expression.outputs[0].shape,
        zip(expression.inputs, problem.input_layouts, strict=True),
    )
    if len(shape) < 3:
        return None
    last = Layout.channels_last(len(shape))
    images = [
        x.shape for x, layout in operands if layout == last and not last.is_row_major(x.shape)
    ]
    moves_axes = any(each.op.name == "transpose" for each in expression.steps)
    return last if images and not moves_axes else None


def layout_penalty(problem: Problem) -> float:
    """Counts a kernel double if its threads read and write along different axes."""
    return 1 if inherited_layout(problem) in (None, problem.output_layouts[0]) else 2


class GpuGeneric(Algorithm):
    name = "gpu_generic"

    def applies(self, problem: Problem) -> bool:
        return True

    def estimate(self, problem: Problem) -> float:
        size = typical(product(problem.workload.reference.outputs[0].shape))
        return size * (_UNTILED_SLOWDOWN if problem.anchors else 1) * layout_penalty(problem)

    def natural_layout(self, problem: Problem) -> Layout | None:
        return inherited_layout(problem)

    def default_decisions(self, problem: Problem) -> Decisions:
        size = typical(product(problem.workload.reference.outputs[0].shape))
        threads = max(size for size in block_sizes(Gpu.of(problem.target)) if size <= 256)
        return {"threads": threads, "vectors": int(size >= VECTOR * _ENOUGH_THREADS)}

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        return {"threads": block_sizes(Gpu.of(problem.target)), "vectors": (0, 1)}

    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        inline_cheap_stages(s)
        for nest in reversed(list(s.nests.values())):
            if nest.name in s.nests and _is_cheaper_again(s, s.nest(nest.name)):
                step.inline(s, nest.name)
        for nest in list(s.nests.values()):
            if nest.reducer:
                _share_among_blocks(s, nest)
        gpu = Gpu.of(problem.target)
        waiting = [nest.name for nest in s.nests.values() if not nest.routine]
        while waiting:
            done = _schedule_family(s, waiting.pop(), waiting, decisions, gpu)
            waiting = [name for name in waiting if name not in done]


def _is_cheaper_again(s: Schedule, nest: Nest) -> bool:
    """Says whether each reader should compute a stage again.

    A GPU computes an element a few times sooner than it stores and loads it.
    """
    readers = s.readers(*nest.outputs)
    if nest.reducer or s.is_output(nest) or any(each.routine for each in (nest, *readers)):
        return False
    reads = [(each, load) for each in readers for load in each.loads if load.tensor in nest.outputs]
    is_once_each = len(reads) == len(readers) <= _MOST_REPEATS
    return is_once_each and not any(is_repeated(*read) for read in reads)


def _terms(nest: Nest) -> Index:
    return product(axis.extent for axis in nest.reduce_axes)


def _share_among_blocks(s: Schedule, nest: Nest) -> None:
    """Has a long reduction to a few results first reduce to many, in a launch of its own."""
    results, terms = product(nest.outputs[0].shape), _terms(nest)
    if isinstance(results, int) and results < _ENOUGH_BLOCKS and typical(terms) > _BLOCK_WORK:
        step.split_reduction(s, step.fuse_reduction(s, nest.name), _PARTS, "inner")


def _is_partial(nest: Nest) -> bool:
    return bool(nest.part_axes)


def _schedule_family(
    s: Schedule, name: str, earlier: list[str], decisions: Decisions, gpu: Gpu
) -> list[str]:
    """Schedules a top-level stage, and returns the earlier stages that it took inside."""
    own_work = work_stage(s, name) if s.nest(name).reducer else None
    head = s.nest(name)
    size = product(head.outputs[0].shape)

    def admits(nest: Nest, axes: set[int]) -> bool:
        if nest.name == own_work:
            return True
        work = product(nest.outputs[0].shape) * _terms(nest) + size
        if not head.axes or _is_partial(nest) or not (axes or isinstance(work, int)):
            return False
        blocks = typical(product(head.axes[axis].extent for axis in axes))
        return blocks >= _ENOUGH_BLOCKS or typical(work) <= 2 * _BLOCK_WORK * blocks

    found = family(s, head, [*earlier, own_work] if own_work else earlier, admits)
    if not found.members:
        map_elements(s, name, decisions["threads"], bool(decisions["vectors"]))
    elif not _is_by_blocks(s, head, found):
        _row_per_thread(s, head, found, decisions["threads"])
    elif gpu.has_warps and _is_by_warps(s, head, found):
        _row_per_warp(s, head, found, decisions["threads"])
    else:
        _row_per_block(s, head, found, decisions["threads"], gpu)
    return list(found.members)


def one_per_thread(s: Schedule, loops: Sequence[str], threads: int) -> str:
    """Gives each iteration of adjacent loops a thread, and returns the threads' loop."""
    blocks, thread = step.split(s, step.fuse(s, loops), threads)
    bind_blocks(s, [blocks])
    step.annotate(s, thread, THREAD_X.name)
    return thread


def map_elements(s: Schedule, name: str, threads: int, vectors: bool = False) -> None:
    """Schedules a top-level stage that has no reduction."""
    nest = s.nest(name)
    if not (order := memory_order(s, nest)):
        return
    loops = [nest.spatial_roots[axis] for axis in order]
    arrange(s, name, loops)
    if vectors and nest.axes[order[-1]].extent % VECTOR == 0:
        loops[-1], lane = step.split(s, loops[-1], VECTOR)
        step.vectorise(s, lane)
    one_per_thread(s, loops, threads)


def _row_length(head: Nest, found: Family) -> int:
    return typical(product(x.extent for n, x in enumerate(head.axes) if n not in found.shared))


def _is_by_blocks(s: Schedule, head: Nest, found: Family) -> bool:
    if _is_partial(head):
        return False
    few_rows = typical(product(head.axes[axis].extent for axis in found.shared)) < _ENOUGH_THREADS
    for member in map(s.nest, found.members):
        is_long = member.reducer and typical(_terms(member)) >= LANES
        if is_long and (few_rows or reduces_along_memory(s, member)):
            return True
    if not found.shared:
        return True
    is_across = memory_order(s, head)[-1] not in found.shared
    return _row_length(head, found) >= LANES and (few_rows or is_across)


def _longest_row(s: Schedule, head: Nest, found: Family) -> int:
    return max(_row_length(head, found), *(typical(_terms(s.nest(x))) for x in found.members))


def _is_by_warps(s: Schedule, head: Nest, found: Family) -> bool:
    """Says whether rows are short enough for a warp each, and need only a few numbers kept."""
    rows = typical(product(head.axes[axis].extent for axis in found.shared))
    most = _MOST_TERMS_OF_A_LANE if rows * LANES >= _ENOUGH_THREADS else _TERMS_OF_A_LANE
    members = [(s.nest(name), product(extents)) for name, extents in found.members.items()]
    return (
        bool(found.shared)
        and _longest_row(s, head, found) <= most * LANES
        and all(size == 1 and (not x.reducer or can_shuffle(x)) for x, size in members)
    )


def _loops_of(s: Schedule, head: Nest, found: Family) -> tuple[list[str], list[str]]:
    """Orders and returns the loops over rows, and those within one."""
    order = memory_order(s, head)
    outer = [head.spatial_roots[axis] for axis in order if axis in found.shared]
    inner = [head.spatial_roots[axis] for axis in order if axis not in found.shared]
    arrange(s, head.name, outer + inner)
    return outer, inner


def _row_per_thread(s: Schedule, head: Nest, found: Family, threads: int) -> None:
    thread = one_per_thread(s, _loops_of(s, head, found)[0], threads)
    for member, extents in found.members.items():
        step.compute_at(s, member, thread)
        if isinstance(size := product(extents), int) and size <= _MOST_PRIVATE:
            step.store_at(s, member, scope=LOCAL.name)


def _row_per_warp(s: Schedule, head: Nest, found: Family, threads: int) -> None:
    outer, inner = _loops_of(s, head, found)
    blocks, warp = step.split(s, step.fuse(s, outer), max(threads // 2 // LANES, 1))
    bind_blocks(s, [blocks])
    step.annotate(s, warp, WARP.name)
    if inner:
        cooperate(s, inner, LANES)
    for member in found.members:
        if s.nest(member).reducer:
            reduce_by_shuffles(s, member, warp, LANES)
        else:
            step.compute_at(s, member, warp)
            step.store_at(s, member, scope=SPREAD.name)


def _row_per_block(s: Schedule, head: Nest, found: Family, most_threads: int, gpu: Gpu) -> None:
    threads = max(min(1 << (_longest_row(s, head, found) // 2).bit_length(), most_threads), LANES)
    outer, inner = _loops_of(s, head, found)
    if outer:
        block = step.fuse(s, outer)
    elif len(inner) < len(head.axes):
        block = s.nest(head.name).loops[0]
    else:
        block, inner[0] = step.split(s, inner[0], typical(product(head.outputs[0].shape)))
    bind_blocks(s, [block])
    if inner:
        cooperate(s, inner, threads)
    for member, extents in found.members.items():
        nest, size = s.nest(member), product(extents)
        if nest.reducer and size == 1:
            # Shuffles need every lane of every warp to have a term.
            is_shuffled = gpu.has_warps and can_shuffle(nest) and low(_terms(nest)) >= threads
            (reduce_by_shuffles if is_shuffled else reduce_across_threads)(
                s, member, block, threads
            )
            continue
        step.compute_at(s, member, block)
        if size == 1 and gpu.has_warps:  # Each thread works it out sooner than it could wait.
            step.store_at(s, member, scope=SPREAD.name)
        elif isinstance(size, int) and size <= _MOST_SHARED:
            step.store_at(s, member, scope=SHARED.name)
        if size != 1:
            cooperate(s, nest.spatial_roots, threads)

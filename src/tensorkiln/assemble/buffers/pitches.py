"""Tells each kernel the pitches of its operands, without multiplying the kernels."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.graph.ir import Node, Value
from tensorkiln.ir.index import LIMIT, Index, high, symbol
from tensorkiln.ir.layout import Pitches


def specialise_pitches(plan: BufferPlan) -> None:
    """Puts the pitches into the plan's requests.

    A fixed pitch is compiled in. One that depends on open sizes is an argument of the kernel. So is
    the pitch of an anchor kernel's result, where its launches differ in nothing else: it plays no
    part in the inner loops, and a second kernel would take long to compile.
    """
    alike: dict[tuple[KernelRequest, tuple[Pitches, ...]], list[Node]] = defaultdict(list)
    for node, request in plan.requests.items():
        operands = plan.remainders.get(node, node).inputs
        alike[request, tuple(plan.location(x).pitches for x in operands)].append(node)
    for (request, read), nodes in alike.items():
        results = [plan.remainders.get(node, node).outputs for node in nodes]
        rows = [_row_pitch(plan, each) for each in results]
        lengths = [row for row in rows if row]
        is_shared = request.problem.anchors and all(rows) and len(set(lengths)) > 1
        for node, written, row in zip(nodes, results, rows, strict=True):
            sizes: list[Index] = []
            pitches = [_declared(each, sizes) for each in read]
            if is_shared and row:
                unit = math.gcd(*lengths)  # A kernel can still tell that its vectors are aligned.
                count = symbol(f"p{len(sizes)}", min(lengths) // unit, max(lengths) // unit)
                pitches.append(((written[0].type.layout.order[-1], unit * count),))
                sizes.append(row // unit)
            else:
                pitches += (_declared(plan.location(x).pitches, sizes) for x in written)
            if any(pitches):
                problem = replace(request.problem, pitches=tuple(pitches))
                plan.requests[node] = replace(request, problem=problem)
                plan.pitch_sizes[node] = tuple(sizes)


def _row_pitch(plan: BufferPlan, results: tuple[Value, ...]) -> int | None:
    """Returns the fixed pitch of a lone result's innermost axis, if it has gaps nowhere else."""
    if len(results) != 1 or not results[0].rank:
        return None
    (result,) = results
    axis, pitches = result.type.layout.order[-1], dict(plan.location(result).pitches)
    pitch = pitches.pop(axis, result.shape[axis])
    return pitch if isinstance(pitch, int) and not pitches else None


def _declared(pitches: Pitches, sizes: list[Index]) -> Pitches:
    """Names each open pitch with a symbol of the kernel's, and adds its value to `sizes`."""
    declared = []
    for axis, pitch in pitches:
        if not isinstance(pitch, int):
            sizes.append(pitch)
            pitch = symbol(f"p{len(sizes) - 1}", 0, min(high(pitch), LIMIT))
        declared.append((axis, pitch))
    return tuple(declared)

"""Converts Scan to a loop over the slices of its inputs."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_length, expect_one_of, expect_rank
from tensorkiln.frontend.control import Iteration, add_loop, single
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.sequences import stack
from tensorkiln.frontend.subgraph import Subgraph, tensors
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.index import Index


@converter("Scan")
def scan_8(
    b: OnnxBuilder,
    lengths: Value | None,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> list[Value]:
    """Converts Scan of opset 8, where every operand and result has a batch axis in front."""
    states = len(operands) - num_scan_inputs
    if num_scan_inputs < 1 or states < 0:
        raise ModelError(f"num_scan_inputs cannot be {num_scan_inputs} for its inputs")
    for position, operand in enumerate(operands):
        expect_rank(operand, "an input", 1 + (position >= states), or_more=True)
    if lengths:
        expect_rank(lengths, "sequence_lens", 1)
    wanted, longest = b.wanted_results, _common_length(b, [x.shape[1] for x in operands[states:]])

    def step(inner: OnnxBuilder, number: Index, carried: Sequence[Value]) -> Iteration:
        inner.wanted_results = wanted
        rows = [slice_at(inner, inner.capture(x), 0, number) for x in operands]
        length = longest
        if lengths:
            own = slice_at(inner, inner.capture(lengths), 0, number)
            (length,) = inner.integers(own, "sequence_lens", least=0)
            inner.require(at_least(longest, length, "sequence_lens cannot hold ", length))
        rows[states:] = [inner.slice(x, {0: (0, 1, length)}) for x in rows[states:]]
        results = scan(
            inner,
            *rows,
            body=body,
            num_scan_inputs=num_scan_inputs,
            scan_input_directions=directions,
        )
        results[states:] = [_zero_extended(inner, y, longest) for y in results[states:]]
        return Iteration(collected=list(map(single, results)))

    batch = _common_length(b, [x.shape[0] for x in (*operands, lengths) if x])
    return [stack(b, each) for each in add_loop(b, batch, (), step)[1]]


def _zero_extended(b: OnnxBuilder, x: Value, length: Index) -> Value:
    if x.shape[0] == length:
        return x
    after = (length - x.shape[0], *[0] * (x.rank - 1))
    return b.apply("pad", x, b.constant(0, x.dtype), before=(0,) * x.rank, after=after)


@converter("Scan", since=9)
def scan(
    b: OnnxBuilder,
    *operands: Value,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    states = len(operands) - num_scan_inputs
    outputs = len(b.wanted_results) - states
    if num_scan_inputs < 1 or states < 0 or outputs < 0:
        raise ModelError(f"num_scan_inputs cannot be {num_scan_inputs} for its inputs and outputs")
    body.expect(len(operands), states + outputs)
    scanned = operands[states:]
    given_axes = _one_each(scan_input_axes, "scan_input_axes", num_scan_inputs)
    axes = [axis_of(axis, x.rank) for axis, x in zip(given_axes, scanned, strict=True)]
    backwards = _directions(scan_input_directions, "scan_input_directions", num_scan_inputs)
    output_axes = _one_each(scan_output_axes, "scan_output_axes", outputs)
    prepended = _directions(scan_output_directions, "scan_output_directions", outputs)
    length = _common_length(b, [x.shape[axis] for x, axis in zip(scanned, axes, strict=True)])

    def step(inner: OnnxBuilder, number: Index, carried: Sequence[Value]) -> Iteration:
        slices = [
            slice_at(inner, inner.capture(x), axis, length - 1 - number if reverse else number)
            for x, axis, reverse in zip(scanned, axes, backwards, strict=True)
        ]
        results = tensors(inner, body.build(inner, [*carried, *slices]), "an output of the body")
        return Iteration(results[:states], list(map(single, results[states:])))

    results, collected = add_loop(b, length, operands[:states], step)
    for each, given, reverse in zip(collected, output_axes, prepended, strict=True):
        axis = axis_of(given, len(each.shape) + 1)
        stacked = stack(b, each, axis)
        results.append(flipped(b, stacked, axis) if reverse else stacked)
    return results


def _one_each(values: Sequence[int], what: str, count: int) -> Sequence[int]:
    expect_length(values := values or (0,) * count, what, count)
    return values


def _directions(values: Sequence[int], what: str, count: int) -> Sequence[int]:
    for value in values:
        expect_one_of(value, f"each of {what}", 0, 1)
    return _one_each(values, what, count)


def _common_length(b: OnnxBuilder, lengths: Sequence[Index]) -> Index:
    for other in lengths[1:]:
        b.require(equal(lengths[0], other, "its inputs have lengths ", lengths[0], " and ", other))
    return lengths[0]


def slice_at(b: OnnxBuilder, x: Value, axis: int, position: Index) -> Value:
    """Returns `x` at one position of an axis, without that axis.

    The position must be in range wherever this runs.
    """
    if x.shape[axis] == 0:
        return b.full(0, x.shape[:axis] + x.shape[axis + 1 :], x.dtype)
    return b.without_axes(b.slice(x, {axis: (position, 1, 1)}), [axis])


def flipped(b: OnnxBuilder, x: Value, axis: int) -> Value:
    extent = x.shape[axis]
    return x if extent in (0, 1) else b.slice(x, {axis: (extent - 1, -1, extent)})

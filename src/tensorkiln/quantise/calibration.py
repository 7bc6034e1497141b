"""Turns the calibration data into feeds, and measures what it shows of each tensor."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InputError
from tensorkiln.graph.ir import Graph, Value, without_dead_nodes
from tensorkiln.runtime.manifest import TensorSpec
from tensorkiln.runtime.signature import Signature

Feeds: TypeAlias = dict[str, Array]
Compile: TypeAlias = Callable[[Graph], Callable[[Feeds], Sequence[Array]]]

LOWEST, HIGHEST = -128, 127
_CANDIDATES = 6
"""From the exponent that clips nothing, this many are tried."""
_MOST_EXPONENT = 60


def calibration_feeds(given: Any, inputs: Sequence[TensorSpec]) -> list[Feeds]:
    """Makes checked feeds from a list of them, or from one dict of arrays that hold all samples."""
    if isinstance(given, str | bytes) or not isinstance(given, Iterable):
        raise InputError(f"calibration is a list of dicts of inputs, not {type(given).__name__}.")
    signature, names = Signature(inputs), [spec.name for spec in inputs]
    try:
        if isinstance(given, Mapping):
            signature.check_names(given)
            parts = [_parts(spec, np.asarray(given[spec.name])) for spec in inputs]
            if len(set(map(len, parts))) > 1:
                raise InputError("The inputs have different numbers of samples.")
            given = (dict(zip(names, each, strict=True)) for each in zip(*parts, strict=True))
        feeds = [dict(zip(names, signature.bind(each)[0], strict=True)) for each in given]
    except InputError as error:
        raise InputError(f"In the calibration data: {error}") from None
    if not feeds:
        raise InputError("The calibration data has no samples.")
    return feeds


def _parts(spec: TensorSpec, array: Array) -> list[Array]:
    """Splits an array into its samples, which lie along a new first axis or along the batch."""
    if array.ndim == len(spec.shape) + 1:
        return [array[n, ...] for n in range(len(array))]
    if array.ndim != len(spec.shape) or not spec.shape:
        return [array]
    batch = spec.shape[0] if isinstance(spec.shape[0], int) and spec.shape[0] else 1
    return [array[start : start + batch] for start in range(0, len(array), batch)]


def observer(
    graph: Graph, values: Iterable[Value], compile: Compile
) -> Callable[[Feeds], dict[Value, Array]]:
    taps = tuple(dict.fromkeys(values))
    names = tuple(map(str, range(len(taps))))
    run = compile(without_dead_nodes(Graph(graph.inputs, graph.nodes, taps, names)))
    return lambda feeds: dict(zip(taps, run(feeds), strict=True))


def rounded(values: Array, exponent: Array | int) -> Array:
    """Returns what the values come to as int8 with this exponent."""
    codes = np.clip(np.rint(np.ldexp(values, exponent)), LOWEST, HIGHEST)
    return np.asarray(np.ldexp(codes, -exponent))


def widest_exponent(peak: Array | float) -> Array:
    """Returns the greatest exponent at which nothing is clipped."""
    with np.errstate(divide="ignore", over="ignore"):
        exponent = np.floor(np.log2(np.divide(HIGHEST, peak, dtype=np.float64)))
    return np.asarray(np.clip(exponent, -2 * _MOST_EXPONENT, _MOST_EXPONENT), np.int32)


@dataclass
class Statistics:
    """Holds what calibration shows of one tensor. Means are for each channel."""

    exponent: int
    """The one with the least squared error."""
    mean: Array
    mean_square: Array
    rounded_means: dict[int, Array]


def measure(
    axes: Sequence[tuple[Value, int]], samples: Callable[[], Iterator[Mapping[Value, Array]]]
) -> dict[tuple[Value, int], Statistics]:
    """Measures each tensor, given the axis of its channels. It goes through the samples twice."""
    peaks = dict.fromkeys((value for value, _ in axes), 0.0)
    for number, arrays in enumerate(samples()):
        for value in peaks:
            if not np.isfinite(peak := float(np.abs(arrays[value]).max(initial=0))):
                where = value.node.sources[-1] if value.node else f"the input {value.name!r}"
                raise InputError(f"On calibration sample {number}, {where} is not finite.")
            peaks[value] = max(peaks[value], peak)
    # A tensor that was always zero tells nothing, so it gets the range of a typical one.
    tried = {
        x: int(widest_exponent(peak or 1)) + np.arange(_CANDIDATES) for x, peak in peaks.items()
    }
    sums: dict[tuple[Value, int], Any] = dict.fromkeys(axes, 0.0)
    errors, counts = dict(sums), dict.fromkeys(axes, 0)
    for arrays in samples():
        for value, axis in sums:
            rows = np.moveaxis(arrays[value], axis, 0).reshape(arrays[value].shape[axis], -1)
            versions = [rounded(rows, exponent) for exponent in tried[value].tolist()]
            moments = rows, np.square(rows, dtype=np.float64), *versions
            sums[value, axis] += np.array([x.sum(axis=1, dtype=np.float64) for x in moments])
            errors[value, axis] += np.array(
                [np.square(x - rows, dtype=np.float64).sum() for x in versions]
            )
            counts[value, axis] += rows.shape[1]
    found = {}
    for key, total in sums.items():
        (mean, mean_square, *means), exponents = total / max(counts[key], 1), tried[key[0]].tolist()
        best = exponents[np.argmin(errors[key])]
        found[key] = Statistics(best, mean, mean_square, dict(zip(exponents, means, strict=True)))
    return found

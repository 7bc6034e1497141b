"""Groups a run's tensors into the model's outputs, where some are sequences or optionals."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from tensorkiln.base.dtypes import Array
from tensorkiln.runtime.manifest import Manifest, ResultSpec, TensorSpec

T = TypeVar("T")


def _groups(
    results: Sequence[ResultSpec], items: Sequence[T]
) -> Iterator[tuple[ResultSpec, list[T]]]:
    remaining = iter(items)
    for result in results:
        yield result, [next(remaining) for _ in range(result.tensors)]


def output_specs(manifest: Manifest) -> tuple[TensorSpec, ...]:
    """Describes each of the model's outputs, with one spec for a whole sequence or optional."""
    if not manifest.results:
        return manifest.outputs
    kinds = {"list": "sequence", "packed": "sequence", "none": "optional", "choice": "tensor"}
    return tuple(
        specs[0]
        if result.form == "tensor"
        else TensorSpec(result.name, result.dtype, ("...",), kind=kinds[result.form])
        for result, specs in _groups(manifest.results, manifest.outputs)
    )


def read_by_grouping(manifest: Manifest) -> set[int]:
    """Returns the positions of the tensors that `grouped` needs as arrays on the host."""
    needed = {"packed": 2, "choice": 1}
    groups = _groups(manifest.results, range(len(manifest.outputs)))
    return {position for result, own in groups for position in own[: needed.get(result.form, 0)]}


def grouped(results: Sequence[ResultSpec], tensors: Sequence[Array]) -> list[Any]:
    outputs: list[Any] = []
    for result, own in _groups(results, tensors):
        if result.form == "packed":
            outputs.append(_unpacked(*own))
        elif result.form == "choice":
            outputs.append(own[1 + int(own[0])])
        elif result.form == "list":
            outputs.append(own)
        else:
            outputs.append(own[0] if own else None)
    return outputs


def _unpacked(elements: Array, shapes: Array) -> list[Array]:
    """Cuts the elements into views of these shapes, which do not overlap."""
    start, tensors = 0, []
    for shape in shapes.tolist():
        tensors.append(elements[start : start + math.prod(shape)].reshape(shape))
        start += tensors[-1].size
    return tensors

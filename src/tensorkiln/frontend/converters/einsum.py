"""Converts Einsum to a chain of matrix products from left to right."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.index import Index, product

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: Sequence[str]
    """One for each axis: a letter, or for an ellipsis's axes their distance from its end."""

    def extents(self, labels: Sequence[str]) -> list[Index]:
        return [self.value.shape[self.labels.index(label)] for label in labels]


@converter("Einsum")
def einsum(b: OnnxBuilder, *operands: Value, equation: str) -> Value:
    inputs, output = _parse(equation, operands)
    terms = [_diagonal(b, _Term(x, labels)) for x, labels in zip(operands, inputs, strict=True)]
    terms = _with_equal_extents(b, terms)
    pending = Counter([*output, *(label for term in terms for label in term.labels)])
    result = None
    for term in terms:
        pending -= Counter(term.labels)
        term = _summed(b, term, [*pending, *(result.labels if result else ())])
        result = _contracted(b, result, term, pending) if result else term
    assert result
    return _arranged(b, result, [[label] for label in output])


def _parse(equation: str, operands: Sequence[Value]) -> tuple[list[list[str]], list[str]]:
    left, arrow, right = equation.replace(" ", "").partition("->")
    spellings = left.split(",")
    if len(spellings) != len(operands):
        raise ModelError(f"equation {equation!r} does not have {len(operands)} inputs")
    inputs = []
    for spelling, x in zip(spellings, operands, strict=True):
        inputs.append(_labels(spelling, x.rank - len(spelling.replace("...", ""))))
        if len(inputs[-1]) != x.rank:
            raise ModelError(f"{spelling!r} does not label the axes of shape {list(x.shape)}")
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    output = _labels(right, sum(label.isdigit() for label in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ModelError(
            f"the output of {equation!r} repeats a label, or has one that no input has"
        )
    return inputs, output


def _labels(spelling: str, ellipsis_rank: int) -> list[str]:
    match = _TERM.fullmatch(spelling)
    if not match:
        raise ModelError(f"{spelling!r} in the equation must be letters and at most one ellipsis")
    front, ellipsis, back = match.groups()
    return [*front, *map(str, range(ellipsis_rank if ellipsis else 0, 0, -1)), *back]


def _diagonal(b: OnnxBuilder, term: _Term) -> _Term:
    """Returns the term with no label repeated.

    A diagonal is a strided slice of a flattened square.
    """
    for label, count in Counter(term.labels).items():
        for _ in range(count - 1):
            pair = [axis for axis, own in enumerate(term.labels) if own == label][:2]
            others = [axis for axis in range(term.value.rank) if axis not in pair]
            x = b.transpose(term.value, others + pair)
            *outer, rows, columns = x.shape
            b.require(equal(rows, columns, f"label {label} has sizes ", rows, " and ", columns))
            flat = b.reshape(x, (*outer, rows * rows))
            diagonal = b.slice(flat, {len(outer): (0, rows + 1, rows)})
            term = _Term(diagonal, [*(term.labels[axis] for axis in others), label])
    return term


def _with_equal_extents(b: OnnxBuilder, terms: Sequence[_Term]) -> list[_Term]:
    """Gives each label one size. A term that only broadcasts along a label loses that axis."""
    sizes: dict[str, list[tuple[Index]]] = {}
    for term in terms:
        for label, extent in zip(term.labels, term.value.shape, strict=True):
            sizes.setdefault(label, []).append((extent,))
    common = {label: b.broadcast_shape(shapes)[0] for label, shapes in sizes.items()}
    result = []
    for term in terms:
        axes = zip(term.labels, term.value.shape, strict=True)
        kept = [label for label, extent in axes if extent != 1 or common[label] == 1]
        x = b.reshape(term.value, term.extents(kept))
        result.append(_Term(b.broadcast(x, [common[label] for label in kept]), kept))
    return result


def _summed(b: OnnxBuilder, term: _Term, needed: Collection[str]) -> _Term:
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    value = b.without_axes(b.reduce("add", term.value, axes), axes)
    return _Term(value, [label for label in term.labels if label in needed])


def _arranged(b: OnnxBuilder, term: _Term, groups: Sequence[Sequence[str]]) -> Value:
    """Returns the term with one axis for each group of labels."""
    x = b.transpose(term.value, [term.labels.index(label) for group in groups for label in group])
    return b.reshape(x, [product(term.extents(group)) for group in groups])


def _contracted(b: OnnxBuilder, left: _Term, right: _Term, needed: Collection[str]) -> _Term:
    shared = [label for label in left.labels if label in right.labels]
    batch = [label for label in shared if label in needed]
    inner = [label for label in shared if label not in needed]
    rows = [label for label in left.labels if label not in shared]
    columns = [label for label in right.labels if label not in shared]
    outer = [[label] for label in batch]
    value = b.apply(
        "matmul" if inner else "mul",
        _arranged(b, left, [*outer, rows, inner]),
        _arranged(b, right, [*outer, inner, columns]),
    )
    shape = left.extents(batch + rows) + right.extents(columns)
    return _Term(b.reshape(value, shape), batch + rows + columns)

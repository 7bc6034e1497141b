"""Defines patterns over graphs, which read like the formulas that they find."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

from tensorkiln.graph.ir import Value

Match: TypeAlias = dict[str, Value]


@dataclass(frozen=True)
class Pattern:
    operators: tuple[str, ...] = ()
    """If there are any, the value's producer is one of them, and its inputs match `operands`."""
    operands: tuple[Pattern, ...] = ()
    alternatives: tuple[Pattern, ...] = ()
    name: str | None = None
    """Where the match keeps the value. A name that is used twice matches one value."""
    accepts: Callable[[Value], bool] | None = None
    ignores_operands: bool = False

    def __add__(self, other: Pattern) -> Pattern:
        return op("add", self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return op("sub", self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return op("mul", self, other)

    def __truediv__(self, other: Pattern) -> Pattern:
        return op("div", self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return Pattern(alternatives=(self, other))

    def named(self, name: str) -> Pattern:
        return Pattern(alternatives=(self,), name=name)


def anything(name: str | None = None) -> Pattern:
    return Pattern(name=name)


def constant(name: str | None = None) -> Pattern:
    return Pattern(name=name, accepts=lambda value: value.data is not None)


def scalar_of(value: Value) -> float | int | None:
    """Returns the one element of a constant that has just one."""
    if value.data is None or value.data.size != 1:
        return None
    element: float | int = value.data.item()
    return element


def number(wanted: float, tolerance: float = 0.0) -> Pattern:
    """Matches a constant of one element, within a relative tolerance of `wanted`."""

    def accepts(value: Value) -> bool:
        found = scalar_of(value)
        return found is not None and math.isclose(found, wanted, rel_tol=tolerance)

    return Pattern(accepts=accepts)


def op(names: str, *operands: Pattern) -> Pattern:
    """Matches an operator in `names`, which has spaces between them, with these operands.

    Commutative ones match both ways.
    """
    return Pattern(tuple(names.split()), operands)


def result_of(*names: str) -> Pattern:
    """Matches any of these operators, whatever its operands are and however many."""
    return Pattern(names, ignores_operands=True)


def matches(pattern: Pattern, value: Value, found: Match | None = None) -> Iterator[Match]:
    """Yields each way in which `value` has this form."""
    found = found or {}
    if pattern.accepts and not pattern.accepts(value):
        return
    if pattern.name:
        if found.get(pattern.name, value) is not value:
            return
        found = {**found, pattern.name: value}
    if pattern.alternatives:
        for alternative in pattern.alternatives:
            yield from matches(alternative, value, found)
    elif not pattern.operators:
        yield found
    elif pattern.ignores_operands:
        if value.producer(*pattern.operators):
            yield found
    elif (node := value.producer(*pattern.operators)) and len(node.inputs) == len(pattern.operands):
        yield from _match_all(pattern.operands, node.inputs, found)
        if node.op.commutative:
            yield from _match_all(pattern.operands, node.inputs[::-1], found)


def _match_all(
    patterns: tuple[Pattern, ...], values: tuple[Value, ...], found: Match
) -> Iterator[Match]:
    if not patterns:
        yield found
        return
    for extended in matches(patterns[0], values[0], found):
        yield from _match_all(patterns[1:], values[1:], extended)

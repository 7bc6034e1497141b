"""Defines the interned, immutable terms that indices and scalar expressions are both made of.

Equal terms are one object, so comparing and hashing cost nothing and results can be memoised.
Terms are only made by functions that simplify first, and `rebuild` goes through those again.
"""

from __future__ import annotations

import threading
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, Self, TypeVar, cast

from tensorkiln.base.forking import hold_across_fork

T = TypeVar("T")

NO_VARIABLES: frozenset[Any] = frozenset()
_LEAST_SWEPT = 1 << 16


class _TermTable:
    """Holds each term weakly, by its key. A `WeakValueDictionary` would double a term's cost."""

    def __init__(self) -> None:
        self.references: dict[tuple[Any, ...], weakref.ref[Any]] = {}
        self._sweep_at = _LEAST_SWEPT
        self._adding = hold_across_fork(threading.RLock())

    def add(self, key: tuple[Any, ...], term: T) -> T:
        """Returns the term, or the one that another thread has added since it was looked for."""
        with self._adding:
            reference = weakref.ref(term)
            if (earlier := self.references.setdefault(key, reference)) is not reference:
                if (winner := earlier()) is not None:
                    return cast(T, winner)
                self.references[key] = reference
            if len(self.references) > self._sweep_at:
                self._sweep()
        return term

    def _sweep(self) -> None:
        """Forgets the dead, newest first, as a key keeps its term's operands alive."""
        keys = list(self.references)
        while keys:
            if self.references[key := keys.pop()]() is None:
                del self.references[key]
        self._sweep_at = max(2 * len(self.references), _LEAST_SWEPT)


_interned = _TermTable()


class Term:
    """Represents one interned, immutable node of an index or a scalar expression."""

    __slots__ = ("__weakref__", "operands", "order", "reads", "variables")

    operands: tuple[Any, ...]
    """The terms and plain integers beneath this one."""
    variables: frozenset[Any]
    """The free loop variables and symbols."""
    reads: bool
    """Whether the value depends on memory or has an effect, so that it may not be moved."""
    order: int
    """A structural hash that is the same in every process. It orders the terms of a sum."""

    @classmethod
    def intern(cls, operands: tuple[Any, ...], *fields: Any) -> Self:
        """Returns the one term of this class with these operands and fields, unsimplified."""
        key = (cls, operands, fields)
        reference = _interned.references.get(key)
        term: Self | None = None if reference is None else reference()
        if term is not None:
            return term
        term = object.__new__(cls)
        term.operands = operands
        variables, reads = NO_VARIABLES, False
        orders = [zlib.crc32(cls.__name__.encode()), *map(_order_of, fields)]
        for operand in operands:
            if isinstance(operand, Term):
                if not operand.variables <= variables:
                    variables = variables | operand.variables if variables else operand.variables
                reads = reads or operand.reads
                orders.append(operand.order)
            else:
                orders.append(_order_of(operand))
        term.variables, term.reads, term.order = variables, reads, hash(tuple(orders))
        term._setup(*fields)
        return _interned.add(key, term)

    def _setup(self, *fields: Any) -> None:
        """Stores the fields, and whatever follows from them and the operands."""

    def rebuild(self, operands: tuple[Any, ...]) -> Any:
        """Returns the simplified term of the same kind over other operands."""
        raise NotImplementedError


def _order_of(field: Any) -> int:
    if isinstance(field, Term):
        return field.order
    return _checksum(getattr(field, "name", field))  # A tensor's shape is slow to spell.


@lru_cache(maxsize=1 << 12, typed=True)
def _checksum(field: Any) -> int:
    return zlib.crc32(repr(field).encode())


def variables_of(term: Any) -> frozenset[Any]:
    return term.variables if isinstance(term, Term) else NO_VARIABLES


class Substitution:
    """Replaces variables, all at once. Keep one to share work between related terms."""

    def __init__(self, replacements: Mapping[Any, Any]) -> None:
        self._replaced = frozenset(replacements)
        self._results: dict[Any, Any] = dict(replacements)

    def __call__(self, term: T) -> T:
        if not isinstance(term, Term) or term.variables.isdisjoint(self._replaced):
            return term
        result: T | None = self._results.get(term)
        if result is None:
            result = self._results[term] = term.rebuild(tuple(map(self, term.operands)))
        return result


def substitute(term: T, replacements: Mapping[Any, Any]) -> T:
    return Substitution(replacements)(term)


class Rewriter:
    """Applies `rule` to every term, operands first. The rule returns its argument to keep it."""

    def __init__(self, rule: Callable[[Any], Any]) -> None:
        self._rule = rule
        self._results: dict[Term, Any] = {}

    def __call__(self, term: T) -> T:
        if not isinstance(term, Term):
            return term
        result: T | None = self._results.get(term)
        if result is None:
            operands = tuple(map(self, term.operands))
            rebuilt = term if operands == term.operands else term.rebuild(operands)
            result = self._results[term] = self._rule(rebuilt)
        return result


def walk(roots: Iterable[Any]) -> Iterator[Term]:
    """Yields every distinct term at or beneath the roots, parents first and left to right."""
    seen: set[Term] = set()
    stack = list(roots)[::-1]
    while stack:
        term = stack.pop()
        if isinstance(term, Term) and term not in seen:
            seen.add(term)
            yield term
            stack.extend(reversed(term.operands))

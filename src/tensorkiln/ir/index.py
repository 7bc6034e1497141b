"""Defines symbolic integers: dimensions, loop variables and the index arithmetic over them.

An `Index` is a plain `int` or a `SymInt`. A `SymInt` is always in one form, a sum of products of
atoms, and every variable carries its range, so simplifying needs no context and happens on
construction. `==` compares structure. To compare values, use `tensorkiln.ir.bounds`.

Division and remainder round down, as in Python. A symbolic divisor must be positive wherever the
result is used.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any, TypeAlias

from tensorkiln.ir.node import Term

LIMIT = 1 << 47
"""No symbol or index read from data is larger than this, in either direction."""


class SymInt(Term):
    """Represents an integer that depends on variables and lies between `low` and `high`."""

    __slots__ = ("high", "low")

    low: int
    high: int
    """Constant bounds, both inclusive."""

    def __add__(self, other: Index) -> Index:
        return _linear(((self, 1), (other, 1)), 0) if isinstance(other, Integer) else NotImplemented

    __radd__ = __add__

    def __sub__(self, other: Index) -> Index:
        if not isinstance(other, Integer):
            return NotImplemented
        return _linear(((self, 1), (other, -1)), 0)

    def __rsub__(self, other: int) -> Index:
        return linear(((self, -1), (other, 1)))

    def __neg__(self) -> Index:
        return linear(((self, -1),))

    def __mul__(self, other: Index) -> Index:
        return _multiply(self, other) if isinstance(other, Integer) else NotImplemented

    __rmul__ = __mul__

    def __floordiv__(self, other: Index) -> Index:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: int) -> Index:
        return _divide(other, self)[0]

    def __mod__(self, other: Index) -> Index:
        return _divide(self, other)[1]

    def __rmod__(self, other: int) -> Index:
        return _divide(other, self)[1]

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value until run time")


Integer = (int, SymInt)
Index: TypeAlias = int | SymInt
Shape: TypeAlias = tuple[Index, ...]
Terms: TypeAlias = dict[SymInt, int]


def low(index: Index) -> int:
    return index if isinstance(index, int) else index.low


def high(index: Index) -> int:
    return index if isinstance(index, int) else index.high


class Symbol(SymInt):
    """Represents an integer, usually a dimension, that is bound at run time and stays fixed."""

    __slots__ = ("name",)
    name: str

    def _setup(self, *fields: Any) -> None:
        self.name, self.low, self.high = fields
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name if self.name.isidentifier() else repr(self.name)


def symbol(name: str, least: int = 0, most: int = LIMIT) -> Symbol:
    return Symbol.intern((), name, least, most)


class Var(SymInt):
    """Represents a variable that runs over `range(extent)`."""

    __slots__ = ("depth", "extent", "name")
    name: str
    extent: Index
    depth: int
    """Greater than that of any variable that the extent depends on."""

    def _setup(self, *fields: Any) -> None:
        self.name, self.extent = fields
        self.low, self.high = 0, max(high(self.extent) - 1, 0)
        self.variables = frozenset((self,))
        outer = () if isinstance(self.extent, int) else self.extent.variables
        self.depth = 1 + max((var.depth for var in outer if isinstance(var, Var)), default=0)

    @property
    def value(self) -> Index:
        """Returns the variable, or 0 if it takes no other value."""
        return self if self.high else 0

    def __repr__(self) -> str:
        return self.name


def variable(name: str, extent: Index) -> Var:
    return Var.intern((), name, extent)


class Sum(SymInt):
    """Represents a constant plus multiples of atoms, which are any `SymInt` but a sum."""

    __slots__ = ("constant", "factors")
    factors: tuple[int, ...]
    constant: int

    def _setup(self, *fields: Any) -> None:
        self.factors, self.constant = fields
        least = most = self.constant
        for atom, factor in zip(self.operands, self.factors, strict=True):
            least += factor * (atom.low if factor > 0 else atom.high)
            most += factor * (atom.high if factor > 0 else atom.low)
        self.low, self.high = least, most

    def rebuild(self, operands: tuple[Any, ...]) -> Index:
        return _linear(tuple(zip(operands, self.factors, strict=True)), self.constant)

    def __repr__(self) -> str:
        terms = zip(self.operands, self.factors, strict=True)
        parts = [
            (factor, _operand(atom) if factor != 1 else repr(atom))
            for atom, factor in sorted(terms, key=lambda t: (t[1] < 0, -abs(t[1]), repr(t[0])))
        ]
        parts = [(f, text if abs(f) == 1 else f"{abs(f)}*{text}") for f, text in parts]
        if self.constant:
            parts.insert(
                len(parts) if parts[0][0] > 0 else 0, (self.constant, str(abs(self.constant)))
            )
        text = "".join((" + " if factor > 0 else " - ") + part for factor, part in parts)
        return text[3:] if parts[0][0] > 0 else "-" + text[3:]


class Product(SymInt):
    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        self.low = self.high = 1
        for atom in self.operands:
            corners = [a * b for a in (self.low, self.high) for b in (atom.low, atom.high)]
            self.low, self.high = min(corners), max(corners)

    def rebuild(self, operands: tuple[Any, ...]) -> Index:
        return product(operands)

    def __repr__(self) -> str:
        return "*".join(sorted(map(_operand, self.operands)))


class FloorDiv(SymInt):
    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        dividend, divisor = self.operands
        corners = [
            a // max(b, 1)
            for a in (low(dividend), high(dividend))
            for b in (low(divisor), high(divisor))
        ]
        self.low, self.high = min(corners), max(corners)

    def rebuild(self, operands: tuple[Any, ...]) -> Index:
        return _divide(*operands)[0]

    def __repr__(self) -> str:
        return " // ".join(map(_operand, self.operands))


class Mod(SymInt):
    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        dividend, divisor = self.operands
        self.low, self.high = 0, max(high(divisor) - 1, 0)
        if low(dividend) >= 0:
            self.high = min(self.high, high(dividend))

    def rebuild(self, operands: tuple[Any, ...]) -> Index:
        return _divide(*operands)[1]

    def __repr__(self) -> str:
        return " % ".join(map(_operand, self.operands))


class Extremum(SymInt):
    """Represents the least (`sign` is -1) or greatest (`sign` is 1) of its operands."""

    __slots__ = ("sign",)
    sign: int

    def _setup(self, *fields: Any) -> None:
        (self.sign,) = fields
        pick = max if self.sign > 0 else min
        self.low, self.high = pick(map(low, self.operands)), pick(map(high, self.operands))

    def rebuild(self, operands: tuple[Any, ...]) -> Index:
        return extremum(operands, self.sign)

    def __repr__(self) -> str:
        return f"{'max' if self.sign > 0 else 'min'}({', '.join(sorted(map(repr, self.operands)))})"


def _operand(index: Index) -> str:
    return f"({index})" if isinstance(index, Sum | FloorDiv | Mod | Product) else repr(index)


def _settled(index: SymInt) -> Index:
    return index.low if index.low == index.high else index


def _order(index: Index) -> int:
    return index if isinstance(index, int) else index.order


def terms_of(index: Index) -> tuple[Terms, int]:
    """Returns the multiple of each atom, and the constant."""
    if isinstance(index, int):
        return {}, index
    if isinstance(index, Sum):
        return dict(zip(index.operands, index.factors, strict=True)), index.constant
    return {index: 1}, 0


def split_constant(index: Index) -> tuple[Index, int]:
    """Returns an index without its constant, and the constant."""
    if isinstance(index, int):
        return 0, index
    if isinstance(index, Sum) and index.constant:
        return _without_constant(index.operands, index.factors), index.constant
    return index, 0


@lru_cache(maxsize=1 << 12)
def _without_constant(atoms: tuple[SymInt, ...], factors: tuple[int, ...]) -> Index:
    return _linear(tuple(zip(atoms, factors, strict=True)), 0)


def factors_of(atom: SymInt) -> tuple[SymInt, ...]:
    return atom.operands if isinstance(atom, Product) else (atom,)


def linear(parts: Iterable[tuple[Index, int]], constant: int = 0) -> Index:
    """Returns `constant` plus the sum of each index times its factor."""
    return _linear(tuple(parts), constant)


@lru_cache(maxsize=1 << 16)
def _linear(parts: tuple[tuple[Index, int], ...], constant: int) -> Index:
    """Computes `linear`, sharing the work between unrolled copies that differ only in constants."""
    variable = []
    for part in parts:
        if isinstance(part[0], int):
            constant += part[0] * part[1]
        else:
            variable.append(part)
    if not variable:
        return constant
    if constant or len(variable) < len(parts):
        return _shifted(_linear(tuple(variable), 0), constant)
    terms: Terms = {}
    for index, factor in parts:
        constant += _accumulate(terms, index, factor)
    return _from_terms(terms, constant)


def _shifted(index: Index, by: int) -> Index:
    if isinstance(index, int) or not by:
        return index + by if isinstance(index, int) else index
    if not isinstance(index, Sum):
        return Sum.intern((index,), (1,), by)
    if index.factors == (1,) and index.constant == -by:
        atom: SymInt = index.operands[0]
        return atom
    return Sum.intern(index.operands, index.factors, index.constant + by)


def _accumulate(terms: Terms, index: Index, factor: int) -> int:
    """Adds `index * factor` to `terms`, and returns its constant part."""
    if isinstance(index, int):
        return index * factor
    if isinstance(index, Sum):
        for atom, inner in zip(index.operands, index.factors, strict=True):
            terms[atom] = terms.get(atom, 0) + inner * factor
        return index.constant * factor
    if index.low == index.high:
        return index.low * factor
    terms[index] = terms.get(index, 0) + factor
    return 0


def _from_terms(terms: Terms, constant: int) -> Index:
    atoms = sorted([atom for atom, factor in terms.items() if factor], key=_order_of_atom)
    if not atoms:
        return constant
    if len(atoms) > 1:
        digits = [atom for atom in atoms if type(atom) in _DIGITS and _has_remainder(atom)]
        # From the top digit down: `x % (a*b)`, joined first, would not find `x // a // b`.
        for among_digits in (False, True):
            for atom in digits:
                joined = _join_digits(terms, constant, atom, among_digits)
                if joined is not None:
                    return joined
    elif constant == 0 and terms[atoms[0]] == 1:
        return atoms[0]
    return Sum.intern(tuple(atoms), tuple(map(terms.__getitem__, atoms)), constant)


_DIGITS = (Mod, Product)
_order_of_atom = attrgetter("order")


def _has_remainder(atom: SymInt) -> bool:
    return Mod in map(type, factors_of(atom))


def _join_digits(terms: Terms, constant: int, atom: SymInt, among_digits: bool) -> Index | None:
    """Rewrites `d*(x // d) + x % d` as `x`, which undoes a split of an index into digits."""
    factors = factors_of(atom)
    for position, remainder in enumerate(factors):
        if not isinstance(remainder, Mod):
            continue
        dividend, divisor = remainder.operands
        others = factors[:position] + factors[position + 1 :]
        quotient = dividend // divisor
        # The quotient may itself have been cut down to a digit: (x // d) % m.
        pairs: list[tuple[Any, Index | None]] = [] if among_digits else [(quotient, dividend)]
        for other in terms if among_digits else ():
            for digit in factors_of(other):
                if isinstance(digit, Mod) and digit.operands[0] == quotient:
                    pairs.append((digit, None))
        for upper, whole in pairs:
            wanted, offset = _expanded(upper, divisor, *others, terms[atom])
            if not wanted or any(terms.get(a) != f for a, f in wanted.items()) or atom in wanted:
                continue
            if whole is None:
                whole = dividend % (upper.operands[1] * divisor)
            rest = {a: f for a, f in terms.items() if a is not atom and a not in wanted}
            joined = product((whole, *others))
            return _from_terms(rest, constant - offset + _accumulate(rest, joined, terms[atom]))
    return None


def _monomial(factors: Sequence[SymInt]) -> Index:
    if len(factors) < 2:
        return factors[0] if factors else 1
    return Product.intern(tuple(sorted(factors, key=_order)))


@lru_cache(maxsize=1 << 12)
def _expanded(*indices: Index) -> tuple[Terms, int]:
    """Multiplies out a product of sums, and simplifies it no further. The result is shared."""
    monomials: list[tuple[tuple[SymInt, ...], int]] = [((), 1)]
    for index in indices:
        terms, constant = terms_of(index)
        parts = [*((factors_of(atom), factor) for atom, factor in terms.items()), ((), constant)]
        monomials = [(a + b, f * g) for a, f in monomials for b, g in parts if g]
    expanded: Terms = {}
    constant = sum(_accumulate(expanded, _monomial(atoms), factor) for atoms, factor in monomials)
    return {atom: factor for atom, factor in expanded.items() if factor}, constant


def _multiply(left: SymInt, right: Index) -> Index:
    if isinstance(right, int):
        return linear(((left, right),))
    return _from_terms(*_expanded(left, right))


def product(indices: Iterable[Index]) -> Index:
    result: Index = 1
    for index in indices:
        result = result * index
    return result


def total(indices: Iterable[Index]) -> Index:
    return linear((index, 1) for index in indices)


def replaced(indices: Sequence[Index], axis: int, index: Index) -> tuple[Index, ...]:
    return (*indices[:axis], index, *indices[axis + 1 :])


def ceil_div(dividend: Index, divisor: Index) -> Index:
    return (dividend + divisor - 1) // divisor


def round_up(index: Index, multiple: int) -> Index:
    return ceil_div(index, multiple) * multiple


@lru_cache(maxsize=1 << 16)
def _divide(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    """Returns the quotient and remainder, simplified together so that they can be joined again."""
    if isinstance(divisor, SymInt):
        return _divide_by_symbolic(dividend, divisor)
    if divisor == 0:
        return 0, 0  # An index into an empty tensor, which nothing reads.
    if divisor < 0:
        quotient, remainder = _divide(-dividend, -divisor)
        return quotient, -remainder
    terms, constant = terms_of(dividend)
    whole = linear(((a, f // divisor) for a, f in terms.items() if f % divisor == 0))
    parts = {a: f for a, f in terms.items() if f % divisor}
    whole += constant // divisor
    rest = linear(parts.items(), constant % divisor)
    if (carry := low(rest) // divisor) == high(rest) // divisor:
        return whole + carry, rest - carry * divisor
    for step in sorted({math.gcd(f, divisor) for f in parts.values()} - {1}, reverse=True):
        # With 0 <= fine < step, (step*coarse + fine) // (step*d) is coarse // d.
        fine = linear(((a, f) for a, f in parts.items() if f % step), constant % divisor)
        if (carry := low(fine) // step) == high(fine) // step:
            coarse = linear(((a, f // step) for a, f in parts.items() if f % step == 0), carry)
            quotient, remainder = _divide(coarse, divisor // step)
            return whole + quotient, remainder * step + fine - carry * step
    quotient, remainder = _divide_atom(rest, divisor)
    return whole + quotient, remainder


def _divide_atom(dividend: Index, divisor: Index) -> tuple[Index, Index]:
    remainder = _settled(Mod.intern((dividend, divisor)))
    terms, constant = terms_of(dividend)
    if len(terms) == 1 and 1 in terms.values():
        (atom,) = terms
        if isinstance(atom, FloorDiv):
            inner, first = atom.operands
            if isinstance(first, int) and isinstance(divisor, int):
                return (inner + constant * first) // (first * divisor), remainder
        if isinstance(atom, Mod) and constant == 0:
            inner, first = atom.operands
            times, left_over = _divide(first, divisor)
            if left_over == 0:
                return inner // divisor % times, inner % divisor
    quotient = _settled(FloorDiv.intern((dividend, divisor)))
    return quotient, dividend - quotient * divisor if isinstance(quotient, int) else remainder


def _divide_by_symbolic(dividend: Index, divisor: SymInt) -> tuple[Index, Index]:
    from tensorkiln.ir.bounds import is_nonnegative  # The two are defined in terms of each other.

    whole: Index = 0
    rest = dividend
    divisor_terms, _ = terms_of(divisor)
    leading = max(divisor_terms, key=lambda atom: (len(factors_of(atom)), atom.order))
    parts = []
    for atom, factor in terms_of(dividend)[0].items():
        others = _without(factors_of(atom), factors_of(leading))
        if others is not None and factor % divisor_terms[leading] == 0:
            parts.append((_monomial(others), factor // divisor_terms[leading]))
    if parts:
        whole = linear(parts)
        rest = dividend - whole * divisor
    if rest == 0 or (is_nonnegative(rest) and is_nonnegative(divisor - 1 - rest)):
        return whole, rest
    quotient, remainder = _divide_atom(rest, divisor)
    return whole + quotient, remainder


def _without(factors: Sequence[SymInt], removed: Sequence[SymInt]) -> list[SymInt] | None:
    rest = list(factors)
    for factor in removed:
        if factor not in rest:
            return None
        rest.remove(factor)
    return rest


@lru_cache(maxsize=1 << 16)
def extremum(options: tuple[Index, ...], sign: int) -> Index:
    from tensorkiln.ir.bounds import is_nonnegative  # The two are defined in terms of each other.

    flat: set[Index] = set()
    for option in options:
        nested = isinstance(option, Extremum) and option.sign == sign
        flat.update(option.operands if isinstance(option, Extremum) and nested else (option,))
    kept: list[Index] = []
    for option in sorted(flat, key=lambda index: (isinstance(index, SymInt), _order(index))):
        if not any(is_nonnegative((other - option) * sign) for other in kept):
            kept = [other for other in kept if not is_nonnegative((option - other) * sign)]
            kept.append(option)
    return kept[0] if len(kept) == 1 else _settled(Extremum.intern(tuple(kept), sign))


def minimum(*options: Index) -> Index:
    return extremum(options, -1)


def maximum(*options: Index) -> Index:
    return extremum(options, 1)


@lru_cache(maxsize=1 << 12)
def complexity(index: Index) -> int:
    """Counts the operands of an index as it is written out, however often a part repeats.

    Those of a quotient, remainder or extremum count double, as a proof may try each both ways.
    """
    if isinstance(index, int):
        return 0
    count = sum(1 + complexity(operand) for operand in index.operands)
    return count if isinstance(index, Sum | Product) else 2 * count


def ravel(indices: Sequence[Index], shape: Sequence[Index]) -> Index:
    """Returns the row-major position of an element."""
    position: Index = 0
    for index, extent in zip(indices, shape, strict=True):
        position = position * extent + index
    return position


def unravel(position: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
    """Returns the indices at a row-major position, which must be inside the shape."""
    indices: list[Index] = [0] * len(shape)
    axes = [] if 0 in shape else [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        indices[axis], position = position % shape[axis], position // shape[axis]
    if axes:
        indices[axes[0]] = position
    return tuple(indices)


def stride_of(index: Index, var: SymInt) -> Index | None:
    """Returns how much `index` grows when `var` grows by one, or None if that varies with `var`."""
    parts = []
    for atom, factor in terms_of(index)[0].items():
        if var in atom.variables:
            others = _without(factors_of(atom), (var,))
            if others is None or any(var in other.variables for other in others):
                return None
            parts.append((_monomial(others), factor))
    return linear(parts)

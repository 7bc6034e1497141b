"""Defines the parts of Fourier transforms and spectrograms.

A last axis of 2 holds a complex number.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tensorkiln.base.dtypes import FLOAT64, DType
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, call, cast, choose, const, from_index, select
from tensorkiln.ir.index import Index, maximum
from tensorkiln.ir.routines import RoutineBuilder
from tensorkiln.ir.tensor import Indices, Tensor, compute


class _Complex(NamedTuple):
    real: Expr
    imaginary: Expr

    @classmethod
    def at(cls, x: Tensor, *indices: Index) -> _Complex:
        """Reads a complex element. A last axis of 1 holds a real number."""
        imaginary = x[(*indices, 1)] if x.shape[-1] == 2 else const(0, x.dtype)
        return cls(x[(*indices, 0)], imaginary)

    def times(self, other: _Complex) -> _Complex:
        (a, b), (c, d) = self, other
        return _Complex(a * c - b * d, a * d + b * c)

    def conjugate(self) -> _Complex:
        return _Complex(self.real, -self.imaginary)

    def to(self, dtype: DType) -> _Complex:
        return _Complex(cast(self.real, dtype), cast(self.imaginary, dtype))


def _root(power: Expr, order: Index, inverse: bool) -> _Complex:
    """Returns a power of the first root of unity, in float64. Those on an axis are exact."""
    rest = call("rem", power, order)
    angle = cast(rest, FLOAT64) * (math.tau if inverse else -math.tau) / order
    is_real = call("rem", 2 * rest, order).equal(0)
    is_imaginary = call("rem", 4 * rest, order).equal(0) & ~is_real
    return _Complex(
        select(is_imaginary, 0, call("cos", angle)), select(is_real, 0, call("sin", angle))
    )


@operator(Kind.INJECTIVE)
def fourier_basis(*, rows: int, columns: int, order: int, inverse: bool, dtype: DType) -> Tensor:
    """Makes the matrix of a Fourier transform in real numbers.

    Element (j, p, k, q) is part q of the root to the power jk, times the imaginary unit if p.
    """

    def element(i: Indices) -> Expr:
        real, imaginary = _root(from_index(i[0] * i[2]), order, inverse).to(dtype)
        return choose(2 * i[1] + i[3], [real, imaginary, -imaginary, real])

    return compute("fourier_basis", (rows, 2, columns, 2), element)


@operator(Kind.INJECTIVE)
def complex_product(x: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each `x[i]` by `factors`, element by element."""
    return compute(
        "complex_product",
        x.shape,
        lambda i: choose(i[-1], _Complex.at(x, *i[:-1]).times(_Complex.at(factors, *i[1:-1]))),
    )


def _store(r: RoutineBuilder, x: Tensor, at: Indices, value: _Complex) -> None:
    for part, number in enumerate([r.let(number) for number in value.to(x.dtype)]):
        r.store(x, (*at, part), number)


def _butterflies(r: RoutineBuilder, x: Tensor, roots: Tensor, size: Index, back: bool) -> None:
    """Does an unscaled radix-2 transform in place: into bit-reversed order, or `back` out of it."""
    span = r.cell(1 if back else size // 2)
    with r.repeat_while((span.value >= 1) & (span.value < size)):
        half = r.index(span.value)
        blocks = r.index(from_index(size // maximum(2 * half, 1)))
        with r.nest([blocks, half]) as (block, j):
            low, high = 2 * half * block + j, 2 * half * block + half + j
            a, b, root = _Complex.at(x, low), _Complex.at(x, high), _Complex.at(roots, j * blocks)
            b = b.times(root.conjugate()) if back else b
            total = _Complex(*(r.let(p + q) for p, q in zip(a, b, strict=True)))
            difference = _Complex(*(p - q for p, q in zip(a, b, strict=True)))
            _store(r, x, (high,), difference if back else difference.times(root))
            _store(r, x, (low,), total)
        span.set(span.value * 2 if back else span.value / 2)


@operator(Kind.OPAQUE)
def chirp_transform(x: Tensor, *, inverse: bool) -> tuple[Tensor, ...]:
    """Transforms each row of (row, n, 1 or 2), unscaled, in O(n log n) steps for any n.

    Bluestein's identity makes it a convolution with a chirp, which is done at a power of two.
    """
    r, (rows, n, _) = RoutineBuilder("chirp_transform"), x.shape
    y = r.output((rows, n, 2), x.dtype)
    chirp, roots, spectrum = (r.scratch([k * n, 2], FLOAT64) for k in (1, 2, 4))
    power = r.cell(1)
    with r.repeat_while(power.value < 2 * n - 1):
        power.set(power.value * 2)
    size, zero = r.index(power.value), _Complex(const(0, FLOAT64), const(0, FLOAT64))
    with r.loop(size // 2) as k:
        _store(r, roots, (k,), _root(from_index(k), size, False))
    with r.loop(size) as k:
        _store(r, spectrum, (k,), zero)
    with r.loop(n) as k:
        position = r.let(from_index(k))
        _store(r, chirp, (k,), _root(position * position, 2 * n, inverse))
        for at in (k, (size - k) % maximum(size, 1)):
            _store(r, spectrum, (at,), _Complex.at(chirp, k).conjugate())
    _butterflies(r, spectrum, roots, size, back=False)

    with r.rows([rows], 100 * n) as (row,):
        work = r.scratch([4 * n, 2], FLOAT64)
        with r.loop(n) as k:
            _store(r, work, (k,), _Complex.at(x, row, k).to(FLOAT64).times(_Complex.at(chirp, k)))
        with r.loop(size - n) as k:
            _store(r, work, (n + k,), zero)
        _butterflies(r, work, roots, size, back=False)
        with r.loop(size) as k:
            _store(r, work, (k,), _Complex.at(work, k).times(_Complex.at(spectrum, k)))
        _butterflies(r, work, roots, size, back=True)
        with r.loop(n) as k:
            real, imaginary = _Complex.at(work, k).times(_Complex.at(chirp, k))
            _store(r, y, (row, k), _Complex(real / size, imaginary / size))
    return r.finish()


@operator(Kind.VIEW)
def frames(x: Tensor, *, count: Index, step: Index, length: Index) -> Tensor:
    """Cuts (batch, time, part) into (batch, frame, time, part). Every frame must lie inside."""
    shape = (x.shape[0], count, length, x.shape[2])
    return compute("frames", shape, lambda i: x[i[0], i[1] * step + i[2], i[3]])


@operator(Kind.INJECTIVE)
def mel_weights(
    rate: Tensor, lower: Tensor, upper: Tensor, *, bands: Index, length: Index
) -> Tensor:
    """Makes the mel filters, which are triangles between whole bins of a transform of `length`.

    The operands are float64 scalars.
    """
    low, high = (call("log1p", edge[()] / 700) for edge in (lower, upper))

    def corner(i: Indices) -> Expr:
        hertz = call("expm1", (high - low) / (bands + 2) * i[0] + low) * 700
        return call("floor", hertz * (length + 1) / rate[()])

    corners = compute("corners", (bands + 2,), corner)

    def element(i: Indices) -> Expr:
        at = from_index(i[0], FLOAT64)
        left, peak, right = (corners[i[1] + k] for k in range(3))
        side = select(at < peak, (at - left) / (peak - left), (right - at) / (right - peak))
        return select(at.equal(peak), 1, call("max", side, 0))

    return compute("mel_weights", (length // 2 + 1, bands), element)

"""Converts fourier transforms, and the mel scale. The windows expand from their function bodies."""

from __future__ import annotations

from tensorkiln.base.dtypes import FLOAT64, DType
from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import axis_of, expect_rank
from tensorkiln.frontend.converters.cumulative import fixed_axis
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.tensors import element_type
from tensorkiln.graph.inference import results_of
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import at_least, equal
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import Index, minimum, product
from tensorkiln.ops.signal import fourier_basis

_MOST_DIRECT = 256
"""The longest transform that is one product. A longer one is split into such factors."""
_MOST_FACTORED = 1 << 20
"""Past this, the table of roots would outweigh most models."""
_MOST_RADIX = 64


def _basis(
    b: OnnxBuilder, rows: int, columns: int, order: int, inverse: bool, dtype: DType
) -> Value:
    """Computes a Fourier basis now, as a constant.

    Folding would leave a table of this size to be worked out in every run.
    """
    attributes = {"rows": rows, "columns": columns, "order": order, "inverse": inverse}
    return b.constant(
        evaluate(results_of(fourier_basis, (), {**attributes, "dtype": dtype}), {})[0]
    )


def _radices(n: int) -> list[int] | None:
    """Returns factors of `n` that can each be one product, if it has them."""
    if n <= _MOST_DIRECT:
        return [n]
    divisors = [d for d in range(2, _MOST_DIRECT + 1) if n % d == 0]
    if not divisors or n > _MOST_FACTORED:
        return None
    radix = max((d for d in divisors if d <= _MOST_RADIX and d * d <= n), default=divisors[0])
    rest = _radices(n // radix)
    return rest and [radix, *rest]


def _direct(b: OnnxBuilder, x: Value, n: int, kept: int, inverse: bool) -> Value:
    rows, _, parts = x.shape
    basis = b.slice(_basis(b, n, kept, n, inverse, x.dtype), {1: (0, 1, parts)})
    y = b.apply("matmul", b.reshape(x, (rows, n * parts)), b.reshape(basis, (n * parts, 2 * kept)))
    return b.reshape(y, (rows, kept, 2))


def _factored(b: OnnxBuilder, x: Value, n: int, radices: list[int], inverse: bool) -> Value:
    """Transforms each row as a matrix, down and then across, as Cooley and Tukey do."""
    if len(radices) == 1:
        return _direct(b, x, n, n, inverse)
    (rows, _, parts), height, width = x.shape, radices[0], n // radices[0]

    def flipped(y: Value, a: int, c: int) -> Value:
        return b.transpose(b.reshape(y, (rows, a, c, y.shape[-1])), (0, 2, 1, 3))

    columns = b.reshape(flipped(x, height, width), (rows * width, height, parts))
    y = flipped(_direct(b, columns, height, height, inverse), width, height)
    roots = b.slice(_basis(b, height, width, n, inverse, x.dtype), {1: (0, 1, 1)})
    y = b.apply("complex_product", y, b.reshape(roots, (height, width, 2)))
    y = _factored(b, b.reshape(y, (rows * height, width, 2)), width, radices[1:], inverse)
    return b.reshape(flipped(y, height, width), (rows, n, 2))


def _transformed(b: OnnxBuilder, x: Value, kept: Index, inverse: bool) -> Value:
    """Returns the first `kept` elements of the unscaled transform along the last axis but one."""
    *outer, n, parts = x.shape
    x = b.reshape(x, (product(outer), n, parts))
    if not isinstance(n, int) or not isinstance(kept, int) or not (radices := _radices(n)):
        y = b.apply("chirp_transform", x, inverse=inverse)
    elif len(radices) == 1:
        y = _direct(b, x, n, kept, inverse)
    else:
        y = _factored(b, x, n, radices, inverse)
    return b.reshape(b.slice(y, {1: (0, 1, kept)}), (*outer, kept, 2))


def _signal(b: OnnxBuilder, x: Value) -> Value:
    (parts,) = b.fixed_shape(x.shape[-1:], "the last dimension of the input")
    if parts not in (1, 2):
        raise ModelError(f"the last dimension of the input must be 1 or 2, but is {parts}")
    return x


def _length(b: OnnxBuilder, operand: Value, what: str) -> Index:
    return b.integers(b.scalar(operand, what), what, least=1)[0]


@converter("DFT")
def dft_17(
    b: OnnxBuilder, x: Value, length: Value | None = None, *, axis: int, inverse: int, onesided: int
) -> Value:
    expect_rank(x, "the input", 2, or_more=True)
    x, axis, last = _signal(b, x), axis_of(axis, x.rank), x.rank - 2
    if axis > last:
        raise ModelError("axis cannot be the last, which holds the parts of complex numbers")
    if onesided and inverse and x.shape[-1] != 2:
        raise ModelError("with onesided and inverse, the input must be complex")
    is_half, given = onesided and inverse, x.shape[axis]
    n = _length(b, length, "dft_length") if length else 2 * (given - 1) if is_half else given
    b.require(at_least(n, 1, "a transform cannot have length ", n))

    swap = [{axis: last, last: axis}.get(other, other) for other in range(x.rank)]
    used = minimum(given, n // 2 + 1 if is_half else n)
    x = b.slice(b.transpose(x, swap), {last: (0, 1, used)})
    if is_half:
        # An element with a mirror image stands for both, and their imaginary parts cancel.
        k = b.positions(used, trailing=1)
        is_paired = b.apply("and", b.apply("lt", 0, k), b.apply("lt", b.scaled(k, 2), n))
        x = b.apply("mul", x, b.apply("add", b.cast(is_paired, x.dtype), 1))
    if used != n:
        after = (*[0] * last, n - used, 0)
        x = b.apply("pad", x, b.constant(0, x.dtype), before=(0,) * x.rank, after=after)
    y = _transformed(b, x, n // 2 + 1 if onesided and not inverse else n, bool(inverse))
    if is_half:
        y = b.slice(y, {last + 1: (0, 1, 1)})
    return b.transpose(b.divided(y, n) if inverse else y, swap)


@converter("DFT", since=20)
def dft(
    b: OnnxBuilder,
    x: Value,
    length: Value | None = None,
    axis: Value | None = None,
    *,
    inverse: int,
    onesided: int,
) -> Value:
    along = fixed_axis(b, axis) if axis else -2
    return dft_17(b, x, length, axis=along, inverse=inverse, onesided=onesided)


@converter("STFT")
def stft(
    b: OnnxBuilder,
    x: Value,
    frame_step: Value,
    window: Value | None = None,
    frame_length: Value | None = None,
    *,
    onesided: int,
) -> Value:
    if x.rank == 2:  # torch exports a real signal without the axis of its parts.
        x = b.reshape(x, (*x.shape, 1))
    expect_rank(x, "the signal", 3)
    x, step, total = _signal(b, x), _length(b, frame_step, "frame_step"), x.shape[1]
    n = _length(b, frame_length, "frame_length") if frame_length else None
    if window:
        expect_rank(window, "the window", 1)
        if n is not None:
            b.require(equal(n, window.size, "a frame of ", n, " has a window of ", window.size))
        n = window.size
    n = total if n is None else n
    b.require(at_least(n, 1, "a frame cannot have length ", n))
    b.require(at_least(total, n, "a signal of length ", total, " has no frame of ", n))
    framed = b.apply("frames", x, count=b.define((total - n) // step + 1, 1), step=step, length=n)
    if window:
        framed = b.apply("mul", framed, b.reshape(window, (n, 1)))
    return _transformed(b, framed, n // 2 + 1 if onesided else n, inverse=False)


@converter("MelWeightMatrix")
def mel_weight_matrix(
    b: OnnxBuilder,
    bands: Value,
    length: Value,
    rate: Value,
    lower: Value,
    upper: Value,
    *,
    output_datatype: int,
) -> Value:
    named = {"sample_rate": rate, "lower_edge_hertz": lower, "upper_edge_hertz": upper}
    weights = b.apply(
        "mel_weights",
        *(b.cast(b.scalar(operand, what), FLOAT64) for what, operand in named.items()),
        bands=b.integers(b.scalar(bands, "num_mel_bins"), "num_mel_bins", least=0)[0],
        length=_length(b, length, "dft_length"),
    )
    return b.cast(weights, element_type(output_datatype))

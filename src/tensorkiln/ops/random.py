"""Makes random numbers from a counter: each is a hash of its seed, its draw and its position.

So they do not depend on the schedule or the threads, and computing one twice does no harm.
"""

from __future__ import annotations

from tensorkiln.base.dtypes import FLOAT64, INT32, INT64, UINT64, DType
from tensorkiln.graph.operator import Kind, operator
from tensorkiln.ir.expr import Expr, cast, const, from_index
from tensorkiln.ir.index import Shape, Symbol, ravel
from tensorkiln.ir.tensor import Indices, Tensor, compute


def _split_mix(state: Expr, step: Expr) -> Expr:
    """Returns output number `step` of the SplitMix64 generator."""
    z = state + (step + 1) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@operator(Kind.INJECTIVE)
def uniform(*, shape: Shape, dtype: DType, seed: int, draw: Symbol) -> Tensor:
    """Draws numbers strictly between 0 and 1, as float32 or float64."""
    stream = _split_mix(_split_mix(const(seed, UINT64), const(0, UINT64)), from_index(draw, UINT64))
    kept, whole = (52, INT64) if dtype is FLOAT64 else (23, INT32)

    def element(i: Indices) -> Expr:
        bits = _split_mix(stream, from_index(ravel(i, shape), UINT64)) >> (64 - kept)
        return (cast(cast(bits, whole), dtype) + 0.5) * 2.0**-kept

    return compute("uniform", shape, element)

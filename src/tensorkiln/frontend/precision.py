"""Has a model of 16-bit floats work in float32, and round only where it asks to.

Each result has the 16-bit type that the standard gives it, and the builder remembers its unrounded
value, which is what the next operator reads. The rounding is dead code unless an output, or an
operator that depends on the type, reads it. Converters need not know.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.items import OpenRank
from tensorkiln.frontend.schemas import Schema
from tensorkiln.graph.encoding import constants_behind
from tensorkiln.graph.ir import Value
from tensorkiln.ir.index import low

_FEWEST_WEIGHTS = 1 << 14
_MOVERS = frozenset(
    """
    Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Pad Trilu
    DepthToSpace SpaceToDepth ReverseSequence Gather GatherElements GatherND Compress TensorScatter
    Where OneHot Dropout
    """.split()  # noqa: SIM905
)
"""These only move elements, so stored ones, such as a table's, can stay 16 bits wide."""
_READERS = frozenset(
    "Cast Equal Less LessOrEqual Greater GreaterOrEqual ArgMax ArgMin NonZero IsNaN".split()  # noqa: SIM905
)
"""The types of their results do not follow from those of their operands."""
_TYPE_BOUND = frozenset(("QuantizeLinear", "DequantizeLinear", "If", "Loop", "Scan"))
"""These give the types of their operands a meaning."""


def in_working_precision(
    b: OnnxBuilder,
    op_type: str,
    schema: Schema,
    operands: Sequence[Any],
    convert: Callable[[Sequence[Any]], Sequence[Any]],
) -> Sequence[Any]:
    """Returns what `convert` makes of the operands, which it gets in float32 where that is safe."""
    if op_type not in _MOVERS and op_type not in _READERS and op_type != "CastLike":
        b.weight_types.update(x.dtype for x in operands if _is_weight(x))
    halves = {j: x for j, x in enumerate(operands) if _is_half(x)}
    if not halves:
        b.wide_sources.update(b.sources)
    if op_type == "CastLike":
        return convert([b.unrounded(operands[0]), *operands[1:]])
    bound = {schema.input_type(position): x.dtype for position, x in halves.items()}
    if op_type in _MOVERS or op_type in _READERS:
        widens = any(b.unrounded(x) is not x for x in halves.values())
    else:
        widens = op_type not in _TYPE_BOUND and not bound.keys().isdisjoint(schema.output_types)
    if not widens:
        return convert(operands)
    results = convert(
        [b.cast(b.unrounded(x), FLOAT32) if j in halves else x for j, x in enumerate(operands)]
    )
    wanted = chain(schema.output_types, repeat(schema.output_types[-1]))
    return [
        _rounded(b, y, bound[name]) if y and name in bound else y
        for y, name in zip(results, wanted, strict=False)
    ]


def _rounded(b: OnnxBuilder, y: Value | OpenRank, dtype: DType) -> Value | OpenRank:
    if isinstance(y, OpenRank):
        return OpenRank(y.choice, tuple(b.rounded(each, dtype) for each in y.candidates))
    return b.rounded(y, dtype)


def is_half_model(b: OnnxBuilder) -> bool:
    """Says whether the model has large weights, and computes with all of them in 16 bits.

    One that only stores them so, and casts them to float32, has asked for float32.
    """
    return bool(b.weight_types) and b.weight_types <= {FLOAT16, BFLOAT16}


def _is_weight(operand: object) -> bool:
    return (
        isinstance(operand, Value)
        and operand.dtype.is_float
        and operand.rank >= 2
        and low(operand.size) >= _FEWEST_WEIGHTS
        and constants_behind([operand]) is not None
    )


def _is_half(operand: object) -> bool:
    return isinstance(operand, Value) and operand.dtype in (FLOAT16, BFLOAT16)

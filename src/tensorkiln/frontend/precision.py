"""Has operators on 16-bit floats work in float32, and round only their results.

Sums then keep their precision, and such models get the float32 schedules. Converters need not know.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from tensorkiln.base.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.schemas import Schema
from tensorkiln.graph.ir import Value

_AS_THEY_ARE = frozenset(
    """
    Identity Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Concat Split Slice Pad Trilu
    DepthToSpace SpaceToDepth ReverseSequence Gather GatherElements GatherND Compress TensorScatter
    Where OneHot Dropout CastLike QuantizeLinear DequantizeLinear If Loop Scan
    """.split()  # noqa: SIM905
)
"""These only move elements, or give the types of their operands a meaning."""


def in_working_precision(
    b: OnnxBuilder,
    op_type: str,
    schema: Schema,
    operands: Sequence[Any],
    convert: Callable[[Sequence[Any]], Sequence[Any]],
) -> Sequence[Any]:
    """What `convert` makes of the operands, widened if a result has the type of a 16-bit one."""
    halves = {j: x for j, x in enumerate(operands) if _is_half(x)}
    bound = {schema.input_type(position): x.dtype for position, x in halves.items()}
    if op_type in _AS_THEY_ARE or bound.keys().isdisjoint(schema.output_types):
        return convert(operands)
    results = convert([b.cast(x, FLOAT32) if j in halves else x for j, x in enumerate(operands)])
    wanted = chain(schema.output_types, repeat(schema.output_types[-1]))
    return [
        b.cast(y, bound[name]) if y and name in bound else y
        for y, name in zip(results, wanted, strict=False)
    ]


def _is_half(operand: object) -> bool:
    return isinstance(operand, Value) and operand.dtype in (FLOAT16, BFLOAT16)

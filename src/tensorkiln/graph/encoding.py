"""Keeps a large constant in the form that it is stored in, however the model goes on to use it.

An encoded constant is a value that views compute from constants, with an `unpack` or a `decode`
among them. Fusion repeats views in each kernel that reads them, so that kernel does the decoding.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tensorkiln.base.dtypes import Array, DType
from tensorkiln.graph.folding import FREE_ELEMENTS, fold_constants
from tensorkiln.graph.inference import Inference, infer
from tensorkiln.graph.ir import Value, indices_in
from tensorkiln.graph.operator import Kind, Operator, operators
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.index import high

if TYPE_CHECKING:
    from tensorkiln.graph.builder import Builder

_DECODERS = ("unpack", "decode", "block_weights")
_MOVERS = ("reshape", "transpose", "slice", "concat", "pad", "extend", "gather")
_BLOCK_DECODERS = ("decode_blocks",)
_MOST_VIEWS = 24
"""Fusion would not fit a longer chain into its reader."""


def constants_behind(values: Iterable[Value]) -> set[Value] | None:
    """Finds the constants that a few views make these values from, if that is all that they are."""
    constants, views, waiting = set[Value](), 0, list(values)
    while waiting:
        value = waiting.pop()
        if value.data is not None:
            constants.add(value)
            continue
        node = value.node
        if not node or node.op.kind is not Kind.VIEW or _is_symbolic(node.attributes):
            return None
        if (views := views + 1) > _MOST_VIEWS:
            return None
        waiting += node.inputs
    return constants


def is_encoded_constant(value: Value) -> bool:
    """Says whether the value is a constant that its readers decode."""
    return constants_behind([value]) is not None and _has_decoder(value)


def is_dequantised_constant(value: Value) -> bool:
    """Says whether the value dequantises constants, perhaps with casts and views after that.

    It stays so until the passes have seen whether an integer layer reads it.
    """
    for _ in range(_MOST_VIEWS):
        if not (node := value.producer("dequantise", "cast", "reshape", "transpose")):
            break
        if node.op.name == "dequantise":
            return constants_behind(node.inputs) is not None
        value = node.inputs[0]
    return False


def decoded(value: Value) -> Array:
    """Computes the elements of a value that `constants_behind` accepts."""
    if value.data is not None:
        return value.data
    assert value.node
    node = value.node
    inferred = infer(node.op, [x.type for x in node.inputs], node.attributes)
    arrays = dict(zip(inferred.operands, map(decoded, node.inputs), strict=True))
    return evaluate(inferred.results, arrays)[0]


def add_encoded(
    b: Builder,
    op: Operator,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    inferred: Inference,
) -> Sequence[Value] | None:
    """Adds a node that widens constants or reads encoded ones. It returns None for any other."""
    if op.kind is Kind.HOST or not op.folds or (constants := constants_behind(inputs)) is None:
        return None
    if _is_symbolic(attributes) or not (
        _widens(op, inputs, inferred) or any(map(_has_decoder, inputs))
    ):
        return None
    if op.name in _MOVERS and (narrow := _before_widening(b, inputs, inferred.types[0].dtype)):
        return [b.apply("cast", b.apply(op, *narrow, **attributes), to=inferred.types[0].dtype)]
    if _is_no_larger(inferred, inputs, constants):
        operands = [Value(x.type, data=decoded(x)) for x in inputs]
        if (arrays := fold_constants(op, operands, attributes, inferred)) is not None:
            return [b.constant(array) for array in arrays]
    if op.kind is Kind.ELEMENTWISE or op.name in ("concat", "pad", *_BLOCK_DECODERS):
        op, attributes = operators()["decode"], {"by": op.name, **attributes}
    return b.add(op, inputs, attributes, inferred.types).outputs


def _is_symbolic(attributes: Mapping[str, Any]) -> bool:
    return any(True for _ in indices_in(tuple(attributes.values())))


def _has_decoder(value: Value) -> bool:
    node = value.node
    return node is not None and (node.op.name in _DECODERS or any(map(_has_decoder, node.inputs)))


def _widens(op: Operator, inputs: Sequence[Value], inferred: Inference) -> bool:
    if op.name != "cast":
        return op.name in (*_DECODERS, *_BLOCK_DECODERS)
    source, target = inputs[0].dtype, inferred.types[0].dtype
    is_code = source.is_narrow or (source.is_integer and source.bits == 8 and target.is_float)
    return is_code and target.bits > source.bits


def _is_no_larger(inferred: Inference, inputs: Sequence[Value], constants: set[Value]) -> bool:
    """Says whether each result is small, or takes no more bits an element than what is stored."""
    stored_bits = 8 * sum(high(constant.type.bytes) for constant in constants)
    results = [(high(type.bytes) // type.dtype.size, type.dtype) for type in inferred.types]
    elements = max(*(high(x.size) for x in inputs), *(count for count, _ in results))
    return all(
        count <= FREE_ELEMENTS or 8 * dtype.size * elements <= stored_bits
        for count, dtype in results
    )


def _before_widening(b: Builder, inputs: Sequence[Value], wide: DType) -> list[Value] | None:
    """Gives the operands of a move in the one narrow type that holds them all exactly, if any.

    The move then folds, and its readers see a plain cast.
    """
    sources = {x: source for x in inputs if x.dtype is wide and (source := _cast_from(x))}
    if not wide.is_float or len(types := {source.dtype for source in sources.values()}) != 1:
        return None
    (narrow,) = types
    for x in inputs:
        if x.dtype is wide and x not in sources:
            if x.data is None or not narrow.is_float:
                return None
            sources[x] = b.apply("cast", x, to=narrow)
            if decoded(sources[x]).astype(wide.numpy).tobytes() != x.data.tobytes():
                return None
    return [sources.get(x, x) for x in inputs]


def _cast_from(value: Value) -> Value | None:
    node = value.producer("decode")
    is_cast = node and node.attributes["by"] == "cast" and node.inputs[0].data is not None
    return node.inputs[0] if node and is_cast else None

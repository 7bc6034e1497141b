"""The scalar operations as C. None has undefined behaviour, whatever its operands are.

Operands are names or literals, so they may be repeated.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, DType, Scalar

_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "eq": "==", "lt": "<", "le": "<=",
    "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
_FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod", "larger": "fmax"}


def memory_type(dtype: DType) -> str:
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype is FLOAT32 else "double"
    return f"{'i' if dtype.kind == 'int' and not dtype.is_narrow else 'u'}{8 * dtype.size}"


def value_type(dtype: DType) -> str:
    return "bool" if dtype is BOOL else memory_type(dtype)


def literal(value: Scalar, dtype: DType) -> str:
    if dtype is BOOL:
        return "true" if value else "false"
    if not dtype.is_float:
        if abs(value) < 1 << 31:
            return f"(({value_type(dtype)}){value})"
        return f"(({value_type(dtype)}){int(value) % (1 << 64):#x}UL)"
    if math.isfinite(value):
        return f"({dtype.numpy.type(value)!s}{'f' * (dtype is FLOAT32)})"
    bits = np.array(value, dtype.numpy).view(f"u{dtype.size}").item()
    return f"TK_AS_{value_type(dtype).upper()}({bits:#x}UL)"


def operation(op: str, dtype: DType, *operands: str) -> str:
    """The caller converts the result to its type. `dtype` is that of the operands."""
    a, b = operands[0], operands[-1]
    if op in ("eq", "lt", "le", "and", "or", "xor"):
        return f"{a} {_INFIX[op]} {b}"
    if op in ("min", "max"):
        keeps_nan = f" || {a} != {a}" * dtype.is_float
        return f"{a} {'<' if op == 'min' else '>'} {b}{keeps_nan} ? {a} : {b}"
    if not dtype.is_float:
        return _integer_operation(op, dtype, a, b)
    if op in ("add", "sub", "mul", "div"):
        return f"{a} {_INFIX[op]} {b}"
    return f"-{a}" if op == "neg" else f"{_FUNCTIONS.get(op, op)}({', '.join(operands)})"


def _integer_operation(op: str, dtype: DType, a: str, b: str) -> str:
    unsigned, is_signed = f"(u{max(dtype.bits, 32)})", dtype.kind == "int"
    negated, is_inside = f"({value_type(dtype)})(0 - {unsigned}{a})", f"(u64){b} < {dtype.bits}"
    match op:
        case "not":
            return f"!{a}" if dtype is BOOL else f"~{a}"
        case "neg":
            return negated
        case "abs":
            return f"{a} < 0 ? {negated} : {a}" if is_signed else a
        case "div" | "rem":
            by_minus_one = f"{b} == -1 ? {negated if op == 'div' else 0} : " * is_signed
            return f"{b} == 0 ? 0 : {by_minus_one}{a} {_INFIX[op]} {b}"
        case "shr" if is_signed:
            return f"{a} >> ({is_inside} ? {b} : {dtype.bits - 1})"
        case "shl" | "shr":
            return f"{is_inside} ? {unsigned}{a} {'<<' if op == 'shl' else '>>'} {b} : 0"
    return f"{unsigned}{a} {_INFIX[op]} {unsigned}{b}"


def convert(x: str, source: DType, target: DType) -> str:
    if target is BOOL:
        return f"{x} != 0"
    if not source.is_float or target.is_float:
        return x
    # Both bounds are powers of two, so they are exact.
    floor, roof = (literal(float(n), source) for n in (target.lowest, target.highest + 1))
    lowest, highest = (literal(n, target) for n in (target.lowest, target.highest))
    inside = f"({value_type(target)}){x}"
    return f"{x} != {x} ? 0 : {x} <= {floor} ? {lowest} : {x} >= {roof} ? {highest} : {inside}"


def reinterpret(x: str, source: DType, target: DType) -> str:
    """A narrow type is held as its code already."""
    if target in (FLOAT32, FLOAT64):
        return f"TK_AS_{value_type(target).upper()}({x})"
    return f"TK_{value_type(source).upper()}_BITS({x})" if source in (FLOAT32, FLOAT64) else x

"""Prints the scalar operations as C. None has undefined behaviour, whatever its operands are.

Operands are names or literals, so they may be repeated. `float64.py` defines `f64` and its
functions.
"""

from __future__ import annotations

import math

import numpy as np

from tensorkiln.base.dtypes import BOOL, FLOAT32, FLOAT64, UINT64, DType, Scalar

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "eq": "==", "lt": "<", "le": "<=",
    "and": "&", "or": "|", "xor": "^",
}  # fmt: skip
FUNCTIONS = {"abs": "fabs", "round": "rint", "rem": "fmod", "larger": "fmax"}


def memory_type(dtype: DType) -> str:
    if dtype in (FLOAT32, FLOAT64):
        return "float" if dtype is FLOAT32 else "f64"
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
    if dtype is FLOAT32 and math.isfinite(value):
        return f"({np.float32(value)!s}f)"
    bits = np.array(value, dtype.numpy).view(f"u{dtype.size}").item()
    return reinterpret(f"{bits:#x}UL /* {value} */", UINT64, dtype)


def operation(op: str, dtype: DType, *operands: str) -> str:
    """Prints an operation on operands of type `dtype`.

    The caller converts the result to its type.
    """
    a, b = operands[0], operands[-1]
    if op in ("min", "max"):
        wins = operation("lt", dtype, *((a, b) if op == "min" else (b, a)))
        keeps_nan = f" || {_is_nan(a, dtype)}" if dtype.is_float else ""
        return f"{wins}{keeps_nan} ? {a} : {b}"
    if dtype is FLOAT64:
        return f"f64_{op}({', '.join(operands)})"
    if op in ("eq", "lt", "le", "and", "or", "xor"):
        return f"{a} {INFIX[op]} {b}"
    if not dtype.is_float:
        return _integer_operation(op, dtype, a, b)
    if op in ("add", "sub", "mul", "div"):
        return f"{a} {INFIX[op]} {b}"
    return f"-{a}" if op == "neg" else f"{FUNCTIONS.get(op, op)}({', '.join(operands)})"


def _is_nan(x: str, dtype: DType) -> str:
    return f"!({operation('eq', dtype, x, x)})"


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
            return f"{b} == 0 ? 0 : {by_minus_one}{a} {INFIX[op]} {b}"
        case "shr" if is_signed:
            return f"{a} >> ({is_inside} ? {b} : {dtype.bits - 1})"
        case "shl" | "shr":
            return f"{is_inside} ? {unsigned}{a} {'<<' if op == 'shl' else '>>'} {b} : 0"
    return f"{unsigned}{a} {INFIX[op]} {unsigned}{b}"


def convert(x: str, source: DType, target: DType) -> str:
    if source.is_narrow or target.is_narrow:  # Only those that `legalise` was told are native.
        return f"tk_from_{source.name}({x})" if source.is_narrow else f"tk_to_{target.name}({x})"
    if target is BOOL:
        return f"!({operation('eq', source, x, literal(0, source))})"
    if source is not FLOAT64 and target is FLOAT64:
        return f"f64_of_{'uint' if source is BOOL else source.kind}({x})"
    plain = f"f64_to_{target.kind}({x})" if source is FLOAT64 is not target else x
    if not source.is_float or target.is_float:
        return plain
    # Both bounds are powers of two, so they are exact.
    floor, roof = (literal(float(n), source) for n in (target.lowest, target.highest + 1))
    lowest, highest = (literal(n, target) for n in (target.lowest, target.highest))
    is_low, is_high = operation("le", source, x, floor), operation("le", source, roof, x)
    inside = f"({value_type(target)}){plain}"
    return f"{_is_nan(x, source)} ? 0 : {is_low} ? {lowest} : {is_high} ? {highest} : {inside}"


def reinterpret(x: str, source: DType, target: DType) -> str:
    """Prints a bitcast. A narrow type is held as its code already."""
    if target in (FLOAT32, FLOAT64):
        return f"TK_AS_FLOAT({x})" if target is FLOAT32 else f"f64_of_bits({x})"
    return {FLOAT32: f"TK_FLOAT_BITS({x})", FLOAT64: f"f64_bits({x})"}.get(source, x)

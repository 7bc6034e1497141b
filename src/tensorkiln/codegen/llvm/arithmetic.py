"""Emits the scalar operations as LLVM instructions, on scalars or vectors. None can trap."""

from __future__ import annotations

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import BOOL, FLOAT16, FLOAT32, DType
from tensorkiln.codegen.llvm.writer import Register, Writer, literal, mangled, register_type

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_COMPARISONS = {"eq": "oeq", "lt": "olt", "le": "ole"}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    "floor": "floor",
    "ceil": "ceil",
    "trunc": "trunc",
    "round": "roundeven",
    "sqrt": "sqrt",
}


def operation(w: Writer, op: str, dtype: DType, *operands: Register) -> Register:
    """Emits a scalar operation on operands of type `dtype`, all with the same number of lanes."""
    if dtype.is_float:
        return _float_operation(w, op, dtype, operands)
    return _integer_operation(w, op, dtype, operands[0], operands[-1])


def _like(value: Register, number: float) -> Register:
    return literal(value.element, number, value.lanes)


def _float_operation(w: Writer, op: str, dtype: DType, operands: tuple[Register, ...]) -> Register:
    if op in _FLOAT_INSTRUCTIONS:
        return w.binary(_FLOAT_INSTRUCTIONS[op], *operands)
    if op in _FLOAT_COMPARISONS:
        return w.compare(f"fcmp {_FLOAT_COMPARISONS[op]}", *operands)
    if op in _FLOAT_INTRINSICS:
        return w.intrinsic(_FLOAT_INTRINSICS[op], *operands)
    if op == "neg":
        return w.value(operands[0].element, operands[0].lanes, f"fneg {operands[0]}")
    if op == "larger":
        return w.select(w.compare("fcmp ogt", *operands), *operands)
    if op in ("min", "max"):
        return _float_extremum(w, op, *operands)
    return _libm(w, ("fmod" if op == "rem" else op) + "f" * (dtype is FLOAT32), operands)


def _float_extremum(w: Writer, op: str, a: Register, b: Register) -> Register:
    if w.module.cpu.architecture == "aarch64":
        return w.intrinsic(f"{op}imum", a, b)
    # This select is one x86 instruction, which keeps a NaN in `b`. With a constant for `a`, LLVM
    # folds the second select away.
    a, b = (a, b) if b.name.startswith("%") else (b, a)
    picked = w.select(w.compare(f"fcmp {'ogt' if op == 'max' else 'olt'}", a, b), a, b)
    if not a.name.startswith("%"):
        return w.select(w.compare("fcmp uno", a, a), a, picked)
    # The fence keeps LLVM from merging the two tests, which would put both on a reduction's chain.
    return w.select(w.compare("fcmp uno", a, a), a, w.intrinsic("arithmetic.fence", picked))


def _libm(w: Writer, function: str, operands: tuple[Register, ...]) -> Register:
    element, lanes = operands[0].element, operands[0].lanes
    if not lanes:
        return w.call(element, function, *operands)
    result = Register(element, "poison", lanes)
    for lane in range(lanes):
        position = literal("i32", lane)
        one = w.call(element, function, *(w.lane(operand, position) for operand in operands))
        result = w.value(element, lanes, f"insertelement {result}, {one}, {position}")
    return result


def _integer_operation(w: Writer, op: str, dtype: DType, a: Register, b: Register) -> Register:
    sign = "s" if dtype.kind == "int" else "u"
    match op:
        case "eq":
            return w.compare("icmp eq", a, b)
        case "lt" | "le":
            return w.compare(f"icmp {sign}{op}", a, b)
        case "min" | "max":
            return w.intrinsic(sign + op, a, b)
        case "neg":
            return w.binary("sub", _like(a, 0), a)
        case "abs":
            return w.intrinsic("abs", a, literal("i1", 0)) if sign == "s" else a
        case "not":
            return w.binary("xor", a, _like(a, -1))
        case "div" | "rem":
            return _divide(w, op, sign, a, b)
        case "shr" if sign == "s":
            return w.binary("ashr", a, w.intrinsic("umin", b, _like(b, dtype.bits - 1)))
        case "shl" | "shr":
            shifted = w.binary("lshr" if op == "shr" else "shl", a, b)
            return w.select(w.compare("icmp ult", b, _like(b, dtype.bits)), shifted, _like(a, 0))
    return w.binary(op, a, b)


def _divide(w: Writer, op: str, sign: str, a: Register, b: Register) -> Register:
    """Emits an integer quotient or remainder. Divisors of 0 and -1 can trap, so 1 replaces them."""
    b = w.value(b.element, b.lanes, f"freeze {b}") if b.name.startswith("%") else b
    is_zero = unsafe = w.compare("icmp eq", b, _like(b, 0))
    if sign == "s":
        is_minus_one = w.compare("icmp eq", b, _like(b, -1))
        a = w.select(is_minus_one, w.binary("sub", _like(a, 0), a), a)
        unsafe = w.binary("or", is_zero, is_minus_one)
    result = w.binary(sign + op, a, w.select(unsafe, _like(b, 1), b))
    return w.select(is_zero, _like(a, 0), result)


def native_types(cpu: Cpu) -> tuple[DType, ...]:
    """Lists the narrow types that a CPU has instructions to cast.

    For others, LLVM would call a library.
    """
    return (FLOAT16,) if cpu.architecture == "aarch64" or "f16c" in cpu.features else ()


def convert(w: Writer, value: Register, source: DType, target: DType) -> Register:
    element = register_type(target)
    if source is FLOAT16:
        return w.convert("fpext", w.convert("bitcast", value, "half"), element)
    if target is FLOAT16:
        return w.convert("bitcast", w.convert("fptrunc", value, "half"), element)
    if target is BOOL:
        return w.compare("fcmp une" if source.is_float else "icmp ne", value, _like(value, 0))
    if source.is_float and target.is_float:
        return w.convert("fpext" if target.bits > source.bits else "fptrunc", value, element)
    if source.is_float:
        return _to_integer(w, value, target)
    if target.is_float:
        return w.convert("sitofp" if source.kind == "int" else "uitofp", value, element)
    if element == value.element:
        return value
    if target.bits < source.bits:
        return w.convert("trunc", value, element)
    return w.convert("sext" if source.kind == "int" else "zext", value, element)


def _to_integer(w: Writer, value: Register, target: DType) -> Register:
    result = Register(register_type(target), "", value.lanes)
    if target.bits >= 32:
        name = f"llvm.fpto{'s' if target.kind == 'int' else 'u'}i.sat"
        function = f"{name}.{mangled(result)}.{mangled(value)}"
        return w.call(result.element, function, value, lanes=value.lanes)
    # x86 would run the saturating intrinsic lane by lane, and quantised models do this often.
    value = w.select(w.compare("fcmp ord", value, value), value, _like(value, 0))
    value = _float_extremum(w, "max", value, _like(value, target.lowest))
    value = _float_extremum(w, "min", value, _like(value, target.highest))
    return w.convert("trunc", w.convert("fptosi", value, "i32"), result.element)


def across_lanes(w: Writer, op: str, dtype: DType, value: Register) -> Register:
    while value.lanes > 1:
        half = value.lanes // 2
        halves = (w.shuffle(value, range(start, start + half)) for start in (0, half))
        value = operation(w, op, dtype, *halves)
    return w.lane(value, literal("i32", 0))

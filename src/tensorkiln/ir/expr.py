"""Defines the scalar expressions that tensor expressions and the loop IR share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import BOOL, FLOAT32, INT32, INT64, DType, Scalar
from tensorkiln.base.errors import ModelError
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.index import LIMIT, Index, SymInt, high, low, maximum, minimum
from tensorkiln.ir.node import Term, walk
from tensorkiln.ir.scalar_ops import SCALAR_OPS, convert, working_type

if TYPE_CHECKING:
    from tensorkiln.ir.tensor import Tensor


class Expr(Term):
    """Represents a typed scalar. `==` compares structure; `equal` builds a comparison."""

    __slots__ = ("dtype",)
    dtype: DType

    def __add__(self, other: Operand) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: Operand) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Operand) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: Operand) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Operand) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    def __and__(self, other: Operand) -> Expr:
        return call("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return call("or", self, other)

    def __xor__(self, other: Operand) -> Expr:
        return call("xor", self, other)

    def __invert__(self) -> Expr:
        return call("not", self)

    def __lshift__(self, other: Operand) -> Expr:
        return call("shl", self, other)

    def __rshift__(self, other: Operand) -> Expr:
        return call("shr", self, other)

    def __lt__(self, other: Operand) -> Expr:
        return call("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return call("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return call("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return call("le", other, self)

    def equal(self, other: Operand) -> Expr:
        return call("eq", self, other)

    def __bool__(self) -> bool:
        raise TypeError(f"{self} has no value until run time")


Operand: TypeAlias = Expr | SymInt | Scalar
"""A number or an index takes the type of the expression beside it."""


class Const(Expr):
    __slots__ = ("value",)
    value: Scalar

    def _setup(self, *fields: Any) -> None:
        self.dtype, spelling = fields
        self.value = float.fromhex(spelling) if self.dtype.is_float else spelling

    def __repr__(self) -> str:
        return f"{self.value:.9g}" if self.dtype.is_float else repr(self.value)


def const(value: Scalar, dtype: DType) -> Const:
    if dtype.is_float:
        with np.errstate(over="ignore"):
            # Keyed by spelling, as NaN is unequal to itself and -0.0 is equal to 0.0.
            return Const.intern((), dtype, float(dtype.numpy.type(value)).hex())
    if dtype is BOOL:
        return Const.intern((), dtype, bool(value))
    lowest = int(dtype.lowest)
    return Const.intern((), dtype, (int(value) - lowest) % (1 << dtype.bits) + lowest)


TRUE, FALSE = const(True, BOOL), const(False, BOOL)


class IndexValue(Expr):
    """Represents an index as an int64 or int32 value."""

    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        (self.dtype,) = fields

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        return from_index(operands[0], self.dtype)

    def __repr__(self) -> str:
        return f"({self.operands[0]})"


def from_index(index: Index, dtype: DType = INT64) -> Expr:
    if dtype not in (INT64, INT32):
        return cast(from_index(index), dtype)
    return const(index, dtype) if isinstance(index, int) else IndexValue.intern((index,), dtype)


class Indirect(SymInt):
    """Represents an int64 value as an index, saturated to `LIMIT`."""

    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        self.low, self.high = -LIMIT, LIMIT

    def rebuild(self, operands: tuple[Any, ...]) -> Index:
        return to_index(operands[0])

    def __repr__(self) -> str:
        return f"index({self.operands[0]})"


def to_index(value: Expr) -> Index:
    """Converts an integer value to an index. Guard or clamp it before reading a tensor there."""
    value = cast(value, INT64)
    if isinstance(value, Const):
        return max(-LIMIT, min(int(value.value), LIMIT))
    known = known_index(value)
    return Indirect.intern((value,)) if known is None else known


def known_index(value: Expr) -> Index | None:
    """Returns the index that an integer or bool value is equal to, if it is one."""
    if isinstance(value, Const) and not value.dtype.is_float:
        return int(value.value)
    if isinstance(value, IndexValue):
        index: Index = value.operands[0]
        return index
    return None


class NonNegative(Expr):
    """Tests whether an index is at least zero."""

    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        self.dtype = BOOL

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        return nonnegative(operands[0])

    def __repr__(self) -> str:
        return f"({self.operands[0]} >= 0)"


def nonnegative(index: Index) -> Expr:
    if is_nonnegative(index):
        return TRUE
    return FALSE if is_nonnegative(-1 - index) else NonNegative.intern((index,))


def in_range(index: Index, extent: Index) -> Expr:
    return nonnegative(index) & nonnegative(extent - 1 - index)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result: Expr = TRUE
    for condition in conditions:
        result = result & condition
    return result


class Load(Expr):
    """Reads an element of a tensor. The indices must be in range wherever it is evaluated."""

    __slots__ = ("tensor",)
    tensor: Tensor

    def _setup(self, *fields: Any) -> None:
        (self.tensor,) = fields
        self.dtype, self.reads = self.tensor.dtype, True

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        return Load.intern(operands, self.tensor)

    def __repr__(self) -> str:
        return f"{self.tensor.name}[{', '.join(map(repr, self.operands))}]"


def loads_in(roots: Iterable[Any]) -> list[Load]:
    return [node for node in walk(roots) if isinstance(node, Load)]


_INFIX = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "lt": "<", "le": "<=",
    "and": "&", "or": "|", "xor": "^", "shl": "<<", "shr": ">>",
}  # fmt: skip


class Call(Expr):
    """Applies one of `SCALAR_OPS`, or `select`, `cast` or `bitcast`. Every operand is evaluated."""

    __slots__ = ("op",)
    op: str

    def _setup(self, *fields: Any) -> None:
        self.op, self.dtype = fields

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        if self.op == "select":
            return select(*operands)
        if self.op in ("cast", "bitcast"):
            return (cast if self.op == "cast" else bitcast)(operands[0], self.dtype)
        first, last = operands[0], operands[-1]
        if first.reads and first.dtype is last.dtype is self.dtype is FLOAT32:
            return Call.intern(operands, self.op, FLOAT32)  # Nothing folds, as in most of a kernel.
        return call(self.op, *operands)

    def __repr__(self) -> str:
        if self.op in _INFIX:
            return f"({self.operands[0]} {_INFIX[self.op]} {self.operands[1]})"
        name = {"cast": self.dtype.name, "bitcast": f"as_{self.dtype}"}.get(self.op, self.op)
        return f"{name}({', '.join(map(repr, self.operands))})"


def _typed(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtypes = {operand.dtype for operand in operands if isinstance(operand, Expr)}
    if len(dtypes) != 1:
        names = " and ".join(sorted(dtype.name for dtype in dtypes))
        raise ModelError(f"operands must have one element type, but have {names}")
    (dtype,) = dtypes
    return tuple(
        x
        if isinstance(x, Expr)
        else from_index(x, dtype)
        if isinstance(x, SymInt)
        else const(x, dtype)
        for x in operands
    )


def call(op: str, *operands: Operand) -> Expr:
    definition, values = SCALAR_OPS[op], _typed(operands)
    dtype = values[0].dtype
    if dtype.kind not in definition.kinds or len(values) != definition.arity:
        raise ModelError(f"{op} is not defined for {len(values)} operand(s) of type {dtype}")
    result_type = BOOL if definition.compares else dtype
    if dtype.is_narrow:
        return cast(call(op, *(cast(value, working_type(dtype)) for value in values)), result_type)
    constants = [value for value in values if isinstance(value, Const)]
    if len(constants) == len(values):
        with np.errstate(all="ignore"):
            result = definition.evaluate(*(np.array(c.value, dtype.numpy) for c in constants))
        return const(np.asarray(result).item(), result_type)
    if dtype is BOOL and constants and op in ("and", "or"):
        decides = constants[0].value == (op == "or")
        return constants[0] if decides else next(v for v in values if v is not constants[0])
    if dtype in (INT64, INT32):
        folded = _on_indices(op, [known_index(value) for value in values], dtype)
        if folded is not None:
            return folded
    return Call.intern(values, op, result_type)


def _on_indices(op: str, operands: Sequence[Index | None], dtype: DType) -> Expr | None:
    """Does integer arithmetic on sizes symbolically, which is how shape subgraphs fold away."""
    a, b = operands[0], operands[-1]
    if a is None or b is None:
        return None
    # Sizes never overflow, but a model's own large constants can, and have to wrap.
    if op in ("add", "sub", "mul") and any(isinstance(x, int) and abs(x) >> 30 for x in (a, b)):
        return None
    divides = low(a) >= 0 and low(b) > 0
    match op:
        case "add":
            return from_index(a + b, dtype)
        case "sub":
            return from_index(a - b, dtype)
        case "mul":
            return from_index(a * b, dtype)
        case "neg":
            return from_index(-a, dtype)
        case "abs":
            return from_index(maximum(a, -a), dtype)
        case "min":
            return from_index(minimum(a, b), dtype)
        case "max":
            return from_index(maximum(a, b), dtype)
        case "div" if divides:
            return from_index(a // b, dtype)
        case "rem" if divides:
            return from_index(a % b, dtype)
        case "lt":
            return nonnegative(b - a - 1)
        case "le":
            return nonnegative(b - a)
        case "eq":
            return nonnegative(b - a) & nonnegative(a - b)
    return None


def select(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    """Picks one of two values, which must both be safe to evaluate. Otherwise use `guard`."""
    if condition.dtype is not BOOL:
        raise ModelError(f"a condition must be bool, but is {condition.dtype}")
    first, second = _typed((if_true, if_false))
    if isinstance(condition, Const) or first is second:
        return second if condition is FALSE else first
    return Call.intern((condition, first, second), "select", first.dtype)


def cast(value: Expr, dtype: DType) -> Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, Const):
        with np.errstate(all="ignore"):
            array = convert(np.array(value.value, value.dtype.numpy), value.dtype, dtype)
        return const(array.item(), dtype)
    if isinstance(value, IndexValue) and dtype in (INT64, INT32):
        # A size that a model holds in an int32 is taken to fit one.
        index = value.operands[0]
        if not index.reads or dtype.lowest <= low(index) <= high(index) <= dtype.highest:
            return from_index(index, dtype)
    return Call.intern((value,), "cast", dtype)


def bitcast(value: Expr, dtype: DType) -> Expr:
    """Reinterprets a value's bits as another type of the same width."""
    return value if value.dtype is dtype else Call.intern((value,), "bitcast", dtype)


class Guard(Expr):
    """Picks one of two values, and evaluates only the side that it takes."""

    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        self.dtype = self.operands[1].dtype

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        return guard(*operands)

    def __repr__(self) -> str:
        return f"({self.operands[1]} if {self.operands[0]} else {self.operands[2]})"


def guard(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    first, second = _typed((if_true, if_false))
    if isinstance(condition, Const) or not (first.reads or second.reads):
        return select(condition, first, second)
    return Guard.intern((condition, first, second))


class Choose(Expr):
    """Picks the option at a position, which is free once the position's loop is unrolled."""

    __slots__ = ()

    def _setup(self, *fields: Any) -> None:
        self.dtype = self.operands[1].dtype

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        return choose(operands[0], operands[1:])

    def __repr__(self) -> str:
        return f"[{', '.join(map(repr, self.operands[1:]))}][{self.operands[0]}]"


def choose(position: Index, options: Sequence[Expr]) -> Expr:
    """Picks the option at a position.

    Every option must be safe to evaluate. A position out of range takes the nearest one.
    """
    if isinstance(position, int):
        return options[max(0, min(position, len(options) - 1))]
    return Choose.intern((position, *_typed(options)))


class Fail(Expr):
    """Reports bad data: it evaluates to zero, and fails the run once its kernel has finished."""

    __slots__ = ("message", "origin")
    message: tuple[str | int, ...]
    """Text, and positions of the operands to quote."""
    origin: int
    """The position, within its workload, of the node to blame."""

    def _setup(self, *fields: Any) -> None:
        self.dtype, self.message, self.origin = fields
        self.reads = True

    def rebuild(self, operands: tuple[Any, ...]) -> Expr:
        return Fail.intern(operands, self.dtype, self.message, self.origin)

    def blaming(self, origin: int) -> Fail:
        return Fail.intern(self.operands, self.dtype, self.message, origin)

    def __repr__(self) -> str:
        return "fail(...)"


def fail(dtype: DType, *message: str | Expr | Index) -> Expr:
    """Returns a `Fail`, for one side of a `guard`. The message is text and up to four integers."""
    quoted: list[Expr] = []
    pieces: list[str | int] = []
    for piece in message:
        pieces.append(piece if isinstance(piece, str) else len(quoted))
        if not isinstance(piece, str):
            quoted.append(cast(piece, INT64) if isinstance(piece, Expr) else from_index(piece))
    return Fail.intern(tuple(quoted), dtype, tuple(pieces), 0)


class Local(Expr):
    """Names a value: what a `Let` binds, or an operand of a reducer."""

    __slots__ = ("name",)
    name: str

    def _setup(self, *fields: Any) -> None:
        self.name, self.dtype = fields
        self.variables = frozenset((self,))

    def __repr__(self) -> str:
        return self.name


def local(name: str, dtype: DType) -> Local:
    return Local.intern((), name, dtype)

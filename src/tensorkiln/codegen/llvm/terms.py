"""Emits indices and scalar expressions, as vectors where they vary with a vectorised loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple

from tensorkiln.base.errors import InternalError
from tensorkiln.codegen.llvm import arithmetic
from tensorkiln.codegen.llvm.memory import Access
from tensorkiln.codegen.llvm.shuffles import column_of_square, from_runs
from tensorkiln.codegen.llvm.writer import (
    Register,
    Writer,
    literal,
    literals,
    memory_type,
    register_type,
)
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.expr import (
    Call,
    Choose,
    Const,
    Fail,
    Guard,
    IndexValue,
    Indirect,
    Load,
    NonNegative,
)
from tensorkiln.ir.index import (
    LIMIT,
    Extremum,
    FloorDiv,
    Index,
    Mod,
    Product,
    Sum,
    SymInt,
    Var,
    high,
    low,
    maximum,
    minimum,
    split_constant,
    stride_of,
    terms_of,
)
from tensorkiln.ir.loops import Address
from tensorkiln.ir.node import Term, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import DETAIL_WORDS

CONTEXT = Register("ptr", "%context")


class Lanes(NamedTuple):
    """Describes the vectorised loop being emitted. At least one lane is always active."""

    var: Var
    width: int
    mask: Register | None = None
    is_prefix: bool = True
    """Whether the mask turns off only the lanes past the loop's end."""


@lru_cache(maxsize=1 << 12)
def word(number: int) -> Register:
    return literal("i64", number)


@lru_cache(maxsize=1 << 12)
def _line(index: Index, lane: Var) -> tuple[Index, Index] | None:
    stride = stride_of(index, lane)
    return None if stride is None else (index - stride * lane, stride)


class Terms:
    """Emits the indices and expressions of one function, reusing values that are already known."""

    def __init__(self, writer: Writer, check_number: Callable[[Fail], int]) -> None:
        self.w = writer
        self.pointers: dict[Tensor, Register] = {}
        self.private: set[Tensor] = set()
        """The buffers that this function has allocated, which no other thread is using."""
        self.lanes: Lanes | None = None
        self._check_number = check_number
        self._variables: dict[Any, tuple[int, Register]] = {}
        """The value of each variable, after a number that is higher for those bound later."""
        self._varying: set[Any] = set()
        self._known: dict[Any, Register] = {}
        """Values that dominate this point."""
        self._read: dict[Any, Register] = {}
        """Those that depend on memory, and so last only until the next statement."""
        self._loaded: dict[Tensor, dict[Any, Register]] = {}
        """The loads that later statements may reuse, as a tile's rows do with their weights."""

    def bind(self, variable: Term, value: Register) -> None:
        self._variables[variable] = (len(self._variables), value)
        (self._varying.add if value.lanes else self._varying.discard)(variable)

    def bound(self) -> dict[Any, Register]:
        return {variable: value for variable, (_, value) in self._variables.items()}

    def forget_reads(self) -> None:
        self._read = {}

    def forget_loads(self, written: Tensor | None = None) -> None:
        """Stops reusing what was loaded from a tensor, or else from any."""
        if written:
            self._loaded.pop(written, None)
        else:
            self._loaded.clear()

    @contextmanager
    def scope(self, mask: Register | None = None) -> Iterator[None]:
        """Encloses code that may not run, or may run for only the lanes in `mask`."""
        tables: tuple[dict[Any, Any], ...] = self._known, self._read, self._variables
        sizes, lanes, varying = [len(table) for table in tables], self.lanes, set(self._varying)
        if mask is not None and lanes is not None:
            self.lanes = lanes._replace(mask=mask, is_prefix=False)
        yield
        for table, size in zip(tables, sizes, strict=True):
            while len(table) > size:
                table.popitem()
        self.lanes, self._varying = lanes, varying

    @contextmanager
    def vector_scope(self) -> Iterator[None]:
        """Encloses code that always runs, so what needs none of its variables serves later code."""
        first = len(self._known)
        with self.scope():
            yield
            added = list(islice(reversed(self._known.items()), len(self._known) - first))
        for key, value in reversed(added):
            term = key[1] if isinstance(key, tuple) else key
            if term.variables <= self._variables.keys():
                self._known[key] = value

    def varies(self, term: Any) -> bool:
        return not variables_of(term).isdisjoint(self._varying)

    def __call__(self, term: Any) -> Register:
        if isinstance(term, int):
            return word(term)
        if term in self._variables:
            return self._variables[term][1]
        table = self._read if term.reads else self._known
        if term not in table:
            table[term] = self._emit(term)
        return table[term]

    def together(self, *terms: Any) -> list[Register]:
        """Emits terms as values with the same number of lanes."""
        values = [self(term) for term in terms]
        lanes = max(value.lanes for value in values)
        return [self.w.splat(value, lanes) for value in values]

    def _emit(self, term: Term) -> Register:
        w = self.w
        match term:
            case Const():
                return literal(register_type(term.dtype), term.value)
            case Load():
                return self._reused_load(term)
            case Call():
                return self._call(term)
            case SymInt():
                return self._index(term)
            case IndexValue():
                index = self(term.operands[0])
                return index if term.dtype.bits == 64 else w.convert("trunc", index, "i32")
            case NonNegative():
                return self._nonnegative(term.operands[0])
            case Guard():
                return self._guard(*term.operands)
            case Choose():
                position, (result, *options) = self(term.operands[0]), term.operands[1:]
                result = self(result)
                for number, option in enumerate(options, 1):
                    reached = w.compare(
                        "icmp sge", position, literal("i64", number, position.lanes)
                    )
                    result = self._select(reached, self(option), result)
                return result
            case Fail():
                return self._fail(term)
            case Address():
                return w.convert("ptrtoint", self.pointers[term.tensor], "i64")
        raise InternalError(f"{term} is not bound")

    def _select(self, condition: Register, a: Register, b: Register) -> Register:
        lanes = max(condition.lanes, a.lanes, b.lanes)
        return self.w.select(condition, self.w.splat(a, lanes), self.w.splat(b, lanes))

    def _call(self, term: Call) -> Register:
        if term.op == "select":
            return self._select(*map(self, term.operands))
        source, values = term.operands[0].dtype, self.together(*term.operands)
        if term.op == "cast":
            return arithmetic.convert(self.w, values[0], source, term.dtype)
        if term.op == "bitcast":
            return self.w.convert("bitcast", values[0], register_type(term.dtype))
        return arithmetic.operation(self.w, term.op, source, *values)

    def _combine(self, instruction: str, a: Register, b: Register) -> Register:
        lanes = max(a.lanes, b.lanes)
        return self.w.binary(instruction, self.w.splat(a, lanes), self.w.splat(b, lanes))

    def _depth(self, atom: SymInt) -> int:
        return max((self._variables[v][0] for v in atom.variables), default=0)

    def _index(self, index: SymInt) -> Register:
        w = self.w
        match index:
            case Sum():
                if index.constant:
                    return self._combine("add", self(index - index.constant), word(index.constant))
                # The innermost term is added last, so that the rest can leave its loop.
                terms = terms_of(index)[0]
                last = max(terms, key=self._depth)
                if len(terms) == 1:
                    return self._combine("mul", self(last), word(terms[last]))
                return self._combine(
                    "add", self(index - last * terms[last]), self(last * terms[last])
                )
            case Product():
                first, *rest = sorted(index.operands, key=self._depth)
                result = self(first)
                for factor in rest:
                    result = self._combine("mul", result, self(factor))
                return result
            case FloorDiv() | Mod():
                return self._divide(index)
            case Extremum():
                result, *others = self.together(*index.operands)
                for other in others:
                    result = w.intrinsic("smax" if index.sign > 0 else "smin", result, other)
                return result
            case Indirect():
                value = self(index.operands[0])
                value = w.intrinsic("smax", value, literal("i64", -LIMIT, value.lanes))
                return w.intrinsic("smin", value, literal("i64", LIMIT, value.lanes))
        raise InternalError(f"{index} is not bound")

    def _divide(self, index: FloorDiv | Mod) -> Register:
        w, (dividend, divisor) = self.w, index.operands
        a, b = self.together(dividend, divisor)
        if low(divisor) < 1 or b.lanes:
            b = w.intrinsic("smax", b, literal("i64", 1, b.lanes))
        op = "udiv" if isinstance(index, FloorDiv) else "urem"
        if low(dividend) >= 0:
            # Lanes past the end of a loop go a little beyond the known range.
            if max(high(dividend), high(divisor)) < 1 << 24:
                a, b = (w.convert("trunc", value, "i32") for value in (a, b))
                return w.convert("zext", w.binary(op, a, b), "i64")
            return w.binary(op, a, b)
        # For a negative a, a // b is ~(~a // b).
        sign = w.binary("ashr", a, literal("i64", 63, a.lanes))
        quotient = w.binary("xor", w.binary("udiv", w.binary("xor", a, sign), b), sign)
        return quotient if op == "udiv" else w.binary("sub", a, w.binary("mul", quotient, b))

    def _along_lanes(self, index: Index) -> tuple[Index, Index] | None:
        """Returns the index at the first lane and its stride, if it is linear in the lane."""
        assert self.lanes
        rest, constant = split_constant(index)
        line = _line(rest, self.lanes.var)
        if line is None or self.varies(line[0]) or self.varies(line[1]):
            return None
        return line[0] + constant, line[1]

    def _nonnegative(self, index: Index) -> Register:
        line = self._along_lanes(index) if self.varies(index) else None
        if line and isinstance(line[1], int) and abs(line[1]) < 1 << 16:
            return self.lanes_where(*line)
        value = self(index)
        return self.w.compare("icmp sge", value, literal("i64", 0, value.lanes))

    def lanes_where(self, first: Index, stride: Any) -> Register:
        """Returns the lanes where `first + stride * lane` is not negative, tested in 32 bits."""
        assert self.lanes
        steps = [-stride * lane for lane in range(self.lanes.width)]
        if isinstance(first, int):
            return literals("i1", [int(first >= step) for step in steps])
        narrow = self.w.convert("trunc", self(maximum(minimum(first, 1 << 30), -1 << 30)), "i32")
        return self.w.compare("icmp sge", self.w.splat(narrow, len(steps)), literals("i32", steps))

    def narrowed(self, condition: Register) -> tuple[Register, Register | None]:
        """Returns whether a condition holds in any active lane, and their mask if it varies."""
        if not condition.lanes:
            return condition, None
        assert self.lanes
        mask = self.w.binary("and", condition, self.lanes.mask) if self.lanes.mask else condition
        mask = self.w.value("i1", mask.lanes, f"freeze {mask}")
        return self.w.call("i1", f"llvm.vector.reduce.or.v{mask.lanes}i1", mask), mask

    def _guard(self, condition: Term, if_true: Term, if_false: Term) -> Register:
        w, test = self.w, self(condition)
        opposite = w.binary("xor", test, literal("i1", 1, test.lanes))
        return self._select(test, self._only_if(test, if_true), self._only_if(opposite, if_false))

    def _only_if(self, condition: Register, term: Term) -> Register:
        """Emits the term's value where the condition holds, and zero where no lane needs it."""
        w = self.w
        if not term.reads:
            return self(term)
        any_lane, mask = self.narrowed(condition)
        before, taken, after = w.block, w.fresh("then"), w.fresh("join")
        w.fork(any_lane, taken, after)
        w.start(taken)
        with self.scope(mask):
            value = self(term)
        incoming = f"[{value.name}, %{w.block}], [zeroinitializer, %{before}]"
        w.jump(after)
        w.start(after)
        return w.value(value.element, value.lanes, f"phi {value.type} {incoming}")

    def _fail(self, term: Fail) -> Register:
        w, lane = self.w, word(0)
        if self.lanes and (mask := self.lanes.mask):
            bits = w.value(f"i{mask.lanes}", 0, f"bitcast {mask} to i{mask.lanes}")
            lane = w.intrinsic("cttz", bits, literal("i1", 0))
        details = [w.lane(self(detail), lane) for detail in term.operands]
        details += [word(0)] * (DETAIL_WORDS - len(details))
        w.call("void", "tk_fail", CONTEXT, word(self._check_number(term)), *details)
        return literal(register_type(term.dtype), 0)

    def address(self, tensor: Tensor, offset: Index) -> Register:
        """Emits the address of an element.

        Unrolled copies share everything but a constant, which becomes a displacement.
        """
        element, pointer = memory_type(tensor.dtype), self.pointers[tensor]
        rest, constant = split_constant(offset)
        if isinstance(rest, SymInt):
            table = self._read if rest.reads else self._known
            if (tensor, rest) not in table:
                table[tensor, rest] = self.w.offset(pointer, element, self(rest))
            pointer = table[tensor, rest]
        return self.w.offset(pointer, element, word(constant)) if constant else pointer

    def _reused_load(self, load: Load) -> Register:
        """Emits a load, unless this block already has it for the same lanes."""
        (offset,) = load.operands
        if isinstance(offset, SymInt) and offset.reads:
            return self._load(load.tensor, offset)
        loaded = self._loaded.setdefault(load.tensor, {})
        key = offset, self.w.block, self.lanes if self.varies(offset) else None
        if key not in loaded:
            loaded[key] = self._load(load.tensor, offset)
        return loaded[key]

    def _load(self, tensor: Tensor, offset: Index) -> Register:
        """Emits a load. Scattered lanes are gathered only if shuffles cannot put them in order."""
        line = self._along_lanes(offset) if self.lanes and self.varies(offset) else (offset, 1)
        if self.lanes and (line is None or line[1] != 1):

            def read(first: Index, count: int) -> Register:
                return Access(tensor.dtype, self.address(tensor, first), count).load(self.w)

            count, shuffled = self.lanes.width, None
            if line and tensor in self.private:
                shuffled = column_of_square(self.w, read, *line, count, tensor.shape[0])
            if not shuffled and not self.lanes.mask and self._varying == {self.lanes.var}:
                places = [substitute(offset, {self.lanes.var: lane}) for lane in range(count)]
                shuffled = from_runs(self.w, read, places)
            if shuffled:
                return shuffled
        return self.access(tensor, offset).operand(self.w)

    def access(self, tensor: Tensor, offset: Index, own_lanes: int = 0) -> Access:
        if not self.lanes or not self.varies(offset):
            return Access(tensor.dtype, self.address(tensor, offset))
        count, mask = self.lanes.width, self.lanes.mask
        line = self._along_lanes(offset)
        if line is None:
            return Access(tensor.dtype, self.address(tensor, offset), count, mask)
        first, stride = line
        pointer = self.address(tensor, first)
        if stride != 1:
            steps = self._combine("mul", literals("i64", range(count)), self(stride))
            pointers = self.w.offset(pointer, memory_type(tensor.dtype), steps)
            return Access(tensor.dtype, pointers, count, mask)
        if not mask:
            return Access(tensor.dtype, pointer, count)
        spare: Literal["forbidden", "readable", "private"] = "forbidden"
        # The first lane is inside the buffer, so a whole vector that starts on a boundary is too.
        is_block = self.lanes.is_prefix and (first % count, tensor.shape[0] % count) == (0, 0)
        if count <= own_lanes and is_block:
            return Access(tensor.dtype, pointer, count)
        room = tensor.shape[0] - count - first
        if is_block or (is_nonnegative(first) and is_nonnegative(room)):
            spare = "private" if tensor in self.private else "readable"
        return Access(tensor.dtype, pointer, count, mask, spare)

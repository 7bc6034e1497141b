"""Emits instructions that add a few products to each lane of a vector."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.llvm.memory import Access
from tensorkiln.codegen.llvm.terms import Terms, word
from tensorkiln.codegen.llvm.writer import Register, Writer, literal, memory_type
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.expr import Expr, Load
from tensorkiln.ir.index import Var, high, variable
from tensorkiln.ir.instructions import DeclaredInstruction, strides_of
from tensorkiln.ir.loops import For, Store
from tensorkiln.ir.node import Substitution, substitute


@dataclass(frozen=True, kw_only=True)
class DotProduct(DeclaredInstruction):
    """Declares an instruction that adds a few products to each lane of a vector.

    Its meaning has one row, with a column for each lane. Either operand may be the row, since the
    hardware has a vector of each.
    """

    within_lanes: bool = True
    features: tuple[str, ...]
    """A CPU has it at its full vector width if it has one of these, and no wider vectors."""
    intrinsic: Callable[[int], str]
    """Gives LLVM's name for it at so many lanes."""
    accumulates: bool = True
    """Whether it takes the sums as its first operand. If not, they are added afterwards."""

    @property
    def group(self) -> int:
        """Counts the terms that fill a lane."""
        return INT32.size // self.operand_types[0].size

    @property
    def terms(self) -> int:
        """Counts the most terms that one use of it adds to each lane, a group at a time."""
        return self.stage().reduce_axes[0].high + 1

    def runs_on(self, cpu: Cpu) -> bool:
        offered = {"sse2"} if (cpu.architecture, cpu.vector_bytes) == ("x86_64", 16) else set()
        offered.update(f for f in cpu.features if cpu.vector_bytes < 64 or f.startswith("avx512"))
        return not offered.isdisjoint(self.features)

    def added(self, w: Writer, sums: Register, groups: Sequence[Sequence[Register]]) -> Register:
        """Emits the sums after it, from the two operands of each group."""
        (operands,), name, lanes = groups, self.intrinsic(sums.lanes), sums.lanes
        if self.accumulates:
            return w.call(sums.element, name, sums, *operands, lanes=lanes)
        return w.binary("add", sums, w.call(sums.element, name, *operands, lanes=lanes))


@dataclass(frozen=True, kw_only=True)
class NibbleProduct(DotProduct):
    """Declares a run of instructions that adds up small products in 16 bits, and widens them once.

    Its first operand has only four bits, so neither the pairs nor their sums can overflow.
    """

    accumulates: bool = False
    widening: Callable[[int], str]
    """Names the intrinsic that multiplies 16-bit lanes, and adds each pair of them."""

    def added(self, w: Writer, sums: Register, groups: Sequence[Sequence[Register]]) -> Register:
        lanes, pairs = sums.lanes, []
        for codes, others in groups:
            nibbles = w.binary("and", codes, literal("i8", 15, codes.lanes))
            pairs.append(w.call("i16", self.intrinsic(lanes), nibbles, others, lanes=2 * lanes))
        total, ones = reduce(partial(w.binary, "add"), pairs), literal("i16", 1, 2 * lanes)
        return w.binary("add", sums, w.call("i32", self.widening(lanes), total, ones, lanes=lanes))


def emit_dot_product(
    terms: Terms, dot: DotProduct, lane: Var, loop: For, place: Substitution
) -> None:
    """Emits `loop`, which is the instruction's inner one. Each group is loaded as one int32."""
    assert terms.lanes
    w, store, count, cpu = terms.w, loop.body, terms.lanes.width, terms.w.module.cpu
    extent, group = place(loop.extent), dot.group
    if not isinstance(store, Store) or extent not in range(group, dot.terms + 1, group):
        raise ScheduleError(f"{dot.name} needs a loop of exactly {dot.terms} terms, with no tail")
    # LLVM would abort the process on an instruction that the CPU lacks.
    if not dot.runs_on(cpu) or count != cpu.vector_bytes // INT32.size:
        raise ScheduleError(f"this CPU has no {dot.name} with {count} lanes")
    terms.forget_reads()
    term, value = variable("term", group), place(store.value)
    groups = [
        _operands(terms, dot, substitute(value, {loop.var: first + term.value}), lane, term)
        for first in range(0, high(extent), group)
    ]
    access = terms.access(store.tensor, place(store.indices[0]), store.own_lanes)
    sums = dot.added(w, w.splat(access.load(w), count), groups)
    access.store(w, sums if access.lanes else w.lane(sums, word(0)))
    terms.forget_loads(store.tensor)


def _operands(terms: Terms, dot: DotProduct, value: Expr, lane: Var, term: Var) -> list[Register]:
    """Loads the operands of one group of terms, if they lie as the instruction reads them."""
    for loads in dot.matches(value):
        offsets = [load.operands[0] for load in loads]
        # With a single lane, the lane's variable is gone from every index.
        across = strides_of(lane, offsets)
        is_across = not lane.high or set(across) == {0, dot.group}
        if is_across and strides_of(term, offsets) == (1, 1):
            return [
                _groups(terms, load, dot.group, {term: 0, lane: 0}, is_shared=stride == 0)
                for load, stride in zip(loads, across, strict=True)
            ]
    raise ScheduleError(f"the operands do not lie in groups, as {dot.name} reads them")


def _groups(
    terms: Terms, load: Load, group: int, start: dict[Var, int], is_shared: bool
) -> Register:
    """Loads an operand's group for each lane, or the one that all lanes share."""
    assert terms.lanes
    w, count, first = terms.w, terms.lanes.width, substitute(load.operands[0], start)
    fits = is_shared or is_nonnegative(load.tensor.shape[0] - first - count * group)
    address, mask = terms.address(load.tensor, first), None if fits else terms.lanes.mask
    words = Access(INT32, address, 0 if is_shared else count, mask, alignment=1).load(w)
    narrow = Register(memory_type(load.dtype), "", count * group)
    return w.value(
        narrow.element, narrow.lanes, f"bitcast {w.splat(words, count)} to {narrow.type}"
    )

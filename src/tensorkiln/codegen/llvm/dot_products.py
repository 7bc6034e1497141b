"""Emits instructions that add a few products to each lane of a vector."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.llvm.memory import Access
from tensorkiln.codegen.llvm.terms import Terms, word
from tensorkiln.codegen.llvm.writer import Register, memory_type
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.expr import Load
from tensorkiln.ir.index import Var
from tensorkiln.ir.instructions import DeclaredInstruction, strides_of
from tensorkiln.ir.loops import For, Store
from tensorkiln.ir.node import Substitution, substitute


@dataclass(frozen=True, kw_only=True)
class DotProduct(DeclaredInstruction):
    """Declares an instruction that adds a few products to each lane of a vector.

    Its meaning has one row, with a column for each lane. A lane's terms fill 32 bits.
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
        """Counts the terms that it adds to each lane."""
        return self.stage().reduce_axes[0].high + 1

    def runs_on(self, cpu: Cpu) -> bool:
        offered = {"sse2"} if (cpu.architecture, cpu.vector_bytes) == ("x86_64", 16) else set()
        offered.update(f for f in cpu.features if cpu.vector_bytes < 64 or f.startswith("avx512"))
        return not offered.isdisjoint(self.features)


def emit_dot_product(
    terms: Terms, dot: DotProduct, lane: Var, loop: For, place: Substitution
) -> None:
    """Emits `loop`, which is the instruction's inner one. Each group is loaded as one int32."""
    assert terms.lanes
    w, store, count, cpu = terms.w, loop.body, terms.lanes.count, terms.w.module.cpu
    if not isinstance(store, Store) or place(loop.extent) != dot.group:
        raise ScheduleError(f"{dot.name} needs a loop of exactly {dot.group} terms, with no tail")
    # LLVM would abort the process on an instruction that the CPU lacks.
    if not dot.runs_on(cpu) or count != cpu.vector_bytes // INT32.size:
        raise ScheduleError(f"this CPU has no {dot.name} with {count} lanes")
    _, across, along = (strides[1:] for strides, _ in dot.axes(count))
    for loads in dot.matches(place(store.value)):
        offsets = [load.operands[0] for load in loads]
        # With a single lane, the lane's variable is gone from every index.
        is_across = not lane.high or strides_of(lane, offsets) == across
        if is_across and strides_of(loop.var, offsets) == along:
            break
    else:
        raise ScheduleError(f"the operands do not lie in groups, as {dot.name} reads them")
    terms.forget_reads()
    operands = [
        _groups(terms, load, dot.group, {loop.var: 0, lane: 0}, is_shared=stride == 0)
        for load, stride in zip(loads, across, strict=True)
    ]
    access = terms.access(store.tensor, place(store.indices[0]), store.overruns)
    sums, element = w.splat(access.load(w), count), memory_type(store.tensor.dtype)
    if dot.accumulates:
        sums = w.call(element, dot.intrinsic(count), sums, *operands, lanes=count)
    else:
        sums = w.binary("add", sums, w.call(element, dot.intrinsic(count), *operands, lanes=count))
    access.store(w, sums if access.lanes else w.lane(sums, word(0)))


def _groups(
    terms: Terms, load: Load, group: int, start: dict[Var, int], is_shared: bool
) -> Register:
    """Loads an operand's group for each lane, or the one that all lanes share."""
    assert terms.lanes
    w, count, first = terms.w, terms.lanes.count, substitute(load.operands[0], start)
    fits = is_shared or is_nonnegative(load.tensor.shape[0] - first - count * group)
    address, mask = terms.address(load.tensor, first), None if fits else terms.lanes.mask
    words = Access(INT32, address, 0 if is_shared else count, mask, alignment=1).load(w)
    narrow = Register(memory_type(load.dtype), "", count * group)
    return w.value(
        narrow.element, narrow.lanes, f"bitcast {w.splat(words, count)} to {narrow.type}"
    )

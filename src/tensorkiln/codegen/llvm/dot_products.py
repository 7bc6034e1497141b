"""How each dot-product instruction is spelled in LLVM."""

from __future__ import annotations

from tensorkiln.base.dtypes import INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.llvm.memory import Access
from tensorkiln.codegen.llvm.terms import Terms, word
from tensorkiln.codegen.llvm.writer import Value, Writer, mangled, memory_type
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.index import Var, stride_of
from tensorkiln.ir.intrinsics import DotProduct
from tensorkiln.ir.loops import For, Store
from tensorkiln.ir.node import Substitution, substitute

_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def emit_dot_product(
    terms: Terms, dot: DotProduct, lane: Var, loop: For, place: Substitution
) -> None:
    """`loop` is the instruction's inner loop. Each group is loaded as one int32."""
    assert terms.lanes
    w, store, count = terms.w, loop.body, terms.lanes.count
    loads = dot.operands_of(place(store.value)) if isinstance(store, Store) else None
    if loads is None or not isinstance(store, Store) or place(loop.extent) != dot.group:
        raise ScheduleError(f"{dot.name} needs a loop of exactly {dot.group} terms, with no tail")
    terms.forget_reads()
    words = []
    for load, step in zip(loads, (0, dot.group), strict=True):
        (offset,) = load.operands
        # With a single lane, the lane's variable is gone from every index.
        steps = stride_of(offset, loop.var), stride_of(offset, lane) if lane.high else step
        if steps != (1, step):
            raise ScheduleError(
                f"{load.tensor.name} does not lie in groups, as {dot.name} reads it"
            )
        first = substitute(offset, {loop.var: 0, lane: 0})
        fits = is_nonnegative(load.tensor.shape[0] - first - count * dot.group)
        mask = terms.lanes.mask if step and not fits else None
        access = Access(
            INT32, terms.address(load.tensor, first), count if step else 0, mask, alignment=1
        )
        words.append(w.splat(access.load(w), count))
    sums = terms.access(store.tensor, place(store.indices[0]), store.overruns)
    updated = _instruction(w, dot, w.splat(sums.load(w), count), *words)
    sums.store(w, updated if sums.lanes else w.lane(updated, word(0)))


def _instruction(w: Writer, dot: DotProduct, sums: Value, left: Value, right: Value) -> Value:
    """All three are vectors of int32, each lane of an operand holding one group."""
    cpu, lanes = w.module.cpu, sums.lanes
    # LLVM would abort the process on an instruction that the CPU lacks.
    if not dot.runs_on(cpu) or lanes != cpu.vector_bytes // 4:
        raise ScheduleError(f"this CPU has no {dot.name} with {lanes} lanes")
    narrow = Value(memory_type(dot.left), "", lanes * dot.group)
    operands = [
        w.value(narrow.element, narrow.lanes, f"bitcast {operand} to {narrow.type}")
        for operand in (left, right)
    ]
    if dot.name == "vpmaddwd":
        return w.binary(
            "add", sums, w.call("i32", f"llvm.x86.{_PMADDWD[lanes]}", *operands, lanes=lanes)
        )
    if dot.name == "sdot":
        name = f"llvm.aarch64.neon.sdot.{mangled(sums)}.{mangled(narrow)}"
    else:
        name = f"llvm.x86.avx512.{dot.name}.{32 * lanes}"
    return w.call("i32", name, sums, *operands, lanes=lanes)

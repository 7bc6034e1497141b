"""Rewrites what a warp does together as what each of its lanes does. Indices must be flat already.

Afterwards the only loops over threads are `thread.x` and `thread.y`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tensorkiln.base.dtypes import INT32
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.expr import Expr, Load, call, const, guard, loads_in, local, nonnegative
from tensorkiln.ir.index import Index, Var, stride_of, variable
from tensorkiln.ir.loops import For, Statement, Store, map_children, map_terms, statements_in
from tensorkiln.ir.node import Substitution, variables_of
from tensorkiln.ir.tensor import REDUCERS
from tensorkiln.targets.gpu.codegen.accesses import Touched, allocated_in, has_loop
from tensorkiln.targets.gpu.instructions import LANES, OLDEST_ARCH, WarpInstruction
from tensorkiln.targets.gpu.vocabulary import SHARED, SHUFFLED, SPREAD, THREAD_X, THREAD_Y, WARP

SHUFFLE = "TK_SHUFFLE"
_LANE = variable("#lane", LANES)
_ROW_BYTES = 16


@dataclass(frozen=True, kw_only=True)
class WarpCall(loops.Invoke):
    """Executes a lane's part of an instruction. Its arguments are the elements of the fragments."""

    instruction: WarpInstruction

    @property
    def results(self) -> tuple[Expr, ...]:
        return self.arguments[: len(self.instruction.fragments[0](0))]

    def grouped(self, texts: Sequence[str]) -> Iterator[Sequence[str]]:
        for fragment in self.instruction.fragments:
            count = len(fragment(0))
            yield texts[:count]
            texts = texts[count:]


def needs_whole_warps(statement: Statement) -> bool:
    calls = (each for each in statements_in(statement) if isinstance(each, loops.Invoke))
    return any(isinstance(each, WarpCall) or each.function == SHUFFLE for each in calls)


def by_lanes(body: Statement, arch: int) -> Statement:
    return _LaneRewriter(body, arch).of(body)


class _LaneRewriter:
    def __init__(self, body: Statement, arch: int) -> None:
        self._arch = arch
        self._spread, self._shared = allocated_in(body, SPREAD), allocated_in(body, SHARED)
        self._private = self._spread | allocated_in(body, loops.LOCAL)

    def of(self, statement: Statement) -> Statement:
        if not isinstance(statement, For):
            return map_children(statement, self.of)
        kind = statement.kind
        if isinstance(kind, WarpInstruction):
            return For(_LANE, LANES, self._instruction(statement, kind), THREAD_X)
        if kind is SHUFFLED:
            return self._groups(For(variable("#group", 1), 1, statement, THREAD_X), LANES)
        if kind is THREAD_X:
            inside = [each for each in statements_in(statement.body) if isinstance(each, For)]
            if any(isinstance(each.kind, WarpInstruction) for each in inside):
                raise ScheduleError(f"a warp's instruction cannot be inside {statement.var}")
            if terms := [ceiling(each.extent) for each in inside if each.kind is SHUFFLED]:
                return self._groups(statement, 1 << (max(*terms, 1) - 1).bit_length())
        if kind is WARP:
            if has_loop(statement.body, WARP, THREAD_Y):
                raise ScheduleError(f"the lanes of {statement.var} can only be {THREAD_X.name}")
            self._check_no_exchange(statement)
            statement = replace(statement, kind=THREAD_Y)
        return map_children(statement, self.of)

    def _check_no_exchange(self, loop: For) -> None:
        """Refuses lanes that would meet in memory, since no barrier is placed between them."""
        for tensor in frozenset.intersection(*Touched.by(loop, self._private)):
            raise ScheduleError(
                f"the lanes of {loop.var} write and read {tensor.name}: make it {SPREAD.name}"
            )

    def _groups(self, loop: For, width: int) -> For:
        """Gives each iteration of a thread loop so many lanes, for the shuffled loops in it."""
        if not isinstance(loop.extent, int) or width > LANES or loop.extent * width % LANES:
            raise ScheduleError(f"{loop.var} and the shuffled loop in it must fill whole warps")
        self._check_no_exchange(loop)
        thread = variable(loop.var.name, loop.extent * width)
        member = thread % width

        def within(statement: Statement) -> Statement:
            if isinstance(statement, For) and statement.kind is SHUFFLED:
                return loops.Block(tuple(map(within, _butterfly(statement, member, width))))
            if isinstance(statement, Store) and statement.tensor not in self._private:
                return loops.branch(nonnegative(-member), statement)
            tests = loops.terms_in(statement) if isinstance(statement, For | loops.If) else ()
            if any(thread in variables_of(x) for x in tests) and has_loop(statement, SHUFFLED):
                raise ScheduleError(f"only some lanes of {loop.var} would reach its shuffles")
            return map_children(statement, within)

        body = map_terms(loop.body, Substitution({loop.var: thread // width}))
        return For(thread, thread.extent, within(body), THREAD_X)

    def _instruction(self, loop: For, instruction: WarpInstruction) -> Statement:
        if self._arch < OLDEST_ARCH:
            raise ScheduleError(f"{instruction.name} needs sm_{OLDEST_ARCH} or later")
        own, (nest, inner) = instruction.stage(), _perfect_nest(loop)
        axes = (own.axes + own.reduce_axes)[: max(len(nest), len(own.axes))]
        if [each.extent for each in nest] != [axis.extent for axis in axes]:
            sizes = " by ".join(str(axis.extent) for axis in own.axes + own.reduce_axes)
            raise ScheduleError(f"{instruction.name} takes whole loops of {sizes}, at {loop.var}")
        loop_of = {axis: each.var for axis, each in zip(axes, nest, strict=True)}
        results = [_placing(loop_of, own.axes, at) for at in instruction.fragments[0](_LANE)]
        if len(axes) < len(own.axes + own.reduce_axes):  # It starts the sums, or carries them.
            return loops.Block(tuple(map_terms(inner, place) for place in results))
        if not isinstance(inner, Store) or inner.tensor not in self._spread:
            raise ScheduleError(f"the result of {instruction.name} must be {SPREAD.name}")
        arguments = [place(inner.tensor[inner.indices]) for place in results]
        patterns = loads_in(own.values)
        loads = _operands(instruction, inner.value, patterns, loop_of)
        for pattern, load, fragment in zip(patterns, loads, instruction.fragments[1:], strict=True):
            elements = [_placing(loop_of, pattern.operands, at)(load) for at in fragment(_LANE)]
            if instruction.reads_rows:
                self._check_row(load, loop_of[pattern.operands[-1]], elements[0], instruction)
            arguments += elements
        return WarpCall(instruction.name, tuple(arguments), instruction=instruction)

    def _check_row(self, load: Load, along: Var, first: Load, instruction: WarpInstruction) -> None:
        is_aligned = first.operands[0] * load.dtype.size % _ROW_BYTES == 0
        if (
            load.tensor not in self._shared
            or stride_of(load.operands[0], along) != 1
            or not is_aligned
        ):
            raise ScheduleError(
                f"{instruction.name} reads aligned rows of {_ROW_BYTES} bytes of shared memory, "
                f"and {load.tensor.name} does not lie so"
            )


def _perfect_nest(statement: Statement) -> tuple[list[For], Statement]:
    nest = []
    while isinstance(statement, For):
        nest.append(statement)
        statement = statement.body
    return nest, statement


def _placing(loop_of: dict[Var, Var], axes: Sequence[Var], at: Sequence[Index]) -> Substitution:
    return Substitution({loop_of[axis]: index for axis, index in zip(axes, at, strict=True)})


def _operands(
    instruction: WarpInstruction, value: Expr, patterns: Sequence[Load], loop_of: dict[Var, Var]
) -> Sequence[Load]:
    """Orders a value's loads so that each varies with only the loops that its operand does."""
    others = [{var for axis, var in loop_of.items() if axis not in x.operands} for x in patterns]
    for loads in instruction.matches(value):
        if all(x.variables.isdisjoint(rest) for x, rest in zip(loads, others, strict=True)):
            return loads
    raise ScheduleError(f"the loops of {instruction.name} must be its rows, columns and depth")


def _butterfly(loop: For, member: Index, width: int) -> Iterator[Statement]:
    store = loop.body
    if not (isinstance(store, Store) and store.combine) or loop.var in variables_of(*store.indices):
        raise ScheduleError(f"{loop.var} is shuffled, so it must reduce by a single operation")
    tensor = store.tensor
    (identity,) = REDUCERS[store.combine].identity([tensor.dtype])
    term = Substitution({loop.var: member})(store.value)
    value = guard(nonnegative(loop.extent - 1 - member), term, identity)
    for step in reversed(range(width.bit_length() - 1)):
        own, other = (local(f"{tensor.name}.{x}{step}", tensor.dtype) for x in ("own", "other"))
        yield loops.Let(own, value)
        yield loops.Invoke(SHUFFLE, (own, const(1 << step, INT32)), other)
        value = call(store.combine, own, other)
    yield replace(store, value=value)

"""Emits functions of the loop IR. This is where loops are unrolled, vectorised and threaded."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.errors import ScheduleError
from tensorkiln.codegen.legalise import legalise
from tensorkiln.codegen.llvm import arithmetic
from tensorkiln.codegen.llvm.braiding import Braid, braids_of
from tensorkiln.codegen.llvm.dot_products import DotProduct, emit_dot_product
from tensorkiln.codegen.llvm.polling import STRETCH, Countdown, WorkBounds
from tensorkiln.codegen.llvm.terms import CONTEXT, Lanes, Terms, word
from tensorkiln.codegen.llvm.writer import Module, Register, Writer, literal, literals, memory_type
from tensorkiln.codegen.memory_plan import Workspace, buffer_bytes, workspace_of
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.expr import FALSE, TRUE, Call, Expr, Fail, nonnegative
from tensorkiln.ir.index import Index, Var, low
from tensorkiln.ir.loops import Allocate, For, Function, Statement, Store
from tensorkiln.ir.node import Substitution
from tensorkiln.ir.tensor import REDUCERS
from tensorkiln.runtime.abi import ALIGNMENT

_WORKSPACE = Register("ptr", "%workspace")
_TILE_VECTORS = range(5, 33)
"""A local buffer of so many vectors is a register tile. Fewer are cheap to spill."""
_PARALLEL_LOOPS_PER_POLL = 16


@dataclass(frozen=True)
class EmittedKernel:
    text: str
    workspace: Workspace
    checks: tuple[Fail, ...]
    """By the number, from 1, that each reports."""


def emit_kernel(function: Function, cpu: Cpu) -> EmittedKernel:
    """Emits a kernel, whose C signature has the context and the workspace before its own."""
    function = legalise(function, arithmetic.native_types(cpu))
    unit = _Unit(Module(cpu), function.name, workspace_of(function.body), [], WorkBounds())
    emitter = _Emitter(unit)
    parameters = [str(CONTEXT), "ptr noalias %workspace", *emitter.take_parameters(function, True)]
    emitter.statement(function.body)
    emitter.w.do("ret void")
    emitter.w.define(f"void @{function.name}({', '.join(parameters)})")
    return EmittedKernel(unit.module.text(), unit.workspace, tuple(unit.checks))


def emit_host(function: Function, cpu: Cpu) -> str:
    """Emits a host function, which returns an int64 status: 0 if it runs to its end."""
    function = legalise(function, arithmetic.native_types(cpu))
    unit = _Unit(Module(cpu), function.name, Workspace(0, 0), [], None)
    emitter = _Emitter(unit)
    parameters = emitter.take_parameters(function, False)
    emitter.statement(function.body)
    emitter.w.do("ret i64 0")
    emitter.w.define(f"i64 @{function.name}({', '.join(parameters)})")
    return unit.module.text()


@dataclass
class _Unit:
    """Holds what a function shares with the tasks that are outlined from it."""

    module: Module
    name: str
    workspace: Workspace
    checks: list[Fail]
    work: WorkBounds | None
    """None for the host program, whose polls are statements of its own."""

    def check_number(self, check: Fail) -> int:
        for number, known in enumerate(self.checks, 1):
            if (known.message, known.origin) == (check.message, check.origin):
                return number
        self.checks.append(check)
        return len(self.checks)


class _Emitter:
    def __init__(self, unit: _Unit) -> None:
        self._unit = unit
        self.w = Writer(unit.module)
        self._terms = Terms(self.w, unit.check_number)
        self._unrolled: dict[Var, int] = {}
        self._place = Substitution({})
        self._scratch = _WORKSPACE
        self._scratch_used: Index = 0
        self._countdown = Countdown(self.w)
        self._has_tile = False

    def take_parameters(self, function: Function, distinct: bool) -> list[str]:
        parameters = []
        for number, (tensor, _) in enumerate(function.buffers):
            self._terms.pointers[tensor] = Register("ptr", f"%buffer{number}")
            parameters.append(f"ptr {'noalias ' * distinct}%buffer{number}")
        for number, symbol in enumerate(function.symbols):
            self._terms.bind(symbol, Register("i64", f"%size{number}"))
            parameters.append(f"i64 %size{number}")
        return parameters

    def _value(self, term: Any) -> Register:
        return self._terms(self._place(term))

    def statement(self, statement: Statement) -> None:
        w, terms = self.w, self._terms
        terms.forget_reads()
        match statement:
            case Store():
                self._store(statement, self._place)
            case loops.Block(body):
                with terms.scope():
                    for child in body:
                        self.statement(child)
            case For():
                self._for(statement)
            case loops.If(condition, body, otherwise):
                self._if(self._place(condition), partial(self.statement, body), otherwise)
            case Allocate():
                self._allocate(statement)
            case loops.Let(name, value):
                terms.bind(name, self._value(value))
            case loops.While():
                self._while(statement)
            case loops.Prefetch(tensor, (offset,), distance, level):
                element = terms.address(tensor, self._place(offset))
                address = w.offset(element, "i8", self._value(distance))
                read, locality, data = (literal("i32", n) for n in (0, 4 - level, 1))
                w.call("void", "llvm.prefetch.p0", address, read, locality, data)
            case loops.Map(tensor, address):
                terms.pointers[tensor] = w.convert("inttoptr", self._value(address), "ptr")
            case loops.Invoke(function, arguments, result):
                values = map(self._value, arguments)
                returned = w.call("void" if result is None else "i64", function, *values)
                if result is not None:
                    terms.bind(result, returned)
            case loops.Return(status):
                w.do(f"ret {self._value(status)}")
                w.start(w.fresh("unreachable"))
        if isinstance(statement, Store):
            # A kernel's tensors are distinct, but the host program maps its own anywhere.
            terms.forget_loads(statement.tensor if self._unit.work else None)
        elif not isinstance(statement, For | loops.Block | loops.If | loops.Prefetch):
            terms.forget_loads()  # It may have written any tensor, or given a name another value.

    def _store(self, store: Store, place: Substitution) -> None:
        w, terms, dtype = self.w, self._terms, store.tensor.dtype
        value, op = place(store.value), store.combine
        access = terms.access(store.tensor, place(store.indices[0]), store.own_lanes)
        if op is None:
            access.store(w, terms(value))
            return
        if terms.lanes and not access.lanes:
            spread = w.splat(terms(value), terms.lanes.width)
            if terms.lanes.mask:
                identity = terms(REDUCERS[op].identity([dtype])[0])
                spread = w.select(terms.lanes.mask, spread, w.splat(identity, spread.lanes))
            operands = [arithmetic.across_lanes(w, op, dtype, spread)]
        elif op == "add" and dtype.is_float and isinstance(value, Call) and value.op == "mul":
            op, operands = "fma", [terms(factor) for factor in value.operands]
        else:
            operands = [terms(value)]
        operands = [w.splat(operand, access.lanes) for operand in operands]
        access.store(w, arithmetic.operation(w, op, dtype, *operands, access.load(w)))

    def _if(self, condition: Expr, body: Callable[[], None], otherwise: Statement) -> None:
        w, terms = self.w, self._terms
        if condition is TRUE or condition is FALSE:
            body() if condition is TRUE else self.statement(otherwise)
            return
        test = terms(condition)
        if test.lanes:
            self._when(*terms.narrowed(test), body, None)
            if otherwise != loops.Block(()):
                opposite = w.binary("xor", test, literal("i1", 1, test.lanes))
                self._when(*terms.narrowed(opposite), partial(self.statement, otherwise), None)
        else:
            self._when(test, None, body, otherwise)

    def _when(
        self,
        test: Register,
        mask: Register | None,
        body: Callable[[], None],
        otherwise: Statement | None,
    ) -> None:
        w = self.w
        then, other, after = w.fresh("then"), w.fresh("else"), w.fresh("join")
        w.fork(test, then, other)
        w.start(then)
        with self._terms.scope(mask):
            body()
        w.jump(after)
        w.start(other)
        if otherwise is not None:
            with self._terms.scope():
                self.statement(otherwise)
        w.jump(after)
        w.start(after)

    def _while(self, loop: loops.While) -> None:
        w = self.w
        head, inside, after = w.fresh("while"), w.fresh("do"), w.fresh("done")
        w.jump(head)
        w.start(head)
        with self._terms.scope():
            w.fork(self._value(loop.condition), inside, after)
            w.start(inside)
            self.statement(loop.body)
        if work := self._unit.work:
            self._charge(word(work.per_trip(loop)))
        w.jump(head)
        w.start(after)

    def _allocate(self, allocation: Allocate) -> None:
        tensor, terms, used = allocation.tensor, self._terms, self._scratch_used
        had_tile = self._has_tile
        if allocation.scope is loops.LOCAL:
            vectors = allocation.storage.size * tensor.dtype.size // self.w.module.cpu.vector_bytes
            self._has_tile |= vectors in _TILE_VECTORS
            type = f"[{allocation.storage.size} x {memory_type(tensor.dtype)}]"
            terms.pointers[tensor] = self.w.stack(type, ALIGNMENT)
        elif allocation.scope is loops.SCRATCH:
            terms.pointers[tensor] = self.w.offset(self._scratch, "i8", terms(used))
            self._scratch_used = used + buffer_bytes(allocation)
        else:
            raise ScheduleError(f"a CPU has no {allocation.scope.name} memory")
        terms.private.add(tensor)
        with terms.scope():
            self.statement(allocation.body)
        del terms.pointers[tensor]
        self._scratch_used, self._has_tile = used, had_tile

    def _for(self, loop: For) -> None:
        extent = self._place(loop.extent)
        if isinstance(loop.kind, DotProduct):
            raise ScheduleError(f"{loop.kind.name} needs a vectorised loop right around it")
        if isinstance(inner := loop.body, For) and isinstance(inner.kind, DotProduct):
            dot = partial(emit_dot_product, self._terms, inner.kind, loop.var, inner, self._place)
            self._in_lanes(loop, extent, dot, least=self._unit.module.cpu.vector_bytes // 4)
            return
        if loop.kind not in (loops.SERIAL, loops.PARALLEL, loops.UNROLLED, loops.VECTORISED):
            raise ScheduleError(f"a CPU has no {loop.kind.name} loops")
        if braids := braids_of(loop, self._unrolled) if self._unit.work else ():
            for braid in braids:
                self._in_lanes(braid.vector, braid.extent, partial(self._braid, braid))
        elif loop.kind is loops.UNROLLED or loop.var.high == 0 or extent in (0, 1):
            self._unroll(loop, extent)
        elif loop.kind is loops.VECTORISED:
            self._in_lanes(loop, extent, partial(self.statement, loop.body))
        elif loop.kind is loops.PARALLEL:
            self._parallel(loop, extent)
        else:
            self._serial(loop, word(0), self._terms(extent), low(extent) > 0)

    def _unroll(self, loop: For, extent: Index) -> None:
        outer = self._unrolled, self._place
        for number in range(min(ceiling(extent), loop.var.high + 1)):
            self._unrolled = {**outer[0], loop.var: number}
            self._place = Substitution(self._unrolled)
            body = partial(self.statement, loop.body)
            self._if(nonnegative(extent - 1 - number), body, loops.Block(()))
        self._unrolled, self._place = outer

    def _in_lanes(self, loop: For, extent: Index, body: Callable[[], None], least: int = 2) -> None:
        """Emits `body` with a lane for each iteration of the loop, unless there is none."""
        terms = self._terms
        count = max(least, 1 << (ceiling(extent) - 1).bit_length())
        if isinstance(loop.body, Store) and loop.body.own_lanes.bit_count() == 1:
            # A narrower last vector of a tile would need broadcasts, and so registers, of its own.
            count = max(count, loop.body.own_lanes)

        def emit() -> None:
            with terms.vector_scope():
                terms.lanes = Lanes(loop.var, count)
                if extent != count:
                    terms.lanes = Lanes(loop.var, count, terms.lanes_where(extent - 1, -1))
                terms.bind(loop.var, _lane_numbers(count))
                body()

        self._if(nonnegative(extent - 1), emit, loops.Block(()))

    def _braid(self, braid: Braid) -> None:
        self._terms.forget_reads()
        for operation in braid.steps():
            self._terms(operation)
        for place in braid.places:
            self._store(braid.store, place)
        self._terms.forget_loads(braid.store.tensor)

    def _serial(self, loop: For, first: Register, stop: Register, runs: bool) -> None:
        w, work = self.w, self._unit.work
        charge = word(work.per_trip(loop)) if work and work.is_long(loop) else None
        before, head, after = w.block, w.fresh("loop"), w.fresh("done")
        if runs:
            w.jump(head)
        else:
            w.fork(w.compare("icmp slt", first, stop), head, after)
        w.start(head)
        counter, phi = Register("i64", w.fresh("%i")), w.placeholder()
        with self._terms.scope():
            self._terms.bind(loop.var, counter)
            self.statement(loop.body)
        if charge:
            self._charge(charge)
        following = w.binary("add nuw nsw", counter, word(1))
        incoming = f"[{first.name}, %{before}], [{following.name}, %{w.block}]"
        w.fill(phi, f"{counter.name} = phi i64 {incoming}")
        w.fork(w.compare("icmp slt", following, stop), head, after)
        w.start(after)

    def _charge(self, work: Register) -> None:
        self._countdown.charge(work, may_poll=not self._has_tile)

    def _parallel(self, loop: For, extent: Index) -> None:
        """Outlines the loop. The pool calls a wrapper, which unpacks a closure into arguments."""
        w, terms, unit = self.w, self._terms, self._unit
        pointers, variables = dict(terms.pointers), terms.bound()
        captured = [CONTEXT, _WORKSPACE, *pointers.values(), *variables.values()]
        inside = [Register(value.element, f"%captured{n}") for n, value in enumerate(captured)]
        inside[:2] = CONTEXT, _WORKSPACE

        task = _Emitter(unit)
        task._unrolled, task._place = self._unrolled, self._place
        task._terms.pointers.update(zip(pointers, inside[2:], strict=False))
        for variable, value in zip(variables, inside[2 + len(pointers) :], strict=True):
            task._terms.bind(variable, value)
        own = task.w.binary("mul", _THREAD, task._terms(unit.workspace.per_thread))
        start = task.w.binary("add", own, task._terms(unit.workspace.shared))
        task._scratch = task.w.offset(_WORKSPACE, "i8", start)
        task._serial(loop, _FIRST, _STOP, runs=True)
        task.w.do("ret void")
        name = f"{unit.name}.task{len(unit.module.definitions)}"
        # Each pointer is the only way to its bytes, which LLVM can be told only of arguments.
        declared = (str(v).replace("ptr", "ptr noalias") for v in (*inside, _FIRST, _STOP, _THREAD))
        task.w.define(f"internal void @{name}({', '.join(declared)}) noinline")
        _define_wrapper(unit.module, name, inside)

        closure = w.stack(f"[{len(captured)} x i64]", 8)
        for number, value in enumerate(captured):
            w.do(f"store {value}, {w.offset(closure, 'i64', word(number))}")
        w.call(
            "void",
            "tk_parallel",
            CONTEXT,
            Register("ptr", f"@{name}.entry"),
            closure,
            terms(extent),
        )
        terms.forget_loads()
        if unit.work and unit.work.has_long_loop(loop):
            self._countdown.return_if_stopped()
            self._charge(word(STRETCH // _PARALLEL_LOOPS_PER_POLL))


_FIRST, _STOP, _THREAD = (Register("i64", name) for name in ("%first", "%stop", "%thread"))


@cache
def _lane_numbers(count: int) -> Register:
    return literals("i64", range(count))


def _define_wrapper(module: Module, task: str, captured: Iterable[Register]) -> None:
    w, closure = Writer(module), Register("ptr", "%closure")
    arguments = [
        w.value(value.element, 0, f"load {value.type}, {w.offset(closure, 'i64', word(number))}")
        for number, value in enumerate(captured)
    ]
    w.do(f"call void @{task}({', '.join(map(str, [*arguments, _FIRST, _STOP, _THREAD]))})")
    w.do("ret void")
    w.define(f"internal void @{task}.entry({closure}, {_FIRST}, {_STOP}, {_THREAD})")

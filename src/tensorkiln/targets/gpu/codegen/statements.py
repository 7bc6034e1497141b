"""Prints a function of the loop IR as a GPU's kernels, one for each launch.

They all have the same parameters: pointers to the status words, the workspace and each buffer, and
then, as int64, the number to add to that of a failed check, and each symbol.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.errors import ScheduleError, UnsupportedError
from tensorkiln.codegen.legalise import legalise
from tensorkiln.codegen.memory_plan import buffer_bytes
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.expr import Call, Expr, Fail, Guard, Load, NonNegative, nonnegative
from tensorkiln.ir.index import Index, Var, maximum, round_up, stride_of, unravel, variable
from tensorkiln.ir.loops import Allocate, For, Function, Statement, Store
from tensorkiln.ir.node import Rewriter, Term, substitute, variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.manifest import DeviceEntry
from tensorkiln.targets.gpu.codegen import arithmetic
from tensorkiln.targets.gpu.codegen.arithmetic import memory_type, value_type
from tensorkiln.targets.gpu.codegen.barriers import with_barriers
from tensorkiln.targets.gpu.codegen.dialects import DIALECTS
from tensorkiln.targets.gpu.codegen.float64 import float64_prelude
from tensorkiln.targets.gpu.codegen.launches import Launch, launches_of
from tensorkiln.targets.gpu.codegen.registers import unspread
from tensorkiln.targets.gpu.codegen.terms import GpuTerms, index_type
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.vocabulary import BLOCK, THREAD_X, THREAD_Y, THREADS

VECTOR = 4
"""The float32 elements of the widest load."""
_VECTOR_BYTES = VECTOR * FLOAT32.size
_THREAD_NAMES = {THREAD_X: "tx", THREAD_Y: "ty"}


@dataclass(frozen=True)
class EmittedSource:
    text: str
    entries: tuple[DeviceEntry, ...]
    blocks: tuple[Index, ...]
    """For each entry."""
    workspace: Index
    checks: tuple[Fail, ...]
    """By the number, from 1, that each reports."""


def emit_source(function: Function, gpu: Gpu) -> EmittedSource:
    """Prints a function's kernels. Raises `ScheduleError` if it is past the device's limits."""
    function, dialect = legalise(function), DIALECTS[gpu.kind]
    pointers, words = 2 + len(function.buffers), 1 + len(function.symbols)
    if pointers * dialect.pointer_bytes + 8 * words > gpu.parameter_bytes:
        raise UnsupportedError(
            f"a kernel with {len(function.buffers)} tensors has more parameters than {gpu.kind} "
            "allows. Split the node that reads or writes so many."
        )
    checks: list[Fail] = []
    launches = [launch for launch in launches_of(function.body) if launch.blocks != 0]
    printers = [_Printer(function, launch, checks) for launch in launches]
    entries = [
        DeviceEntry(f"{function.name}_{number}", launch.threads, printer.shared_bytes)
        for number, (launch, printer) in enumerate(zip(launches, printers, strict=True))
    ]
    for entry in entries:
        if excess := entry.exceeds(gpu.max_threads, gpu.shared_bytes):
            raise ScheduleError(excess)
    text = "".join(x.text(entry.name) for x, entry in zip(printers, entries, strict=True))
    return EmittedSource(
        dialect.prelude + float64_prelude(text, dialect.may_lack_float64) + text,
        tuple(entries),
        tuple(launch.blocks for launch in launches),
        maximum(0, *(printer.scratch_end for printer in printers)),
        tuple(checks),
    )


class _Printer:
    def __init__(self, function: Function, launch: Launch, checks: list[Fail]) -> None:
        self._function, self._launch, self._checks = function, launch, checks
        self._terms = t = GpuTerms(self._check_number)
        self.shared_bytes, self.scratch_end = 0, launch.scratch_end
        self._declarations: list[str] = []
        """Of shared memory, which OpenCL allows only at the top of a kernel."""
        self._private: set[Tensor] = set()
        self._in_thread = False

        self._block = variable("#block", launch.blocks)
        self._positions = iter(
            zip(unravel(self._block.value, launch.grid), launch.grid, strict=True)
        )
        t.bind(self._block, "block")
        for number, symbol in enumerate(function.symbols):
            t.bind(symbol, f"size{number}")
        stores = (each for each in loops.statements_in(launch.body) if isinstance(each, Store))
        written = {store.tensor for store in stores}
        for number, (tensor, _) in enumerate(function.buffers):
            self._point(tensor, f"TK_ADDRESS(p{number})", tensor in written)
        for tensor, offset in launch.scratch.items():
            self._point(tensor, f"TK_ADDRESS(workspace) + {t(offset)}", tensor in written)
        self._statement(unspread(with_barriers(launch.body), launch.threads))

    def text(self, name: str) -> str:
        pointers = ["status", "workspace", *(f"p{n}" for n in range(len(self._function.buffers)))]
        words = ["first_check", *(f"size{n}" for n in range(len(self._function.symbols)))]
        parameters = [*(f"TK_PARAMETER({x})" for x in pointers), *(f"i64 {x}" for x in words)]
        first = [
            *self._declarations,
            "TK_GLOBAL i64 *status = (TK_GLOBAL i64 *)TK_ADDRESS(status);",
            "const i32 block = TK_BLOCK, tx = TK_THREAD_X, ty = TK_THREAD_Y;",
        ]
        head = f"TK_KERNEL{self._launch.threads} {name}({', '.join(parameters)}) {{"
        return "\n".join(["", head, *(f"  {line}" for line in first), *self._terms.lines, "}\n"])

    def _check_number(self, check: Fail) -> int:
        known = [(each.message, each.origin) for each in self._checks]
        if (check.message, check.origin) in known:
            return 1 + known.index((check.message, check.origin))
        self._checks.append(check)
        return len(self._checks)

    def _point(self, tensor: Tensor, address: str, is_written: bool = True) -> None:
        type = f"TK_GLOBAL {'' if is_written else 'const '}{memory_type(tensor.dtype)} *"
        name = self._terms.buffers[tensor] = self._terms.fresh("b")
        # What a block writes, its other threads may read after a barrier.
        self._terms.line(
            f"{type}{'' if is_written else 'TK_RESTRICT '}{name} = ({type})({address});"
        )

    def _statement(self, statement: Statement) -> None:
        t = self._terms
        t.forget_reads()
        match statement:
            case Store():
                self._store(statement)
            case loops.Block(body):
                with t.braces():
                    for child in body:
                        self._statement(child)
            case For():
                self._for(statement)
            case loops.If(condition, body, otherwise):
                with t.braces(f"if ({t(condition)})"):
                    self._statement(body)
                if otherwise != loops.Block(()):
                    with t.braces("else"):
                        self._statement(otherwise)
            case loops.While(condition, body):
                with t.braces("for (;;)"):
                    t.line(f"if (!{t(condition)}) break;")
                    self._statement(body)
            case Allocate():
                with t.braces():
                    self._allocate(statement)
            case loops.Let(name, value):
                t.bind(name, t.named(value_type(value.dtype), t(value)))
            case loops.Invoke(function, ()):
                t.line(f"{function}();")
            case _:
                raise ScheduleError(f"a GPU has no {type(statement).__name__.lower()}")

    def _store(self, store: Store) -> None:
        t, dtype, value, op = self._terms, store.tensor.dtype, store.value, store.combine
        element = t.element(store.tensor, store.indices[0])
        if op is None:
            text = t(value)
        elif op == "add" and dtype.is_float and isinstance(value, Call) and value.op == "mul":
            text = arithmetic.operation("fma", dtype, *map(t, value.operands), element)
        else:
            text = arithmetic.operation(op, dtype, t(value), t.named(value_type(dtype), element))
        t.line(f"{element} = {text};")

    def _allocate(self, allocation: Allocate) -> None:
        t, tensor, size = self._terms, allocation.tensor, allocation.storage.size
        if allocation.scope is loops.SCRATCH:
            self._allocate_scratch(allocation)
        else:
            assert isinstance(size, int)
            name = t.buffers[tensor] = t.fresh("b")
            array = f"{memory_type(tensor.dtype)} {name}[{max(size, 1)}];"
            if allocation.scope is loops.LOCAL:
                self._private.add(tensor)
                t.line(array)
            elif self._in_thread:
                raise ScheduleError(f"{tensor.name} is shared, so compute it outside the threads")
            else:
                self._declarations.append(f"TK_SHARED {array}")
                self.shared_bytes += -(-size * tensor.dtype.size // _VECTOR_BYTES) * _VECTOR_BYTES
        self._statement(allocation.body)

    def _allocate_scratch(self, allocation: Allocate) -> None:
        """Gives a slice of the workspace to each block, or to each thread if it is inside them."""
        t, launch, each = self._terms, self._launch, buffer_bytes(allocation)
        owner, owners = "(i64)block", launch.blocks
        if self._in_thread:
            owner = "(({} * {} + ty) * {} + tx)".format(owner, *reversed(launch.threads))
            owners = owners * math.prod(launch.threads)
        start, self.scratch_end = self.scratch_end, self.scratch_end + owners * each
        self._point(allocation.tensor, f"TK_ADDRESS(workspace) + {t(start)} + {owner} * {t(each)}")

    def _for(self, loop: For) -> None:
        t, extent, most = self._terms, loop.extent, min(ceiling(loop.extent), loop.var.high + 1)
        if loop.kind is BLOCK:
            position, bound = next(self._positions)
            self._once(loop, t(position), extent == bound)
        elif loop.kind in _THREAD_NAMES:
            outside, self._in_thread = self._in_thread, True
            count = self._launch.threads[THREADS.index(loop.kind)]
            self._once(loop, _THREAD_NAMES[loop.kind], extent == count)
            self._in_thread = outside
        elif loop.kind not in (loops.SERIAL, loops.PARALLEL, loops.UNROLLED, loops.VECTORISED):
            raise ScheduleError(f"a GPU has no {loop.kind.name} loops")
        elif most <= 1:
            self._once(loop, "0", extent == 1)
        elif loop.kind is loops.VECTORISED and extent == VECTOR and isinstance(loop.body, Store):
            value = Rewriter(lambda term: _alike_in_lanes(term, loop.var))(loop.body.value)
            self._store_vector(replace(loop.body, value=value), loop.var)
        else:
            # An array stays in registers only if every index into it ends up a constant.
            is_unrolled = loop.kind is loops.UNROLLED or (loop.kind.bounded and most <= VECTOR)
            name, stop = t.fresh("n"), t(most if is_unrolled else extent)
            if is_unrolled:
                t.line("#pragma unroll")
            with t.braces(f"for ({index_type(extent)} {name} = 0; {name} < {stop}; ++{name})"):
                self._once(loop, name, not is_unrolled or extent == most)

    def _once(self, loop: For, position: str, is_inside: bool) -> None:
        t = self._terms
        with t.braces("" if is_inside else f"if ({position} < {t(loop.extent)})"):
            t.bind(loop.var, position)
            self._statement(loop.body)

    def _store_vector(self, store: Store, lane: Var) -> None:
        t, value = self._terms, store.value
        if isinstance(value, Guard) and lane not in value.operands[0].variables:
            condition, *sides = value.operands
            for head, side in zip((f"if ({t(condition)})", "else"), sides, strict=True):
                with t.braces(head):
                    self._store_vector(replace(store, value=side), lane)
            return
        lanes = [{lane: number} for number in range(VECTOR)]
        for load in _always_read(value):
            if first := self._vector_at(load.tensor, load.operands[0], lane):
                vector = t.named("float4", f"TK_LOAD4({first})")
                for place, part in zip(lanes, "xyzw", strict=True):
                    t.bind(substitute(load, place), f"{vector}.{part}")
        if not store.combine and (first := self._vector_at(store.tensor, store.indices[0], lane)):
            values = [t(substitute(value, place)) for place in lanes]
            t.line(f"TK_STORE4({', '.join([first, *values])});")
            return
        for place in lanes:
            indices = (substitute(store.indices[0], place),)
            self._store(replace(store, indices=indices, value=substitute(value, place)))

    def _vector_at(self, tensor: Tensor, offset: Index, lane: Var) -> str | None:
        """Returns the address of an aligned float32 vector along `lane`, or else None.

        A buffer starts on a vector's boundary if its size is whole vectors.
        """
        if tensor.dtype is not FLOAT32 or tensor in self._private or stride_of(offset, lane) != 1:
            return None
        first = offset - lane
        if first % VECTOR != 0 or round_up(tensor.shape[0], VECTOR) != tensor.shape[0]:
            return None
        return f"&{self._terms.element(tensor, first)}"


def _alike_in_lanes(term: Any, lane: Var) -> Any:
    """Drops the lane from a test that whole vectors pass or fail together."""
    if isinstance(term, NonNegative) and lane in term.variables:
        whole = term.operands[0] // VECTOR
        return term if lane in variables_of(whole) else nonnegative(whole)
    return term


def _always_read(value: Expr) -> Iterator[Load]:
    seen, waiting = set[Term](), [value]
    while waiting:
        term = waiting.pop()
        if isinstance(term, Term) and term.reads and term not in seen:
            seen.add(term)
            waiting += term.operands[:1] if isinstance(term, Guard) else term.operands
            if isinstance(term, Load):
                yield term

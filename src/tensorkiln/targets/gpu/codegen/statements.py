"""Prints a function of the loop IR as a GPU's kernels, one for each launch.

They all have the same parameters: pointers to the status words, the workspace and each buffer, and
then, as int64, the number to add to that of a failed check, and each symbol.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from tensorkiln.base.errors import ScheduleError, UnsupportedError
from tensorkiln.codegen.legalise import legalise
from tensorkiln.codegen.memory_plan import buffer_bytes
from tensorkiln.ir import loops
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.expr import Fail, Load
from tensorkiln.ir.index import Extremum, Index, maximum, unravel, variable
from tensorkiln.ir.loops import Allocate, For, Function, Statement, Store
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.manifest import DeviceEntry
from tensorkiln.targets.gpu.codegen.accesses import Touched
from tensorkiln.targets.gpu.codegen.arithmetic import memory_type, value_type
from tensorkiln.targets.gpu.codegen.barriers import with_barriers
from tensorkiln.targets.gpu.codegen.dialects import DIALECTS, VECTOR_BYTES
from tensorkiln.targets.gpu.codegen.float64 import float64_prelude
from tensorkiln.targets.gpu.codegen.launches import Launch, launches_of
from tensorkiln.targets.gpu.codegen.pipelines import BARRIER, STAGED, with_pipelines
from tensorkiln.targets.gpu.codegen.registers import unspread
from tensorkiln.targets.gpu.codegen.terms import GpuTerms, index_type
from tensorkiln.targets.gpu.codegen.vectors import Stores
from tensorkiln.targets.gpu.codegen.warps import WarpCall, by_lanes, needs_whole_warps
from tensorkiln.targets.gpu.instructions import LANES
from tensorkiln.targets.gpu.limits import Gpu
from tensorkiln.targets.gpu.vocabulary import BLOCK, THREAD_X, THREAD_Y, THREADS

_VECTOR_LANES = 2, 4, 8, 16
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
    function, dialect = legalise(function, gpu.native), DIALECTS[gpu.kind]
    pointers, words = 2 + len(function.buffers), 1 + len(function.symbols)
    if pointers * dialect.pointer_bytes + 8 * words > gpu.parameter_bytes:
        raise UnsupportedError(
            f"a kernel with {len(function.buffers)} tensors has more parameters than {gpu.kind} "
            "allows. Split the node that reads or writes so many."
        )
    checks: list[Fail] = []
    body = by_lanes(function.body, gpu.generation)
    launches = [launch for launch in launches_of(body) if launch.blocks != 0]
    printers = [_Printer(function, launch, gpu, checks) for launch in launches]
    entries = [
        DeviceEntry(f"{function.name}_{number}", launch.threads, printer.shared_bytes)
        for number, (launch, printer) in enumerate(zip(launches, printers, strict=True))
    ]
    for entry in entries:
        if excess := entry.exceeds(gpu.max_threads, gpu.shared_bytes):
            raise ScheduleError(excess)
    text = "".join(x.text(entry) for x, entry in zip(printers, entries, strict=True))
    return EmittedSource(
        dialect.prelude + float64_prelude(text, dialect.may_lack_float64) + text,
        tuple(entries),
        tuple(launch.blocks for launch in launches),
        maximum(0, *(printer.scratch_end for printer in printers)),
        tuple(checks),
    )


class _Printer:
    def __init__(self, function: Function, launch: Launch, gpu: Gpu, checks: list[Fail]) -> None:
        self._gpu, self._dialect = gpu, DIALECTS[gpu.kind]
        self._function, self._launch, self._checks = function, launch, checks
        self._terms = t = GpuTerms(self._check_number)
        self.shared_bytes, self.scratch_end = 0, launch.scratch_end
        self._shared: list[tuple[str, str, int, int]] = []
        """Each array's type, name, length and offset. OpenCL allows them only at the top."""
        self._stores = Stores(t)
        self._in_thread = False

        self._block = variable("#block", launch.blocks)
        self._positions = iter(
            zip(unravel(self._block.value, launch.grid), launch.grid, strict=True)
        )
        t.bind(self._block, "block")
        for number, symbol in enumerate(function.symbols):
            t.bind(symbol, f"size{number}")
        written = Touched.by(launch.body).written
        for number, (tensor, _) in enumerate(function.buffers):
            self._point(tensor, f"TK_ADDRESS(p{number})", tensor in written)
        for tensor, offset in launch.scratch.items():
            self._point(tensor, f"TK_ADDRESS(workspace) + {t(offset)}", tensor in written)
        if needs_whole_warps(launch.body) and launch.threads[0] % LANES:
            raise ScheduleError(f"{launch.threads[0]} threads along x are not whole warps")
        body = with_barriers(with_pipelines(launch.body), self._dialect.closes_branches)
        self._statement(unspread(body, launch.threads))

    def text(self, entry: DeviceEntry) -> str:
        is_dynamic = self._dialect.has_dynamic_shared and entry.dynamic_shared_bytes
        shared = [
            f"{type} *{name} = ({type} *)(tk_dynamic_shared + {offset});"
            if is_dynamic
            else f"TK_SHARED {type} {name}[{length}];"
            for type, name, length, offset in self._shared
        ]
        pointers = ["status", "workspace", *(f"p{n}" for n in range(len(self._function.buffers)))]
        words = ["first_check", *(f"size{n}" for n in range(len(self._function.symbols)))]
        parameters = [*(f"TK_PARAMETER({x})" for x in pointers), *(f"i64 {x}" for x in words)]
        first = [
            *shared,
            "TK_GLOBAL i64 *status = (TK_GLOBAL i64 *)TK_ADDRESS(status);",
            "const i32 block = TK_BLOCK, tx = TK_THREAD_X, ty = TK_THREAD_Y;",
        ]
        head = f"TK_KERNEL{self._launch.threads} {entry.name}({', '.join(parameters)}) {{"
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
        if not is_written:
            self._stores.constant.add(tensor)
        # What a block writes, its other threads may read after a barrier.
        self._terms.line(
            f"{type}{'' if is_written else 'TK_RESTRICT '}{name} = ({type})({address});"
        )

    def _statement(self, statement: Statement) -> None:
        t = self._terms
        t.forget_reads()
        match statement:
            case Store():
                self._stores.scalar(statement)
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
            case loops.Invoke():
                self._invoke(statement)
            case _:
                raise ScheduleError(f"a GPU has no {type(statement).__name__.lower()}")

    def _invoke(self, invoke: loops.Invoke) -> None:
        t = self._terms
        if isinstance(invoke, WarpCall):
            places = [
                t.element(x.tensor, x.operands[0]) for x in invoke.arguments if isinstance(x, Load)
            ]
            t.line(invoke.instruction.spelling(*invoke.grouped(places)))
            return
        text = f"{invoke.function}({', '.join(map(t, invoke.arguments))})"
        if invoke.result is None:
            t.line(f"{text};")
        else:
            t.bind(invoke.result, t.named(value_type(invoke.result.dtype), text))

    def _allocate(self, allocation: Allocate) -> None:
        t, tensor, size = self._terms, allocation.tensor, allocation.storage.size
        if allocation.scope is loops.SCRATCH:
            self._allocate_scratch(allocation)
        else:
            assert isinstance(size, int)
            name = t.buffers[tensor] = t.fresh("b")
            type, length = memory_type(tensor.dtype), max(size, 1)
            if allocation.scope is loops.LOCAL:
                self._stores.private.add(tensor)
                t.line(f"{type} {name}[{length}];")
            elif self._in_thread:
                raise ScheduleError(f"{tensor.name} is shared, so compute it outside the threads")
            else:
                self._shared.append((type, name, length, self.shared_bytes))
                self.shared_bytes += -(-size * tensor.dtype.size // VECTOR_BYTES) * VECTOR_BYTES
                if allocation.scope is STAGED and self._gpu.copies_in_background:
                    self._stores.staged.add(tensor)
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
        elif (
            loop.kind is loops.VECTORISED
            and _is_whole_or_empty(extent, most)
            and isinstance(loop.body, Store)
        ):
            with t.braces("" if extent == most else f"if (0 < {t(extent)})"):
                self._stores.vector(loop.body, loop.var, most)
        else:
            # An array stays in registers only if every index into it ends up a constant.
            is_unrolled = loop.kind is loops.UNROLLED or (
                loop.kind.bounded and most <= _VECTOR_LANES[-1]
            )
            name, stop = t.fresh("n"), t(most if is_unrolled else extent)
            if is_unrolled:
                t.line("#pragma unroll")
            elif BARRIER in loops.statements_in(loop.body):
                # Otherwise ptxas may unroll a short sum's slabs, and spill all their addresses.
                t.line("#pragma unroll 1")
            with t.braces(f"for ({index_type(extent)} {name} = 0; {name} < {stop}; ++{name})"):
                self._once(loop, name, not is_unrolled or extent == most)

    def _once(self, loop: For, position: str, is_inside: bool) -> None:
        t = self._terms
        with t.braces("" if is_inside else f"if ({position} < {t(loop.extent)})"):
            t.bind(loop.var, position)
            self._statement(loop.body)


def _is_whole_or_empty(extent: Index, lanes: int) -> bool:
    """Says whether a vectorised loop runs all its lanes or none."""
    is_least = isinstance(extent, Extremum) and extent.sign < 0
    options = extent.operands if isinstance(extent, Extremum) and is_least else (extent,)
    return lanes in _VECTOR_LANES and all(option % lanes == 0 for option in options)

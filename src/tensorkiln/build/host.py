"""Writes the host program, in the loop IR: it binds symbols, finds memory and calls kernels."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

from tensorkiln.base.dtypes import FLOAT64, INT64
from tensorkiln.base.errors import InternalError, UnsupportedError
from tensorkiln.build.host_memory import ARENA_SLOT, WORKSPACE_SLOT, Buffer, HostMemory
from tensorkiln.build.kernels import Kernel, KernelRequest
from tensorkiln.build.weights import Weights
from tensorkiln.codegen.llvm import support
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.expr import Expr, all_of, const, from_index, local, nonnegative, to_index
from tensorkiln.ir.index import LIMIT, Index, Symbol, high, symbol
from tensorkiln.ir.index_json import index_from_json
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import (
    Block,
    Function,
    Invoke,
    Let,
    Map,
    Return,
    Statement,
    Storage,
    Store,
    address_of,
    branch,
)
from tensorkiln.ir.node import substitute
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops import host as ops
from tensorkiln.runtime.abi import DETAIL_WORDS, Context
from tensorkiln.runtime.manifest import Failure, KernelCall

_THREADS = symbol("#threads", 1)
_ARENA = local("arena", INT64)


class HostProgram:
    """After construction, `function` is the program, and the rest describes it."""

    def __init__(
        self,
        graph: Graph,
        requests: Mapping[Node, KernelRequest],
        kernels: Mapping[KernelRequest, Kernel],
    ) -> None:
        self.memory, self.weights = HostMemory(), Weights()
        self.calls: list[KernelCall] = []
        self.failures: list[Failure] = []
        self.output_slots: list[int | None] = []
        self._requests, self._kernels = requests, kernels
        self._numbers = itertools.count()
        self._buffers: dict[Value, Buffer] = {}
        self._result_slots: dict[Value, int] = {}
        self._body: list[Statement] = []
        self._context = Tensor("context", (Context.SLOTS.value,), INT64)
        words = sum(1 + value.rank for value in graph.inputs + graph.outputs)
        self._frame = Tensor("frame", (words,), INT64)
        self.function = self._main(graph)

    def _main(self, graph: Graph) -> Function:
        starts = list(
            itertools.accumulate((1 + v.rank for v in graph.inputs + graph.outputs), initial=0)
        )
        self._body.append(Let(_THREADS, self._word(Context.THREADS)))
        given: set[Index] = set()
        for value, start in zip(graph.inputs, starts, strict=False):
            self._buffers[value] = Buffer(self._frame[start])
            for axis, extent in enumerate(value.shape, start + 1):
                if isinstance(extent, Symbol) and extent not in given:
                    given.add(extent)
                    self._body.append(Let(extent, self._frame[axis]))
        results = list(zip(graph.outputs, starts[len(graph.inputs) :], strict=False))
        for value, start in results:
            is_callers = all(isinstance(extent, int) or extent in given for extent in value.shape)
            written = value.node.inputs[0] if value.node and value.node.op is ops.ALIAS else value
            if is_callers:
                self._buffers[written] = Buffer(self._frame[start])
            else:
                self._result_slots[written] = self.memory.new_slot()
            self.output_slots.append(self._result_slots.get(written))
        self._run(graph)
        for (value, start), slot in zip(results, self.output_slots, strict=True):
            if slot is not None:
                words = [self._buffers[value].address, *map(from_index, value.shape)]
                self._body += [Store(self._frame, (at,), x) for at, x in enumerate(words, start)]

        # Only now is the arena's size known, but it has to be there first.
        rest, self._body = self._body, []
        self._body.append(Let(_ARENA, self._reserve(ARENA_SLOT, self.memory.arena.size, ())))
        buffers = tuple((t, Storage.whole(t)) for t in (self._context, self._frame))
        return Function(support.MAIN, buffers, (), Block((*self._body, *rest)))

    def _run(self, graph: Graph) -> None:
        """Afterwards the graph's results have buffers, and its other values have let theirs go."""
        uses = graph.use_counts()
        for node in graph.nodes:
            self._node(node)
            for value in node.outputs:
                self._buffers[value].holders += 1
            for value in node.inputs:
                uses[value] -= 1
            for value in dict.fromkeys(node.inputs + node.outputs):
                if value.node and not uses[value]:
                    self.memory.release(self._buffers[value])

    def _node(self, node: Node) -> None:
        attributes = node.attributes
        match node.op:
            case ops.KERNEL:
                self._launch(node)
            case ops.ALIAS:
                self._buffers[node.outputs[0]] = self._buffers[node.inputs[0]]
            case ops.REQUIRE:
                holds = all_of(map(nonnegative, attributes["margins"]))
                self._fail_unless(holds, node.sources, *attributes["message"])
            case ops.DEFINE:
                self._body.append(Let(node.defined_symbols[0], from_index(attributes["value"])))
            case ops.BIND:
                self._bind(node)
            case _:
                raise InternalError(f"the host program cannot run {node}")

    def _word(self, position: int) -> Expr:
        return self._context[int(position)]

    def _invoke(self, function: str, *arguments: Index) -> Expr:
        result = local(f"{function.removeprefix('tk_')}{next(self._numbers)}", INT64)
        values = (address_of(self._context), *map(from_index, arguments))
        self._body.append(Invoke(function, values, result))
        return result

    def _failure(self, sources: Sequence[str], message: Sequence[str | int]) -> int:
        self.failures.append(Failure((*(f"{source}: " for source in sources[-1:]), *message)))
        return len(self.failures)

    def _fail_unless(self, holds: Expr, sources: Sequence[str], *message: str | Index) -> None:
        pieces: list[str | int] = []
        report: list[Statement] = []
        for piece in message:
            if isinstance(piece, str | int) or len(report) == DETAIL_WORDS:
                pieces.append(str(piece))
            else:
                pieces.append(len(report))
                report.append(
                    Store(self._context, (Context.DETAILS + len(report),), from_index(piece))
                )
        report.append(Return(const(self._failure(sources, pieces), INT64)))
        self._body.append(branch(~holds, Block(tuple(report))))

    def _bind(self, node: Node) -> None:
        sizes = Tensor(f"sizes{next(self._numbers)}", (len(node.defined_symbols),), INT64)
        self._body.append(Map(sizes, self._address(node.inputs[0], node.inputs[0].type.layout)))
        for position, defined in enumerate(node.defined_symbols):
            size = to_index(sizes[position])
            message = ("a size of ", size, f" was given where the least is {defined.low}")
            self._fail_unless(nonnegative(size - defined.low), node.sources, *message)
            self._body.append(Let(defined, from_index(size)))

    def _reserve(self, slot: int, size: Index, sources: Sequence[str]) -> Expr:
        address = self._invoke(support.RESERVE, slot, size)
        self._fail_unless(~address.equal(0), sources, "there is no memory for ", size, " bytes")
        return address

    def _allocate(self, value: Value, sources: Sequence[str]) -> Buffer:
        size = value.type.bytes
        if isinstance(size, int) and size > LIMIT:
            raise UnsupportedError(
                f"{sources[-1]}: a tensor of type {value.type} cannot fit in memory"
            )
        if isinstance(size, int) and value not in self._result_slots:
            offset = self.memory.arena.take(size)
            return Buffer(_ARENA + offset, offset=offset)
        if high(size) >> 63:  # The true size could wrap, so it is first worked out roughly.
            rough: Expr = const(1, FLOAT64)
            for extent in value.shape:
                rough = rough * extent
            self._fail_unless(rough <= LIMIT, sources, "the result is too large to fit in memory")
        if value in self._result_slots:
            return Buffer(self._reserve(self._result_slots[value], size, sources))
        slot = self.memory.take_slot()
        return Buffer(self._reserve(slot, size, sources), slot=slot)

    def _address(self, value: Value, layout: Layout) -> Expr:
        if value.data is None:
            return self._buffers[value].address
        return self._word(Context.WEIGHTS) + self.weights.place(value, layout)

    def _launch(self, node: Node) -> None:
        request, symbols = self._requests[node], Workload.of(node)[1]
        kernel, steps = self._kernels[request], node.subgraphs[0].nodes
        for value in node.outputs:
            if value not in self._buffers:
                self._buffers[value] = self._allocate(value, node.sources)
        own = dict(zip(request.problem.workload.symbols, symbols, strict=True))
        shared, each = (
            substitute(index_from_json(x), own) for x in (kernel.shared_bytes, kernel.thread_bytes)
        )
        size = shared + each * _THREADS
        workspace = (
            const(0, INT64) if size == 0 else self._reserve(WORKSPACE_SLOT, size, node.sources)
        )

        arguments = [address_of(self._context), workspace]
        inputs = {f"in{number}": value for number, value in enumerate(node.inputs)}
        for name, text in kernel.operands:
            if name in inputs:
                arguments.append(self._address(inputs[name], Layout.parse(text)))
            else:
                offset = self.weights.place_computed(request, node.inputs, name, Layout.parse(text))
                arguments.append(self._word(Context.WEIGHTS) + offset)
        arguments += [self._buffers[value].address for value in node.outputs]
        self._body.append(Invoke(request.symbol, (*arguments, *map(from_index, symbols))))

        failed = self._invoke(support.LAP, len(self.calls))
        if kernel.checks:
            self._body.append(branch(~failed.equal(0), Return(failed + len(self.failures))))
        for step, message in kernel.checks:
            self._failure(steps[step].sources, message)
        self.calls.append(
            KernelCall(
                kernel=request.symbol,
                device=request.problem.target.kind,
                algorithm=request.algorithm,
                operators=tuple(step.op.name for step in steps if step.op.name != "full"),
                nodes=node.sources,
                results=tuple(str(value.type) for value in node.outputs),
            )
        )

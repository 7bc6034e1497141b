"""Writes the host program, in the loop IR: it binds symbols, finds memory and calls kernels."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.assemble.host_code import REQUEST, HostCode
from tensorkiln.assemble.host_control import ControlFlow
from tensorkiln.assemble.host_memory import Buffer, HostMemory, MemorySpace
from tensorkiln.assemble.host_staging import CallerStaging
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.versions import Versions
from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import InternalError
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm import support
from tensorkiln.graph import work
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.expr import Expr, all_of, const, from_index, nonnegative, to_index
from tensorkiln.ir.index import LIMIT, Index, Shape, Symbol, maximum, symbol
from tensorkiln.ir.index_json import index_from_json
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import (
    Block,
    Function,
    Invoke,
    Let,
    Statement,
    Storage,
    Store,
    address_of,
    branch,
)
from tensorkiln.ir.node import Substitution
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops import host as ops
from tensorkiln.runtime.abi import STREAM, Context, Request
from tensorkiln.runtime.manifest import KernelCall
from tensorkiln.targets.common.kernel import Kernel

_THREADS = symbol("#threads", 1)


class HostProgram:
    """Writes the host program when constructed, as `function`. The other attributes describe it."""

    def __init__(
        self,
        graph: Graph,
        plan: BufferPlan,
        kernels: Mapping[KernelRequest, Kernel],
        versions: Versions,
        target: Target,
        drives_device: bool = False,
    ) -> None:
        self._code = HostCode()
        self.memory = HostMemory(self._code, plan, target)
        self.weights = self.memory.weights
        self.calls: list[KernelCall] = []
        self.launched: list[Node] = []
        """The kernel node of each of `calls`."""
        self.failures = self._code.failures
        self.output_slots: list[int | None] = []
        self.output_device_slots: list[int | None] = [None] * len(graph.outputs)
        self.on_device: dict[KernelRequest, int] = {}
        """The position of each of those kernels among the manifest's programs."""
        self.on_host: dict[KernelRequest, None] = {}
        """The kernels that it calls itself, with their versions, in order."""
        self.is_replayable = drives_device and _launches_are_fixed(graph, plan)
        self._plan, self._kernels, self._versions = plan, kernels, versions
        offloaded = (node for node, request in plan.requests.items() if request.is_library)
        self._sites = {node: number for number, node in enumerate(offloaded)}
        self._holders: dict[Value, Expr] = {}
        self._control = ControlFlow(self._code, self.memory, self._run)

        code = self._code
        tensors = graph.inputs + graph.outputs
        starts = list(itertools.accumulate((1 + v.rank for v in tensors), initial=0))
        frame = Tensor("frame", (starts[-1] + drives_device * len(tensors),), INT64)
        self._staging: CallerStaging | None = None
        if drives_device:
            residences = [frame[starts[-1] + number] for number in range(len(tensors))]
            self._staging = CallerStaging(code, self.memory, plan, graph, residences)
        with code.nested() as rest:
            self._main(graph, frame, starts)
        # Only now is the arena's size known, but it has to be there first.
        with code.nested() as first:
            if target.has_device:
                slot, words = self.memory.new_slot(self.memory.host), max(code.request_words, 3)
                code.add(Let(REQUEST, code.reserve(slot, words * INT64.size, ())))
            for space in self.memory.spaces:
                for number, arena in enumerate(space.arena.each):
                    address = code.reserve(self.memory.new_slot(space), arena.size, ())
                    code.add(Let(space.arena_address(number), address))
        buffers = tuple((tensor, Storage.whole(tensor)) for tensor in (code.context, frame))
        self.function = Function(support.MAIN, buffers, (), Block((*first, *rest)))

    def _main(self, graph: Graph, frame: Tensor, starts: Sequence[int]) -> None:
        code, memory, staging = self._code, self.memory, self._staging
        code.add(Let(_THREADS, code.word(Context.THREADS)))
        given: set[Index] = set()
        for value, start in zip(graph.inputs, starts, strict=False):
            for axis, extent in enumerate(value.shape, start + 1):
                if isinstance(extent, Symbol) and extent not in given:
                    given.add(extent)
                    code.add(Let(extent, frame[axis]))
            memory.buffers[value] = Buffer(*self._home_for(value, frame[start]))
            if staging:
                staging.bring_in(value, frame[start])
        results = list(zip(graph.outputs, starts[len(graph.inputs) :], strict=False))
        for value, start in results:
            is_known = all(isinstance(extent, int) or extent in given for extent in value.shape)
            if value.node in self._plan.grown:
                self._holders[value] = frame[start]
            if is_known and value not in self._holders:
                memory.send_to_address(value, *self._home_for(value, frame[start]))
                self.output_slots.append(None)
            else:
                own = memory.new_slot(staging.home_of(value) if staging else memory.host)
                memory.send_to_slot(value, own)
                self.output_slots.append(own)
        if self.is_replayable:
            with code.when(code.invoke(support.REPLAYS).equal(0)):
                self._run(graph)
            code.request(Request.SUBMIT)
        else:
            self._run(graph)
        for number, (value, start) in enumerate(results):
            self._return_output(number, value, frame, start)
        memory.trim_slots()

    def _home_for(self, value: Value, given: Expr) -> tuple[Expr, MemorySpace]:
        """Says where the program uses a tensor for which the caller has given an address."""
        if staging := self._staging:
            return staging.address_at_home(value, given), staging.home_of(value)
        return given, self.memory.host

    def _return_output(self, number: int, value: Value, frame: Tensor, start: int) -> None:
        if (slot := self.output_slots[number]) is None:
            if self._staging:
                self._staging.send_out(value, frame[start])
            return
        if self._staging:
            address, on_host, on_device = self._staging.hand_over(value, slot)
            self.output_slots[number], self.output_device_slots[number] = on_host, on_device
        else:
            address = self.memory.address(value, self.memory.host)
        words = [address, *map(from_index, value.shape)]
        self._code.add(*(Store(frame, (at,), word) for at, word in enumerate(words, start)))

    def _run(self, graph: Graph) -> None:
        """Writes the code of a graph's nodes.

        Afterwards the graph's results have buffers, and its other values have let theirs go.
        """
        uses, buffers = graph.use_counts(), self.memory.buffers
        for node in graph.nodes:
            self.memory.user = node
            self._node(node)
            for value in node.outputs:
                buffers[value].holders += 1
            for value in node.inputs:
                uses[value] -= 1
            for value in dict.fromkeys(node.inputs + node.outputs):
                if value.node and not uses[value]:
                    self.memory.release(buffers[value])
        self.memory.user = graph

    def _node(self, node: Node) -> None:
        attributes = node.attributes
        match node.op:
            case ops.KERNEL if node in self._plan.requests:
                self._kernel(node)
            case ops.KERNEL | ops.ALIAS:
                self.memory.locate(node.outputs[0])
            case ops.REQUIRE:
                holds = all_of(map(nonnegative, attributes["margins"]))
                self._code.fail_unless(holds, node.sources, *attributes["message"])
            case ops.DEFINE:
                self._code.add(Let(node.defined_symbols[0], from_index(attributes["value"])))
            case ops.DRAW:
                self._draw(node)
            case ops.BIND:
                self._bind(node)
            case ops.IF:
                self._control.branch(node)
            case ops.LOOP:
                self._control.loop(node)
            case _:
                raise InternalError(f"the host program cannot run {node}")

    def _draw(self, node: Node) -> None:
        code, count = self._code, self._code.word(Context.DRAWS)
        number = count if node.attributes["seeded"] else count + code.word(Context.ENTROPY)
        code.add(Let(node.defined_symbols[0], number & (LIMIT - 1)))
        code.add(Store(code.context, (Context.DRAWS.value,), count + 1))

    def _bind(self, node: Node) -> None:
        code, address = self._code, self.memory.address(node.inputs[0], self.memory.host)
        sizes = code.mapped("sizes", address, len(node.defined_symbols))
        for position, defined in enumerate(node.defined_symbols):
            size = to_index(sizes[position])
            message = ("a size of ", size, f" was given where the least is {defined.low}")
            code.fail_unless(nonnegative(size - defined.low), node.sources, *message)
            code.add(Let(defined, from_index(size)))

    def _kernel(self, node: Node) -> None:
        plan, memory = self._plan, self.memory
        if growth := plan.grown.get(node):
            memory.grow(node.outputs[0], growth, self._holders[node.outputs[0]], node.sources)
        kernel = plan.remainders.get(node, node)
        self._launch(kernel, plan.requests[node], plan.pitch_sizes.get(node, ()))
        self.launched.append(node)
        if kernel is not node:
            memory.discard(memory.buffers[kernel.outputs[0]])
            memory.locate(node.outputs[0])

    def _launch(self, node: Node, request: KernelRequest, pitch_sizes: Shape) -> None:
        code, memory = self._code, self.memory
        kernel, symbols = self._kernels[request], (*node.attributes["sizes"], *pitch_sizes)
        own = Substitution(dict(zip(request.problem.symbols, symbols, strict=True)))
        space = memory.device if request.is_on_device else memory.host
        results = [memory.allocate(value, node.sources, space) for value in node.outputs]
        versions = self._versions.get(request, ())
        built = [kernel, *(self._kernels[version.request] for version in versions)]
        shared = own(maximum(*(index_from_json(x.shared_bytes) for x in built)))
        each = own(maximum(*(index_from_json(x.thread_bytes) for x in built)))
        if (size := shared + each * _THREADS) == 0:
            workspace: Expr = const(0, INT64)
        else:
            workspace = code.reserve(space.workspace_slot, size, node.sources)
        first = self._site_of(node) if request.is_library else workspace
        pointers = (first, *self._operands(node, request, space), *results)

        if request.is_library and request.is_on_device:
            self._call_device_library(request, (*pointers, workspace))
        elif request.is_on_device:
            program = self.on_device.setdefault(request, len(self.on_device))
            blocks = (own(index_from_json(x.blocks)) for x in kernel.launches)
            words = (len(self.failures), *symbols)
            code.request(Request.LAUNCH, len(self.calls), program, *blocks, *pointers, *words)
        else:
            arguments = (address_of(code.context), *pointers, *map(from_index, symbols))
            call: Statement = Invoke(request.symbol, arguments)
            for margin, version in reversed(versions):
                call = branch(nonnegative(own(margin)), Invoke(version.symbol, arguments), call)
            self.on_host |= dict.fromkeys([request, *(version.request for version in versions)])
            code.add(call)
            code.return_unless_zero(code.invoke(support.LAP, len(self.calls), len(self.failures)))
        for step, message in kernel.checks:
            code.failure(node.subgraphs[0].nodes[step].sources, message)
        for value in node.outputs:
            memory.copy_back(value)
        self.calls.append(_call_of(node, request))

    def _site_of(self, node: Node) -> Expr:
        site = self._code.invoke(support.SITE, self._sites[node], len(self._sites))
        self._code.fail_unless(~site.equal(0), node.sources, "there is no memory")
        return site

    def _call_device_library(self, request: KernelRequest, pointers: Sequence[Expr]) -> None:
        """Calls code on the host that queues a library's work on the call's stream."""
        code, context = self._code, address_of(self._code.context)
        if not self._staging:
            raise InternalError(f"{request.algorithm} needs a package that drives its device")
        self.on_host[request] = None
        code.request(Request.ENTER_LIBRARY)
        stream = code.mapped("stream", context + STREAM * INT64.size, 1)[0]
        code.add(Invoke(request.symbol, (context, *pointers, stream)))
        code.request(Request.LEAVE_LIBRARY, len(self.calls), len(self.failures))

    def _operands(self, node: Node, request: KernelRequest, space: MemorySpace) -> Iterator[Expr]:
        inputs = {f"in{n}": x for n, x in enumerate(node.inputs)}
        for name, text in self._kernels[request].operands:
            if name in inputs:
                yield self.memory.address(inputs[name], space, Layout.parse(text))
            else:
                offset = self.weights.add_computed(request, node.inputs, name, Layout.parse(text))
                yield self.memory.weight(offset, space)


def _launches_are_fixed(graph: Graph, plan: BufferPlan) -> bool:
    """Says whether a graph is only launches on the device, with no size that a run decides."""
    requests = [plan.requests[node] for node in graph.nodes if node in plan.requests]
    return (
        bool(requests)
        and all(request.is_on_device for request in requests)
        and all(node.op in (ops.KERNEL, ops.ALIAS) for node in graph.nodes)
        and all(isinstance(extent, int) for value in graph.inputs for extent in value.shape)
    )


def _call_of(node: Node, request: KernelRequest) -> KernelCall:
    workload = request.problem.workload
    return KernelCall(
        kernel=request.symbol,
        device=request.problem.target.kind,
        algorithm=request.algorithm,
        operators=tuple(step.op.name for step in node.subgraphs[0].nodes if step.op.name != "full"),
        nodes=node.sources,
        results=tuple(str(value.type) for value in node.outputs),
        operations=work.operations(workload),
        traffic_bytes=work.traffic(workload),
        arithmetic=request.operand_type.name,
        on_host_because=node.place.reason,
        windows=work.windows(workload),
    )

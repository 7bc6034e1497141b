"""Makes trials of kernels, by putting them into small graphs of their own."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache

import numpy as np

from tensorkiln.assemble.buffers.views import BufferPlan
from tensorkiln.assemble.kernels import KernelRequest, build_kernels
from tensorkiln.assemble.package import Assembly, assemble
from tensorkiln.base.dtypes import FLOAT32, Array, DType
from tensorkiln.base.target import Target
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, Node, TensorType, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import symbol
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.tensor import Tensor
from tensorkiln.ops.host import ALIAS, KERNEL
from tensorkiln.runtime.devices.driver import is_simulated
from tensorkiln.runtime.manifest import Package
from tensorkiln.strategy.place import general_target
from tensorkiln.strategy.select import default_choice
from tensorkiln.targets.common.kernel import Kernel
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import kind_of
from tensorkiln.tuning.operands import seeded_operands, sizer
from tensorkiln.tuning.trial import Noise, Timing, Trial

_ROW = 4096
"""The elements that the sweep of the caches adds up at a time."""

_operands = lru_cache(maxsize=32)(seeded_operands)


@dataclass(frozen=True)
class BuiltKernel:
    """Holds a kernel that is built, and the sizes to run it at."""

    request: KernelRequest
    sizes: tuple[int, ...]
    kernel: Kernel = field(compare=False)
    decisions: Mapping[str, int] = field(default_factory=dict, compare=False)

    def type_of(self, tensor: Tensor, layout: Layout) -> TensorType:
        size = sizer(self.request.problem.workload, self.sizes)
        return TensorType(tensor.dtype, tuple(map(size, tensor.shape))).with_layout(layout)

    @property
    def output_types(self) -> list[TensorType]:
        problem = self.request.problem
        return list(map(self.type_of, problem.workload.reference.outputs, problem.output_layouts))

    @property
    def weight_bytes(self) -> int:
        workload = self.request.problem.workload
        size = sizer(workload, self.sizes)
        return sum(
            math.prod(map(size, x.shape)) * x.dtype.size for x in workload.reference.constants
        )

    def unpack(self, outputs: Sequence[Array]) -> list[Array]:
        """Returns its results in their logical shapes, from those of its `checking_trial`."""
        pairs = zip(self.output_types, outputs, strict=True)
        return [type.layout.unpack(flat, _fixed(type)) for type, flat in pairs]


def has_exact_times(target: Target) -> bool:
    """Says whether the target's device is simulated, so that its times are counted."""
    return is_simulated(target.to_json())


def checking_trial(
    built_kernel: BuiltKernel, operands: Sequence[Array], limit: float, timing: Timing | None = None
) -> Trial:
    """Makes a trial that runs a kernel once on the operands, into poisoned memory, and times it."""
    bench = _Bench(built_kernel.request.problem.target)
    results = bench.launch(built_kernel, bench.operands(built_kernel, operands))
    assembly = bench.assemble([bench.alias(value, _flat(value.type)) for value in results])
    package = Package(assembly.manifest, assembly.objects, assembly.weights)
    return Trial((package,), bench.feeds, bench.target.cores, limit, timing, keep_outputs=True)


def empty_trial(target: Target) -> Trial:
    """Makes a trial of no kernel, which fails only where the target's device cannot be opened."""
    assembly = _Bench(target).assemble([])
    package = Package(assembly.manifest, assembly.objects, np.zeros(0, np.uint8))
    return Trial((package,), {}, 1, None, keep_outputs=True)


def timing_trial(
    built_kernels: Sequence[BuiltKernel], model_bytes: int, timing: Timing, limit: float
) -> tuple[Trial, list[int]]:
    """Makes a trial of a model whose layers are these kernels, and gives each one's call position.

    Each finds the caches as it would in a model of `model_bytes`. Its operands have just been
    written, and that much else has been read since it last saw its own weights and code.
    """
    targets = (built_kernel.request.problem.target for built_kernel in built_kernels)
    bench, nodes = _Bench(max(targets, key=lambda target: target.has_device)), []
    bench.sweep(model_bytes - sum(built_kernel.weight_bytes for built_kernel in built_kernels))
    for built_kernel in (
        built_kernels[0],
        *built_kernels,
    ):  # The first only brings the arena into the caches.
        arrays = _operands(built_kernel.request.problem.workload, built_kernel.sizes)
        operands = bench.operands(built_kernel, arrays, rewrite=True)
        bench.scrub(built_kernel)
        nodes.append(bench.launch(built_kernel, operands)[0].node)
    assembly = bench.assemble([], with_weights=False)
    weights, calls = assembly.program.weights, assembly.program.launched
    checks_data = any(built_kernel.kernel.checks for built_kernel in built_kernels)
    noise = Noise(weights.size, tuple(weights.integers()) if checks_data else ())
    package = Package(assembly.manifest, assembly.objects, np.zeros(0, np.uint8))
    trial = Trial((package,), bench.feeds, bench.target.cores, limit, timing, noise=noise)
    return trial, [calls.index(node) for node in nodes[1:] if node]


class _Bench:
    """Builds a graph of kernel nodes. Its inputs and outputs are flat, so they have any layout."""

    def __init__(self, target: Target) -> None:
        self.target, self.feeds = target, dict[str, Array]()
        self._inputs: dict[tuple[int, Layout], tuple[Value, Array]] = {}
        self._nodes: list[Node] = []
        self._requests: dict[Node, KernelRequest] = {}
        self._kernels: dict[KernelRequest, Kernel] = {}

    def operands(
        self, built_kernel: BuiltKernel, arrays: Sequence[Array], rewrite: bool = False
    ) -> list[Value]:
        problem, values = built_kernel.request.problem, []
        expression = problem.workload.reference
        for tensor, layout, array in zip(
            expression.inputs, problem.input_layouts, arrays, strict=True
        ):
            type = built_kernel.type_of(tensor, layout)
            if tensor in expression.constants:
                values.append(Value(type, data=array))
                continue
            value = self._input(array, type)
            if rewrite:
                copy = replace(_copy(type.dtype, problem.target), sizes=_fixed(value.type))
                (value,) = self.launch(copy, [value])
            values.append(self.alias(value, type))
        return values

    def _input(self, array: Array, type: TensorType) -> Value:
        if (key := (id(array), type.layout)) not in self._inputs:
            name = f"in{len(self._inputs)}"
            self.feeds[name] = np.ascontiguousarray(type.layout.pack(array)).reshape(-1)
            self._inputs[key] = Value(_flat(type), name=name), array
        return self._inputs[key][0]

    def scrub(self, built_kernel: BuiltKernel) -> None:
        """Adds a launch that writes the memory which the kernel's result gets next.

        Otherwise a kernel gains from following one that shares the result out among threads as it
        does, because each core then still holds its part.
        """
        type, target = built_kernel.output_types[0], built_kernel.request.problem.target
        self.launch(replace(_fill(type.dtype, target), sizes=_fixed(_flat(type))), [])

    def sweep(self, size: int) -> None:
        limit, total = (
            kind_of(self.target).memory(self.target).buffer_bytes,
            size // (_ROW * FLOAT32.size),
        )
        most = limit // (_ROW * FLOAT32.size) if limit else total
        for rows in (min(most, total - done) for done in range(0, total, max(most, 1))):
            unread = np.broadcast_to(np.float32(0), (rows, _ROW))
            filler = Value(TensorType(FLOAT32, unread.shape), data=unread)
            self.launch(replace(_sweep(self.target), sizes=(rows,)), [filler])

    def launch(self, built_kernel: BuiltKernel, operands: Sequence[Value]) -> tuple[Value, ...]:
        request = built_kernel.request
        attributes = {"algorithm": request.algorithm, "sizes": built_kernel.sizes}
        node = Node(KERNEL, tuple(operands), attributes, subgraphs=(request.problem.workload.body,))
        self._requests[node], self._kernels[request] = request, built_kernel.kernel
        return self._add(node, built_kernel.output_types)

    def alias(self, value: Value, type: TensorType) -> Value:
        return self._add(Node(ALIAS, (value,)), [type])[0]

    def _add(self, node: Node, types: Sequence[TensorType]) -> tuple[Value, ...]:
        node.sources, node.outputs = ("the kernel",), tuple(Value(type, node) for type in types)
        self._nodes.append(node)
        return node.outputs

    def assemble(self, outputs: Sequence[Value], with_weights: bool = True) -> Assembly:
        inputs = tuple(value for value, _ in self._inputs.values())
        names = tuple(f"out{number}" for number in range(len(outputs)))
        graph = Graph(inputs, tuple(self._nodes), tuple(outputs), names)
        plan = BufferPlan.without_views(graph, self._requests)
        return assemble(graph, self.target, plan, self._kernels, {}, with_weights=with_weights)


def _fixed(type: TensorType) -> tuple[int, ...]:
    return tuple(extent for extent in type.shape if isinstance(extent, int))


def _flat(type: TensorType) -> TensorType:
    return TensorType(type.dtype, (type.bytes // type.dtype.size,))


@cache
def _copy(dtype: DType, target: Target) -> BuiltKernel:
    b = Builder()
    return _fixture(b, b.apply("copy", b.input(None, TensorType(dtype, (symbol("n"),)))), target)


@cache
def _fill(dtype: DType, target: Target) -> BuiltKernel:
    b = Builder()
    return _fixture(b, b.apply("full", shape=(symbol("n"),), dtype=dtype, value=1), target)


@cache
def _sweep(target: Target) -> BuiltKernel:
    b = Builder()
    rows = b.input(None, TensorType(FLOAT32, (symbol("n"), _ROW)))
    return _fixture(b, b.apply("reduce", rows, axes=(1,), op="add"), target)


def _fixture(b: Builder, result: Value, target: Target) -> BuiltKernel:
    body = b.finish([result])
    workload, _ = Workload.of(Node(KERNEL, body.inputs, subgraphs=(body,)))
    plain = (Layout.plain(result.rank),)
    problem = Problem(workload, general_target(target), plain * len(body.inputs), plain)
    request = KernelRequest(*default_choice(problem))
    return BuiltKernel(request, (), build_kernels([request])[request])

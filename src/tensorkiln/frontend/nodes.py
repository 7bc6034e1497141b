"""Reads a graph or function as well-formed nodes, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.limits import check_subgraph_nesting
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.onnx_core import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    defs,
)

_NEWEST_OPSETS = {domain: newest for domain, (_, newest) in defs.schema_version_map().items()}


@dataclass(frozen=True, eq=False)
class OnnxNode:
    domain: str
    op_type: str
    overload: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """In both, an empty name stands for one that is left out."""
    attributes: tuple[AttributeProto, ...]
    subgraphs: Mapping[str, Body]
    """Those of its attributes that are graphs."""

    @property
    def reads(self) -> tuple[str, ...]:
        """Returns its inputs, and the names from outside that its subgraphs use."""
        captures = (name for body in self.subgraphs.values() for name in body.captures)
        return (*filter(None, self.inputs), *captures)

    @property
    def operator(self) -> str:
        spelling = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        return spelling if spelling.isprintable() else repr(spelling)

    @property
    def nickname(self) -> str:
        """Returns its name, or failing that its result's."""
        return repr(self.name) if self.name or not self.outputs else f"for {self.outputs[0]!r}"

    @property
    def label(self) -> str:
        return f"{self.operator} {self.nickname}"


@dataclass(frozen=True, eq=False)
class Body:
    inputs: tuple[str, ...]
    nodes: tuple[OnnxNode, ...]
    outputs: tuple[str, ...]
    opsets: Mapping[str, int]
    captures: tuple[str, ...] = ()
    """For a subgraph: the names that it takes from the enclosing graphs."""
    stored: tuple[tuple[str, TensorProto | SparseTensorProto], ...] = ()
    """For a subgraph: its initialisers."""


@contextmanager
def blaming(subject: str) -> Iterator[None]:
    """Puts `subject` in front of the message of any `ModelError`, which keeps its class."""
    try:
        yield
    except ModelError as error:
        error.args = (f"{subject}: {error}",)
        raise


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def read_opsets(
    imports: Iterable[OperatorSetIdProto], outer: Mapping[str, int] = _NEWEST_OPSETS
) -> dict[str, int]:
    """Returns the opset of each domain.

    A domain without an import has its `outer` opset: the newest, as in ONNX Runtime.
    """
    return {**outer, **{domain_name(entry.domain): entry.version for entry in imports}}


def function_body(function: FunctionProto, outer_opsets: Mapping[str, int]) -> Body:
    opsets = read_opsets(function.opset_import, outer_opsets)
    return read_body(function.input, function.node, function.output, opsets)


def read_body(
    inputs: Iterable[str],
    protos: Iterable[NodeProto],
    outputs: Iterable[str],
    opsets: Mapping[str, int],
    depth: int = 0,
) -> Body:
    """Reads the nodes of a graph or function, in an order in which they can run.

    Raises `ModelError` for a cycle, or a name that is undefined or defined twice. `depth` counts
    the enclosing graphs, which are left to define what this one does not.
    """
    inputs, outputs = tuple(inputs), tuple(map(text, outputs))
    nodes = [_read_node(proto, opsets, depth) for proto in protos]
    producers: dict[str, OnnxNode | None] = {}
    for name in inputs:
        if name in producers:
            raise ModelError(f"there are two inputs named {name!r}")
        producers[name] = None
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers:
                raise ModelError(f"{node.label}: its output {name!r} is already defined")
            producers[name] = node
    used = [*(name for node in nodes for name in node.reads), *outputs] if depth else []
    captures = tuple(dict.fromkeys(name for name in used if name and name not in producers))
    producers.update(dict.fromkeys(captures))
    for name in filter(None, outputs):
        if name not in producers:
            raise ModelError(f"nothing defines the output {name!r}")
    return Body(inputs, _producers_first(nodes, producers), outputs, opsets, captures)


def _read_subgraph(graph: GraphProto, opsets: Mapping[str, int], depth: int) -> Body:
    check_subgraph_nesting(depth)
    stored: list[tuple[str, TensorProto | SparseTensorProto]] = [
        *((tensor.name, tensor) for tensor in graph.initializer),
        *((tensor.values.name, tensor) for tensor in graph.sparse_initializer),
    ]
    constants = dict.fromkeys(name for name, _ in stored)  # Of two with one name, the last counts.
    inputs = tuple(info.name for info in graph.input if info.name not in constants)
    outputs = [info.name for info in graph.output]
    if not all(outputs):
        raise ModelError("a subgraph has an output without a name")
    body = read_body([*inputs, *constants], graph.node, outputs, opsets, depth)
    return replace(body, inputs=inputs, stored=tuple(stored))


def _read_node(node: NodeProto, opsets: Mapping[str, int], depth: int) -> OnnxNode:
    subgraphs = {
        text(attribute.name): _read_subgraph(attribute.g, opsets, depth + 1)
        for attribute in node.attribute
        if attribute.type == AttributeProto.GRAPH and not attribute.ref_attr_name
    }
    return OnnxNode(
        domain_name(node.domain),
        text(node.op_type),
        node.overload,
        node.name,
        tuple(node.input),
        tuple(node.output),
        # The standard leaves names with two underscores in front to tools, for their own notes.
        tuple(each for each in node.attribute if not text(each.name).startswith("__")),
        subgraphs,
    )


def _producers_first(
    nodes: Sequence[OnnxNode], producers: Mapping[str, OnnxNode | None]
) -> tuple[OnnxNode, ...]:
    """Sorts the nodes so that each follows the producers of what it reads.

    Nodes that are already in order stay so. The search keeps its own stack, for long chains.
    """
    placed: dict[OnnxNode, None] = {}
    entered: set[OnnxNode] = set()
    for root in nodes:
        stack = [] if root in placed else [(root, iter(root.reads))]
        while stack:
            node, remaining = stack[-1]
            entered.add(node)
            name = next(remaining, None)
            if name is None:
                placed[stack.pop()[0]] = None
            elif name not in producers:
                raise ModelError(f"{node.label}: nothing defines its input {name!r}")
            elif (producer := producers[name]) and producer not in placed:
                if producer in entered:
                    raise ModelError(f"{node.label}: its input {name!r} is part of a cycle")
                stack.append((producer, iter(producer.reads)))
    return tuple(placed)

"""The structure of a graph or function: well-formed nodes, in an order in which they can run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnx import AttributeProto, FunctionProto, NodeProto, OperatorSetIdProto

from tensorkiln.base.errors import ModelError
from tensorkiln.frontend.loading import text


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

    @property
    def operator(self) -> str:
        spelling = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        return spelling if spelling.isprintable() else repr(spelling)

    @property
    def nickname(self) -> str:
        """Its name, or failing that its result's."""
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


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def function_body(function: FunctionProto, outer_opsets: Mapping[str, int]) -> Body:
    opsets = {**outer_opsets, **read_opsets(function.opset_import)}
    return read_body(function.input, function.node, function.output, opsets)


def read_body(
    inputs: Iterable[str],
    protos: Iterable[NodeProto],
    outputs: Iterable[str],
    opsets: Mapping[str, int],
) -> Body:
    """Raises `ModelError` for a cycle, or a name that is undefined or defined twice."""
    inputs, outputs = tuple(inputs), tuple(map(text, outputs))
    nodes = list(map(_read_node, protos))
    producers: dict[str, OnnxNode | None] = {}
    for name in inputs:
        if name in producers:
            raise ModelError(f"there are two inputs or initialisers named {name!r}")
        producers[name] = None
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in producers:
                raise ModelError(f"{node.label}: its output {name!r} is already defined")
            producers[name] = node
    for name in filter(None, outputs):
        if name not in producers:
            raise ModelError(f"nothing defines the output {name!r}")
    return Body(inputs, _producers_first(nodes, producers), outputs, opsets)


def _read_node(node: NodeProto) -> OnnxNode:
    return OnnxNode(
        domain_name(node.domain),
        text(node.op_type),
        node.overload,
        node.name,
        tuple(node.input),
        tuple(node.output),
        tuple(node.attribute),
    )


def _producers_first(
    nodes: Sequence[OnnxNode], producers: Mapping[str, OnnxNode | None]
) -> tuple[OnnxNode, ...]:
    """Nodes that are already in order stay so. The search keeps its own stack, for long chains."""
    placed: dict[OnnxNode, None] = {}
    entered: set[OnnxNode] = set()
    for root in nodes:
        stack = [] if root in placed else [(root, filter(None, root.inputs))]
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
                stack.append((producer, filter(None, producer.inputs)))
    return tuple(placed)

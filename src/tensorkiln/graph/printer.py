"""Prints the graph IR as text, for people."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from tensorkiln.graph.ir import Graph, Value

_QUOTED_ELEMENTS = 4


def format_graph(graph: Graph) -> str:
    return "\n".join(_lines(graph, "graph", "")) + "\n"


def _lines(graph: Graph, title: str, indent: str) -> Iterator[str]:
    names: dict[Value, str] = {}
    numbers = itertools.count()

    def declared(value: Value) -> str:
        name = value.name or next(numbers)
        names[value] = f"%{name}" if str(name).isidentifier() or not value.name else f"%{name!r}"
        return f"{names[value]}: {value.type}"

    def used(value: Value) -> str:
        if value.data is None:
            return names.get(value, "<undefined>")
        if value.data.size > _QUOTED_ELEMENTS:
            return f"const {value.type}"
        return (
            f"{value.dtype}({value.data.astype(float if value.dtype.is_float else int).tolist()})"
        )

    yield f"{indent}{title}({', '.join(map(declared, graph.inputs))}):"
    for node in graph.nodes:
        arguments = [*map(used, node.inputs), *(f"{k}={v!r}" for k, v in node.attributes.items())]
        if node.op.name == "kernel" and (node.place.library or node.place.reason):
            arguments.append(f"{node.place.site.value}={node.place.library or node.place.reason!r}")
        results = ", ".join(map(declared, node.outputs))
        comment = f"  # {node.sources[0]}" if node.sources and not node.subgraphs else ""
        assigned = f"{results} = " if results else ""
        yield f"{indent}  {assigned}{node.op}({', '.join(arguments)}){comment}"
        for subgraph in node.subgraphs:
            yield from _lines(subgraph, "body", indent + "    ")
    yield f"{indent}  return {', '.join(map(used, graph.outputs))}"

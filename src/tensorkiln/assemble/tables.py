"""Stores a table once where a product has the same weights, as a tied embedding and head do.

The product packs them as it likes. The gather reads only a few rows, so it takes that layout.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.weights import Contents, copied_constant
from tensorkiln.base.dtypes import Array
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.ir.layout import Layout
from tensorkiln.targets.common.kernel import Kernel


def tables_of(kernel: Node) -> Iterator[tuple[int, Value]]:
    """Yields the constants of which a kernel only gathers parts, each after its position."""
    (body,) = kernel.subgraphs
    for position, (inner, outer) in enumerate(zip(body.inputs, kernel.inputs, strict=True)):
        if outer.data is not None and _is_only_gathered(inner, body):
            yield position, outer


def _is_only_gathered(value: Value, body: Graph) -> bool:
    return value not in body.outputs and all(
        (node.op.name == "gather" and node.inputs[0] is value)
        or (node.op.kind is Kind.VIEW and _is_only_gathered(node.outputs[0], body))
        for node in body.nodes
        if value in node.inputs
    )


def share_tables(
    requests: Mapping[Node, KernelRequest], kernels: Mapping[KernelRequest, Kernel]
) -> tuple[dict[Node, KernelRequest], list[Array]]:
    """Returns new requests for the gathers that can share, and the other tables."""
    generated = {node: request for node, request in requests.items() if not request.is_library}
    changed, unshared = dict[Node, KernelRequest](), set[Value]()
    for node, request in generated.items():
        layouts = list(request.problem.input_layouts)
        for position, table in tables_of(node):
            found = _layout_elsewhere(table, request, generated, kernels)
            layouts[position] = found or layouts[position]
            unshared.update(() if found else (table,))
        if tuple(layouts) != request.problem.input_layouts:
            problem = replace(request.problem, input_layouts=tuple(layouts))
            changed[node] = replace(request, problem=problem)
    return changed, [table.data for table in unshared if table.data is not None]


def _layout_elsewhere(
    table: Value,
    reader: KernelRequest,
    requests: Mapping[Node, KernelRequest],
    kernels: Mapping[KernelRequest, Kernel],
) -> Layout | None:
    """Finds the layout in which an anchor's kernel holds this matrix, or its transpose."""
    if table.rank != 2 or table.data is None:
        return None
    for node, request in requests.items():
        has_its_size = any(x.data is not None and x.size == table.size for x in node.inputs)
        if not (has_its_size and request.problem.anchors):
            continue
        for name, text in kernels[request].operands:
            packed = Layout.parse(text)
            array = copied_constant(request, node.inputs, name, packed)
            if array is None or array.ndim != 2 or request.is_on_device != reader.is_on_device:
                continue
            turned = Layout(tuple((1 - axis, block) for axis, block in packed.parts))
            for layout in (packed, turned):
                if Contents(table.data, layout) == Contents(array, packed):
                    return layout
    return None

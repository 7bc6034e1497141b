"""Takes the work that is the same in every iteration out of a loop's body.

A loop that may run no times must not fail for what its body would have done. From such a loop only
work is taken that checks nothing, and that no check before it in the body could be guarding.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tensorkiln.graph.builder import Builder
from tensorkiln.graph.inference import infer
from tensorkiln.graph.ir import Graph, Node, Value, indices_in
from tensorkiln.graph.operator import Kind
from tensorkiln.ir.expr import Fail
from tensorkiln.ir.index import Symbol, high, low
from tensorkiln.ir.node import variables_of, walk
from tensorkiln.ir.tensor import Stage, stages_of
from tensorkiln.ops.host import DEFINE, LOOP, REQUIRE


def hoist(graph: Graph) -> Graph:
    if not graph.has_operator(LOOP.name):
        return graph
    b = Builder()
    new = {value: b.input(value.name, value.type) for value in graph.inputs}
    for node in graph.nodes:
        inputs = [new.get(x, x) for x in node.inputs]
        subgraphs = list(map(hoist, node.subgraphs))
        if node.op is LOOP:
            inputs, subgraphs[0] = _without_invariants(b, node, inputs, subgraphs[0])
        _copy(b, node, inputs, subgraphs, new)
    return b.finish([new.get(x, x) for x in graph.outputs], graph.output_names)


def _copy(
    b: Builder, node: Node, inputs: list[Value], graphs: Sequence[Graph], new: dict[Value, Value]
) -> None:
    b.sources = node.sources
    copy = b.add(node.op, inputs, node.attributes, [x.type for x in node.outputs], graphs)
    new.update(zip(node.outputs, copy.outputs, strict=True))


def _without_invariants(
    b: Builder, loop: Node, operands: list[Value], body: Graph
) -> tuple[list[Value], Graph]:
    """Adds the body's invariant work to `b`, and returns the loop's new operands and body."""
    invariant = _invariant_nodes(loop, body)
    taken = {node for node in invariant if _is_work(node) or node.has_effect}
    if not any(map(_is_work, taken)):
        return operands, body
    outside = dict(zip(body.inputs, operands, strict=True))
    for node in invariant:  # Those that nothing outside needs are dropped as dead.
        _copy(b, node, [outside.get(x, x) for x in node.inputs], (), outside)

    inner = Builder()
    new = {value: inner.input(value.name, value.type) for value in body.inputs}
    for node in body.nodes:
        if node in taken:
            new |= {value: inner.input(None, value.type) for value in node.outputs}
        else:
            _copy(inner, node, [new.get(x, x) for x in node.inputs], node.subgraphs, new)
    rest = inner.finish([new.get(x, x) for x in body.outputs])
    uses, carried = rest.use_counts(), body.inputs[: loop.attributes["carried"]]
    given = {
        new[x]: outside[x] for x in new if x in carried or (new[x].node is None and uses[new[x]])
    }
    return list(given.values()), Graph(tuple(given), rest.nodes, rest.outputs)


def _is_work(node: Node) -> bool:
    """Says whether storing a node's result beats repeating it in the kernels that read it."""
    if node.op.kind in (Kind.VIEW, Kind.HOST) or all(x.data is not None for x in node.inputs):
        return False  # What is left of constants decodes them, and would make them larger.
    is_spread = all(x.size != node.outputs[0].size for x in node.inputs)
    return node.op.kind is not Kind.ELEMENTWISE or not is_spread


def _invariant_nodes(loop: Node, body: Graph) -> list[Node]:
    """Lists the nodes that give the same in each iteration, and may run in front of the loop.

    A random operator is not one, as it depends on a symbol that the body draws.
    """
    limit = loop.attributes["limit"]
    if high(limit) < 2:
        return []
    is_sure_to_run, is_checked = low(limit) > 0, False
    varying = set(body.inputs[: loop.attributes["carried"]])
    local, found = set(loop.defined_symbols), []
    for node in body.nodes:
        symbols = _symbols_of(node) - set(node.defined_symbols)
        if not varying.isdisjoint(node.inputs) or not local.isdisjoint(symbols):
            moves = False
        elif node.op.kind is Kind.HOST:
            moves = is_sure_to_run and not is_checked and node.op in (REQUIRE, DEFINE)
        else:
            moves = not (is_checked and symbols) and (is_sure_to_run or _is_harmless(node))
        if moves:
            found.append(node)
            continue
        varying.update(node.outputs)
        local.update(node.defined_symbols)
        if node.op is REQUIRE:
            is_checked |= any(local.isdisjoint(variables_of(x)) for x in node.attributes["margins"])
    return found


def _symbols_in(items: Iterable[object]) -> set[Symbol]:
    return {x for x in walk(indices_in(tuple(items))) if isinstance(x, Symbol)}


def _symbols_of(node: Node) -> set[Symbol]:
    return _symbols_in([*(x.shape for x in node.inputs + node.outputs), *node.attributes.values()])


def _is_harmless(node: Node) -> bool:
    """Says whether a node cannot fail, and has no open size but those of its operands."""
    inferred = infer(node.op, [x.type for x in node.inputs], node.attributes)
    known = {extent for x in node.inputs for extent in x.shape}
    if inferred.unproven or not known.issuperset(indices_in(tuple(x.shape for x in node.outputs))):
        return False
    return all(
        isinstance(stage, Stage) and not any(isinstance(x, Fail) for x in walk(stage.values))
        for stage in stages_of(inferred.results)
    )

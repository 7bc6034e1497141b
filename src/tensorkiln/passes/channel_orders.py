"""Takes out the memory layouts that ONNX Runtime's optimiser wrote into a graph.

Its layers put channels last or in blocks, and the standard operators between them work in that
order. Each such view moves down the graph until the next layer's inverse cancels it. What is left
is the model as it was written, for `select` to lay out.
"""

from __future__ import annotations

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import OPERATORS, Kind
from tensorkiln.graph.pattern import anything, op, result_of
from tensorkiln.ops.channels import BLOCKS_UNDONE, to_channels_first, to_channels_last
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule
from tensorkiln.passes.simplify import attributes_of, reshapes, transposes, unchanged

_X = anything("x")
_ELEMENTWISE = tuple(name for name, each in OPERATORS.items() if each.kind is Kind.ELEMENTWISE)
_PER_AXIS = ("shape", "starts", "steps", "before", "after")
"""The attributes that have an item for each axis."""

RULES = [
    Rule(op("reshape", _X), unchanged),
    Rule(op("reshape", op("reshape", _X)), reshapes),
    Rule(op("transpose", _X), transposes),
]


def channel_orders(graph: Graph) -> Graph:
    return rewrite(graph, RULES) if _has_channel_views(graph) else graph


def _has_channel_views(graph: Graph) -> bool:
    return any(
        node.op.name in ("channels_last", "channel_blocks")
        or any(map(_has_channel_views, node.subgraphs))
        for node in graph.nodes
    )


@rule(RULES, op("transpose", op("channels_last", _X)))
def last_undone(b: Rewriting, result: Value, x: Value) -> Value:
    first = to_channels_last(x.rank)
    return b.apply("transpose", x, order=tuple(first[a] for a in attributes_of(result)["order"]))


@rule(RULES, op("transpose", op("channel_blocks", _X)))
def blocks_undone(b: Rewriting, result: Value, x: Value) -> Value | None:
    is_inverse = attributes_of(result)["order"] == BLOCKS_UNDONE
    return b.apply("reshape", x, shape=result.shape) if is_inverse else None


@rule(RULES, result_of(*_ELEMENTWISE, "concat", "broadcast", "slice", "pad", "reduce"))
def before_channels_last(b: Rewriting, result: Value) -> Value | None:
    assert result.node
    node, rank = result.node, result.rank
    if not any(x.producer("channels_last") and x.rank == rank for x in node.inputs):
        return None
    order, attributes = to_channels_first(rank), dict(node.attributes)
    for name in attributes.keys() & _PER_AXIS:
        attributes[name] = tuple(attributes[name][axis] for axis in order)
    if "axis" in attributes:
        attributes["axis"] = order.index(attributes["axis"])
    if "axes" in attributes:
        attributes["axes"] = tuple(sorted(map(order.index, attributes["axes"])))

    def channels_first(x: Value) -> Value:
        if x.rank == 0:
            return x
        ranked = b.apply("reshape", x, shape=(1,) * (rank - x.rank) + x.shape)
        return b.apply("transpose", ranked, order=order)

    operands = map(channels_first, node.inputs)
    return b.apply("channels_last", b.apply(node.op, *operands, **attributes))


def _blocking(value: Value) -> Node | None:
    """Finds the `channel_blocks` that gives this value, as it is or in its operand's shape."""
    reshaped = value.producer("reshape")
    if reshaped is None:
        return value.producer("channel_blocks")
    node = reshaped.inputs[0].producer("channel_blocks")
    return node if node and node.inputs[0].shape == value.shape else None


@rule(RULES, result_of(*_ELEMENTWISE, "concat"))
def before_channel_blocks(b: Rewriting, result: Value) -> Value | None:
    assert result.node
    node = result.node
    is_concat = node.op.name == "concat"
    blockings = {x: _blocking(x) for x in node.inputs if is_concat or x.size != 1}
    found = {x: each for x, each in blockings.items() if each and x.rank == result.rank}
    blocks = {each.attributes["block"] for each in found.values()}
    if len(found) < len(blockings) or len(blocks) != 1:
        return None
    # With four axes, only the first two still mean what their shape says.
    if is_concat:
        lines_up = node.attributes["axis"] < 2
    else:
        kept = slice(1, 2) if result.rank == 5 else slice(1, None)
        lines_up = all(x.shape[kept] == result.shape[kept] for x in found)
    if not lines_up:
        return None
    operands = (
        found[x].inputs[0] if x in found else b.apply("reshape", x, shape=()) for x in node.inputs
    )
    logical = b.apply(node.op, *operands, **node.attributes)
    blocked = b.apply("channel_blocks", logical, block=blocks.pop())
    return b.apply("reshape", blocked, shape=result.shape)


@rule(RULES, op("broadcast", op("channel_blocks", _X).named("blocked")))
def broadcast_before_blocks(b: Rewriting, result: Value, x: Value, blocked: Value) -> Value | None:
    if result.rank != blocked.rank or result.shape[1::3] != blocked.shape[1::3]:
        return None
    spread = b.apply("broadcast", x, shape=(result.shape[0], x.shape[1], *result.shape[2:4]))
    return b.apply("channel_blocks", spread, **attributes_of(blocked))

"""Takes out the memory layouts that ONNX Runtime's optimiser wrote into a graph.

Its layers put channels last or in blocks, and the standard operators between them work in that
order. Each such view moves down the graph until the next layer's inverse cancels it. What is left
is the model as it was written, for `select` to lay out.
"""

from __future__ import annotations

from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind, operators
from tensorkiln.graph.pattern import anything, op, result_of
from tensorkiln.ir.index import replaced
from tensorkiln.ops.channels import BLOCKS_UNDONE, to_channels_first, to_channels_last
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule
from tensorkiln.passes.simplify import attributes_of, reshapes, transposes, unchanged

_X = anything("x")
_ELEMENTWISE = tuple(name for name, each in operators().items() if each.kind is Kind.ELEMENTWISE)
_PER_AXIS = ("shape", "starts", "steps", "before", "after")
"""The attributes that have an item for each axis."""

RULES = [
    Rule(op("reshape", _X), unchanged),
    Rule(op("reshape", op("reshape", _X)), reshapes),
    Rule(op("transpose", _X), transposes),
]
_UNPADDING: list[Rule] = []
_LONGEST_PADDED_CHAIN = 16


def channel_orders(graph: Graph) -> Graph:
    # Which values are shared is only known once the views are gone.
    return rewrite(rewrite(graph, RULES), _UNPADDING) if _has_channel_views(graph) else graph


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


@rule(_UNPADDING, op("slice", _X))
def padding_never_computed(b: Rewriting, result: Value, x: Value) -> Value | None:
    """Computes only the channels that a slice keeps, so that their padding is never computed.

    Blocks pad the channels, and a slice drops the padding where the blocks end.
    """
    cut = attributes_of(result)
    if x.rank != 4 or any(cut["starts"]) or set(cut["steps"]) != {1}:
        return None
    count = result.shape[1]
    if not isinstance(count, int) or count in (0, x.shape[1]) or x.data is not None:
        return None
    is_of_channels = result.shape == replaced(x.shape, 1, count)
    return _first_channels(b, x, count, _LONGEST_PADDED_CHAIN) if is_of_channels else None


def _first_channels(b: Rewriting, x: Value, count: int, reach: int) -> Value | None:
    """Computes only these channels of an image or its operand, if nothing reads the others."""
    axis, node = x.rank - 3, x.node
    if axis < 0 or x.shape[axis] == 1:
        return x
    if x.data is not None:
        return _leading(b, x, axis, count)
    if node is None or x.rank != 4 or reach == 0 or b.is_shared(x):
        return None
    attributes, source = dict(node.attributes), node.inputs[0] if node.inputs else x
    operands: list[Value | None]
    if node.op.name == "pad":
        is_inverse = source.shape == replaced(x.shape, 1, count) and not any(attributes["before"])
        return source if is_inverse else None
    if node.op.name == "conv" and attributes["groups"] == 1:
        operands = [source, _leading(b, node.inputs[1], 0, count)]
    elif node.op.name == "conv" and attributes["groups"] == source.shape[1] == x.shape[1]:
        attributes["groups"] = count
        inner = _first_channels(b, source, count, reach - 1)
        operands = [inner, _leading(b, node.inputs[1], 0, count)]
    elif node.op.name == "pool" or node.op.kind is Kind.ELEMENTWISE:
        operands = [_first_channels(b, each, count, reach - 1) for each in node.inputs]
    else:
        return None
    if None in operands:
        return None
    b.absorb(node)
    return b.apply(node.op, *filter(None, operands), **attributes)


def _leading(b: Rewriting, x: Value, axis: int, count: int) -> Value:
    shape = replaced(x.shape, axis, count)
    return b.apply("slice", x, starts=(0,) * x.rank, steps=(1,) * x.rank, shape=shape)

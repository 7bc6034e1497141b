"""Gives attention one form, so that fusion finds it however an exporter spelled it."""

from __future__ import annotations

from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, op
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule
from tensorkiln.passes.simplify import attributes_of

RULES: list[Rule] = []
_X = anything("x")
_WEIGHTS = op("exp", _X - op("reduce", _X).named("peak")).named("weights")


def recognise(graph: Graph) -> Graph:
    return rewrite(graph, RULES)


@rule(RULES, _WEIGHTS / op("reduce", anything("weights")).named("mass"))
def softmax_written_out(
    b: Rewriting, result: Value, x: Value, peak: Value, weights: Value, mass: Value
) -> Value | None:
    axes = attributes_of(peak)["axes"]
    found = attributes_of(peak)["op"], attributes_of(mass)["op"], attributes_of(mass)["axes"]
    if found != ("max", "add", axes):
        return None
    return b.apply("softmax", x, axes=axes)


@rule(RULES, op("reshape", (op("reshape", _X).named("split") + anything("mask")).named("masked")))
def mask_between_reshapes(
    b: Rewriting, result: Value, x: Value, split: Value, mask: Value, masked: Value
) -> Value | None:
    """Adds a mask to the scores in their own shape, without the reshapes around the sum.

    Scores are often (batch * heads, queries, keys), and given four axes only to be masked.
    """
    is_round_trip = result.shape == x.shape and split.shape == masked.shape
    if not is_round_trip or split.shape[-2:] != x.shape[-2:] or b.is_shared(masked):
        return None
    assert masked.node
    b.absorb(masked.node)
    spread = b.apply("broadcast", mask, shape=split.shape)
    return b.apply("add", x, b.apply("reshape", spread, shape=x.shape))

"""Gives attention and group normalisation one form each, however an exporter spelled them."""

from __future__ import annotations

from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import anything, constant, op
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


_STANDARDISED = op("standardise", op("reshape", _X)).named("groups")
_SCALED = _STANDARDISED | (_STANDARDISED * constant("scale"))


@rule(RULES, op("reshape", (_SCALED | (_SCALED + constant("shift"))).named("normalised")))
def groups_as_instances(
    b: Rewriting,
    result: Value,
    x: Value,
    groups: Value,
    normalised: Value,
    scale: Value | None = None,
    shift: Value | None = None,
) -> Value | None:
    """Normalises groups of channels in their own shape, which keeps the channels an axis.

    PyTorch reshapes each group into one channel, and normalises those.
    """
    attributes, count = attributes_of(groups), groups.shape[1]
    if attributes["groups"] or not isinstance(count, int) or not count or b.is_shared(normalised):
        return None
    if x.rank < 3 or x.shape[:2] != result.shape[:2] or x.shape[0] != groups.shape[0]:
        return None
    channels, by_group = x.shape[1], (count, *[1] * (groups.rank - 2))
    if not isinstance(channels, int) or channels % count or normalised.shape != groups.shape:
        return None
    steps = [(name, each) for name, each in (("mul", scale), ("add", shift)) if each]
    if any(each.shape != by_group for _, each in steps):
        return None
    assert groups.node
    b.absorb(groups.node)
    y = b.apply("standardise", x, groups=count, epsilon=attributes["epsilon"])
    for name, parameter in steps:
        assert parameter.data is not None
        if name == "add" or (parameter.data != 1).any():
            repeated = parameter.data.repeat(channels // count)
            y = b.apply(name, y, b.constant(repeated.reshape(channels, *[1] * (x.rank - 2))))
    return y if y.shape == result.shape else b.apply("reshape", y, shape=result.shape)

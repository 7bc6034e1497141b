"""Runs a 1x1 convolution before the upsampling that feeds it, where there are fewer pixels.

One mixes channels and the other pixels, both linearly, so they commute. A concatenation between
them is never stored: each upsampled part takes its share of the weights, and the results are added.
Like any reordered sum, this changes rounding.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.pattern import anything, constant, op
from tensorkiln.ir.evaluate import evaluate_index
from tensorkiln.ir.index import Index, replaced
from tensorkiln.ir.node import variables_of
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_RESIZES = ("resample", "resample_nearest", "repeat")
_LEAST_GROWTH = 2
_MANY_CHANNELS = 64
"""The products that so many inputs save cost more than resizing one more output does."""
_SAMPLE_SIZE = 512


def late_upsampling(graph: Graph) -> Graph:
    return rewrite(graph, RULES) if graph.has_operator(*_RESIZES) else graph


def is_pointwise(conv: Node) -> bool:
    attributes = conv.attributes
    is_dense = attributes["groups"] == 1 and set(conv.inputs[1].shape[2:]) == {1}
    is_unpadded = set(attributes["before"] + attributes["after"]) == {0}
    return is_dense and is_unpadded and set(attributes["strides"]) == {1}


def _resizes_pixels(node: Node) -> bool:
    if node.op.name == "repeat":
        return bool(node.attributes["factors"][:2] == (1, 1))
    return bool(node.attributes["axis"] >= 2)


def _sample(size: Index) -> int:
    return evaluate_index(size, dict.fromkeys(variables_of(size), _SAMPLE_SIZE))


def _upsampling_of(b: Rewriting, part: Value, filters: Index) -> list[Node]:
    """Lists the resizes that make `part`, first to last, if they are worth delaying."""
    steps, source = list[Node](), part
    while (node := source.producer(*_RESIZES)) and _resizes_pixels(node):
        if b.is_shared(source):
            break
        steps.insert(0, node)
        source = node.inputs[0]
    grows = _sample(part.size) >= _LEAST_GROWTH * _sample(source.size)
    return (
        steps if grows and _sample(part.shape[1]) >= min(_sample(filters), _MANY_CHANNELS) else []
    )


def _sized_like(b: Rewriting, part: Value, whole: Value) -> Value:
    """Spells a part's open sizes as its concatenation does, which has checked that they agree."""
    shape = replaced(whole.shape, 1, part.shape[1])
    if shape == part.shape:
        return part
    return b.apply("slice", part, starts=(0,) * part.rank, steps=(1,) * part.rank, shape=shape)


@rule(RULES, op("conv", anything("x"), constant("w")))
def convolve_first(b: Rewriting, result: Value, x: Value, w: Value) -> Value | None:
    conv, weights = result.node, w.data
    assert conv and weights is not None
    if x.dtype is not FLOAT32 or not is_pointwise(conv) or b.is_shared(x):
        return None
    joined = x.producer("concat")
    parts = joined.inputs if joined and joined.attributes["axis"] == 1 else (x,)
    widths = [part.shape[1] for part in parts if isinstance(part.shape[1], int)]
    if len(widths) < len(parts) or 0 in widths:
        return None
    delayed = {n: s for n, p in enumerate(parts) if (s := _upsampling_of(b, p, w.shape[0]))}
    if not delayed:
        return None

    def convolved(source: Value, positions: Sequence[int]) -> Value:
        channels = [sum(widths[:n]) + channel for n in positions for channel in range(widths[n])]
        share = w if len(parts) == 1 else b.constant(weights.take(channels, axis=1))
        return b.apply("conv", source, share, **conv.attributes)

    terms = []
    for position, steps in delayed.items():
        term = convolved(steps[0].inputs[0], [position])
        for each in steps:
            b.absorb(each)
            term = b.apply(each.op, term, *each.inputs[1:], **each.attributes)
        terms.append(_sized_like(b, term, x))
    total = reduce(partial(b.apply, "add"), terms)
    if not (kept := [n for n in range(len(parts)) if n not in delayed]):
        return total
    # This convolution comes last, so that the sum and whatever follows it are its epilogue.
    others = [_sized_like(b, parts[n], x) for n in kept]
    rest = b.apply("concat", *others, axis=1) if others[1:] else others[0]
    return b.apply("add", convolved(rest, kept), total)

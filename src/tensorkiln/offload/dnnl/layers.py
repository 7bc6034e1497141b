"""Turns each match into what oneDNN is asked to run: one primitive with its post-operations."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from tensorkiln.graph.pattern import Pattern, anything, op
from tensorkiln.offload.dnnl import api
from tensorkiln.offload.dnnl.post_ops import ONLY_NAN, Binary, PostOp, by_number, linear
from tensorkiln.offload.epilogues import is_along, is_whole, steps_between
from tensorkiln.offload.interface import Match, Tensor

_MOST_POST_OPS = 8
"""Of the graph's. On average each becomes at most three of oneDNN's, which takes 32."""
_MOST_MATMUL_RANK = 6
_MOST_ELEMENTS = 1 << 29
"""oneDNN's kernels keep offsets in bytes in 32 bits."""
_ELEMENTWISE = ("add", "sub", "mul", "div", "max", "min")


def _with_post_ops(anchor: Pattern) -> Pattern:
    chain = anchor = anchor.named("anchor")
    for _ in range(_MOST_POST_OPS):
        chain = anchor | op(" ".join(_ELEMENTWISE), chain, anything())
    return chain


PATTERNS = {
    "convolution": _with_post_ops(op("conv", anything("x"), anything("w"))),
    "matmul": _with_post_ops(
        op("matmul", op("reshape", anything("x")) | anything("x"), anything("w"))
    ),
    "pooling": _with_post_ops(op("pool reduce", anything("x"))),
}


@dataclass(frozen=True)
class DnnlLayer:
    kind: str
    """The name of its pattern."""
    source: Tensor
    weights: Tensor | None
    anchor: Tensor
    attributes: Mapping[str, Any]
    """The anchor's. A reduction has those of the pool that it amounts to."""
    bias: Tensor | None
    post_ops: tuple[PostOp, ...]
    result: Tensor

    @property
    def operands(self) -> list[Tensor]:
        others = (each.operand for each in self.post_ops if isinstance(each, Binary))
        return [x for x in (self.source, self.weights, self.bias, *others) if x]


def layer_of(match: Match) -> DnnlLayer | str:
    """Returns the layer that runs a match, or the reason to decline."""
    anchor, source, weights = match.named["anchor"], match.named["x"], match.named.get("w")
    tensors = [x for x in (source, weights, anchor) if x]
    if other := next((x.dtype for x in tensors if x.dtype != "float32"), None):
        return f"only float32 is offloaded, not {other}"
    if max(math.prod(x.shape) for x in tensors) >= _MOST_ELEMENTS:
        return "a tensor has 2 GiB or more"
    if source.scalar is not None:
        return "its operand is one number"
    attributes = anchor.attributes
    if anchor.operator == "reduce":
        if (len(source.shape), attributes["axes"], attributes["op"]) != (4, (2, 3), "add"):
            return "the only reduction that it pools is a sum over a whole image"
        attributes = {"op": "add", "size": source.shape[2:], "before": (0, 0), "after": (0, 0)}
        attributes |= {"strides": (1, 1), "dilations": (1, 1)}
    if reason := _misfit(match.pattern, anchor, attributes):
        return reason

    steps = steps_between(anchor, match.result)
    channels = len(anchor.shape) - 1 if match.pattern == "matmul" else 1
    bias = None
    if weights and steps and steps[0][0] == "add" and is_along(steps[0][1], anchor, channels):
        bias = steps.pop(0)[1]
    post_ops: list[PostOp] = []
    if attributes.get("op") == "add":  # oneDNN only averages.
        count = math.prod(attributes["size"])
        if steps and (steps[0][0], steps[0][1].scalar) == ("div", count):
            del steps[0]
        else:
            post_ops.append(linear(count))
    if match.result.shape != anchor.shape:
        return "a post-operation broadcasts the result"
    for operator, operand in steps:
        if operand.scalar is not None:
            more = by_number(operator, operand.scalar, post_ops)
            if isinstance(more, str):
                return more
            post_ops += more
        elif operator not in api.BINARY:
            return f"{operator} is a post-operation only with a number"
        elif is_whole(operand, anchor) or (channels == 1 and is_along(operand, anchor, 1)):
            post_ops.append(Binary(api.BINARY[operator], operand))
        else:
            # Other broadcasts fall to oneDNN's reference code, many times slower than ours.
            return f"the operand of {operator} is neither whole nor one number for each channel"
    kind, result = match.pattern, match.result
    return DnnlLayer(kind, source, weights, anchor, attributes, bias, tuple(post_ops), result)


def keeping_nan(layer: DnnlLayer) -> list[DnnlLayer]:
    """Returns the layers that compute this one without losing NaN.

    oneDNN's max pooling passes over NaN, so it is given those of each window's average.
    """
    if layer.attributes.get("op") != "max":
        return [layer]
    found = replace(layer.anchor, number=-1 - layer.anchor.number)
    average = {**layer.attributes, "op": "add"}
    return [
        replace(layer, attributes=average, post_ops=ONLY_NAN, result=found),
        replace(layer, post_ops=(Binary(api.BINARY["add"], found), *layer.post_ops)),
    ]


def _misfit(kind: str, anchor: Tensor, window: Mapping[str, Any]) -> str | None:
    rank = len(anchor.shape)
    if kind == "matmul":
        return f"it has over {_MOST_MATMUL_RANK} axes" if rank > _MOST_MATMUL_RANK else None
    if rank > 5:
        return "it has over 3 spatial axes"
    pads = window["before"] + window["after"]
    if min(pads) < 0:
        return "its padding is negative"
    size = anchor.operands[1].shape[2:] if kind == "convolution" else window["size"]
    spans = [(n - 1) * step + 1 for n, step in zip(size, window["dilations"], strict=True)]
    if any(pad >= span for pad, span in zip(pads, spans * 2, strict=True)):
        return "a window lies wholly in the padding"
    if kind == "pooling" and max(window["dilations"]) > 1:
        return "its window is dilated"
    return None

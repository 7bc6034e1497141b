"""Converts losses, whose function bodies would take any unknown `reduction` for a sum."""

from __future__ import annotations

from tensorkiln.base.dtypes import INT64
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.checks import expect_one_of, expect_rank
from tensorkiln.frontend.converters.reduction import log_softmax
from tensorkiln.frontend.registry import converter
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal


@converter("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    b: OnnxBuilder,
    x: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> Value:
    expect_one_of(reduction, "reduction", "none", "sum", "mean")
    expect_rank(x, "the input", 2, or_more=True)
    expect_rank(labels, "the labels", x.rank - 1)
    batch, classes, *rest = x.shape
    for have, want in zip(labels.shape, (batch, *rest), strict=True):
        b.require(equal(have, want, "the labels have a dimension of ", have, " and not ", want))
    labels = b.reshape(b.cast(labels, INT64), (batch, 1, *rest))
    ignored = None if ignore_index is None else b.apply("eq", labels, ignore_index)

    def zero_if_ignored(value: Value) -> Value:
        return b.apply("select", ignored, 0, value) if ignored else value

    labels = zero_if_ignored(labels)
    losses = b.apply("neg", b.apply("gather_elements", x, labels, axis=1))
    shares = b.full(1, labels.shape, x.dtype)
    if weights:
        expect_rank(weights, "the weights", 1)
        given = weights.size
        b.require(equal(given, classes, "there are ", given, " weights for ", classes, " classes"))
        shares = b.apply("gather", weights, labels, axis=0)
        losses = b.apply("mul", losses, shares)
    if reduction == "none":
        return b.without_axes(zero_if_ignored(losses), [1])
    loss, mass = (b.reduce("add", zero_if_ignored(v), range(x.rank)) for v in (losses, shares))
    return b.reshape(b.apply("div", loss, mass) if reduction == "mean" else loss, ())


@converter("SoftmaxCrossEntropyLoss")
def softmax_cross_entropy(
    b: OnnxBuilder,
    scores: Value,
    labels: Value,
    weights: Value | None = None,
    *,
    reduction: str,
    ignore_index: int | None = None,
) -> tuple[Value, Value]:
    expect_rank(scores, "the scores", 2, or_more=True)
    logs = log_softmax(b, scores, [1])
    loss = negative_log_likelihood(
        b, logs, labels, weights, reduction=reduction, ignore_index=ignore_index
    )
    return loss, logs

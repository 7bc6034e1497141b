"""If."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.control import ChangingTypeError, add_branch
from tensorkiln.frontend.items import Absent, Item, TensorSequence, describe
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.sequences import as_tensors, from_tensors, pack, rank_of
from tensorkiln.frontend.subgraph import Subgraph
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal


@converter("If")
def if_(
    b: OnnxBuilder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> list[Item]:
    for branch in (then_branch, else_branch):
        branch.expect(0, len(b.wanted_results))
    condition, subject = b.scalar(condition, "cond"), "cond"
    if condition.data is None:
        try:
            return _at_run_time(b, condition, then_branch, else_branch)
        except ChangingTypeError as error:
            subject = f"{error}, so cond"
    return (then_branch if b.fixed_array(condition, subject) else else_branch).build(b, ())


def _at_run_time(b: OnnxBuilder, condition: Value, *branches: Subgraph) -> list[Item]:
    built: list[tuple[OnnxBuilder, list[Item]]] = []
    for is_else, branch in enumerate(branches):
        inner = b.child()
        try:
            built.append((inner, branch.build(inner, ())))
        except UnsupportedError:
            raise
        except ModelError as error:
            # The condition may be there just to keep these shapes from this branch.
            (taken,) = b.integers(b.cast(condition, INT64), "cond")
            b.require(equal(taken, is_else, str(error)))
            return branches[1 - is_else].build(b, ())

    (first, firsts), (second, seconds) = built
    pairs = list(zip(firsts, seconds, strict=True))
    left = [_flattened(first, own, other) for own, other in pairs]
    right = [_flattened(second, own, other) for other, own in pairs]
    flat = [[tensor for tensors in side for tensor in tensors] for side in (left, right)]
    results = iter(add_branch(b, condition, [(first, flat[0]), (second, flat[1])]))
    return [
        _rebuilt(b, [next(results) for _ in tensors], *pair)
        for tensors, pair in zip(left, pairs, strict=True)
    ]


def _are_alike(first: TensorSequence, second: TensorSequence) -> bool:
    """Whether they are lists of as many tensors, of the same ranks."""
    ranks = [[tensor.rank for tensor in each.listed] for each in (first, second)]
    return first.start is None and second.start is None and ranks[0] == ranks[1]


def _flattened(b: OnnxBuilder, own: Item, other: Item) -> list[Value]:
    """The tensors that a branch gives for a result, in a form that suits the other branch too."""
    if isinstance(own, Absent) and isinstance(other, Absent):
        return []
    if (
        own.dtype is not other.dtype
        and not isinstance(own, Absent)
        and not isinstance(other, Absent)
    ):
        raise ModelError(f"one branch gives {describe(own)} and the other {describe(other)}")
    if isinstance(own, Value) and isinstance(other, Value) and own.rank == other.rank:
        return [own]
    if isinstance(own, TensorSequence) and isinstance(other, TensorSequence):
        if _are_alike(own, other):
            return list(own.listed)
        ranks = {rank for rank in map(rank_of, (own, other)) if rank is not None}
        if len(ranks) == 1:
            return as_tensors(b, pack(b, own, *ranks))
    raise ChangingTypeError(f"one branch gives {describe(own)} and the other {describe(other)}")


def _rebuilt(b: OnnxBuilder, tensors: Sequence[Value], first: Item, second: Item) -> Item:
    if not isinstance(first, TensorSequence) or not isinstance(second, TensorSequence):
        return tensors[0] if tensors else first
    if _are_alike(first, second):
        return TensorSequence(first.dtype, tuple(tensors))
    return from_tensors(b, *tensors)

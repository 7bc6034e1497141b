"""Builds a choice between two ways of making results, which may be sequences or differ in rank.

A tensor whose rank depends on data is an `OpenRank`. A node that reads one is built once for each
of its candidates, in a branch, so one compile serves every rank. Results that agree in rank again
are plain tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from operator import attrgetter
from typing import TypeAlias

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.control import ChangingTypeError, add_branch
from tensorkiln.frontend.dependence import NeedsSpecialisingError
from tensorkiln.frontend.items import Absent, Item, OpenRank, TensorSequence, describe, map_tensors
from tensorkiln.frontend.limits import MAX_RANK
from tensorkiln.frontend.sequences import as_tensors, from_tensors, pack, rank_of
from tensorkiln.graph.ir import Value
from tensorkiln.graph.operator import equal
from tensorkiln.ir.node import variables_of

Branch: TypeAlias = Callable[[OnnxBuilder], Sequence[Item]]
"""Adds its nodes to the builder that chooses, or to a child of it."""
Scope: TypeAlias = dict[str, Item | None]


def is_decided_by_data(b: OnnxBuilder, value: Value) -> bool:
    """Says whether no variant for the inputs' shapes and switches would make the value constant."""
    try:
        b.fixed_array(value, "it")
    except NeedsSpecialisingError as error:
        return error.needs_data
    except UnsupportedError:
        return True
    return False


def branched(
    b: OnnxBuilder,
    condition: Value,
    branches: tuple[Branch, Branch],
    subject: str,
    *,
    leave_open: bool = False,
) -> Sequence[Item]:
    """Returns the first branch's results if the scalar `condition` holds, and else the second's.

    Results of different ranks stay open with `leave_open`, or if data decides the condition.
    Otherwise the condition, which messages call `subject`, must be known when compiling.
    """
    if condition.data is None:
        try:
            return _at_run_time(b, condition, branches, leave_open)
        except ChangingTypeError as error:
            subject = f"{error}, so {subject}"
    return branches[not b.fixed_array(condition, subject)](b)


def by_cases(
    b: OnnxBuilder,
    scope: Mapping[str, Item | None],
    name: str,
    tensor: OpenRank,
    build: Callable[[OnnxBuilder, Scope], Sequence[Item]],
) -> Sequence[Item]:
    """Branches to `build` with `name` bound to the tensor's first candidate, or to the rest."""

    def case(is_first: bool, inner: OnnxBuilder) -> Sequence[Item]:
        reached = partial(inner.reached, owner=b)
        first, *rest = map(reached, tensor.candidates)
        own = {key: item and map_tensors(item, reached) for key, item in scope.items()}
        if is_first or len(rest) == 1:
            return build(inner, own | {name: first if is_first else rest[0]})
        choice = inner.apply("sub", reached(tensor.choice), 1)
        return build(inner, own | {name: OpenRank(choice, tuple(rest))})

    cases = (partial(case, True), partial(case, False))
    is_first = b.apply("eq", tensor.choice, 0)
    return branched(b, is_first, cases, f"the rank of {name!r}", leave_open=True)


@dataclass(frozen=True)
class _Joint:
    """Describes how one result leaves the branches."""

    sides: Sequence[Sequence[Value]]
    """For each branch, the tensors that it gives."""
    rebuilt: Callable[[Sequence[Value]], Item]


def _at_run_time(
    b: OnnxBuilder, condition: Value, branches: Sequence[Branch], leave_open: bool
) -> Sequence[Item]:
    builders, built = [b.child() for _ in branches], []
    for is_else, (inner, branch) in enumerate(zip(builders, branches, strict=True)):
        try:
            built.append(branch(inner))
        except UnsupportedError:
            raise
        except ModelError as error:
            # The condition may be there just to keep these shapes from this branch.
            (taken,) = b.integers(b.cast(condition, INT64), "cond")
            b.require(equal(taken, is_else, str(error)))
            return branches[1 - is_else](b)

    joints = [
        _joint(b, builders, first, second, leave_open, partial(is_decided_by_data, b, condition))
        for first, second in zip(*built, strict=True)
    ]
    sides = [
        (inner, [tensor for joint in joints for tensor in joint.sides[side]])
        for side, inner in enumerate(builders)
    ]
    results = iter(add_branch(b, condition, sides))
    return [joint.rebuilt(list(islice(results, len(joint.sides[0])))) for joint in joints]


def _joint(
    b: OnnxBuilder,
    builders: Sequence[OnnxBuilder],
    first: Item,
    second: Item,
    leave_open: bool,
    depends_on_data: Callable[[], bool],
) -> _Joint:
    clash = f"one branch gives {describe(first)} and the other {describe(second)}"
    if isinstance(first, Absent) and isinstance(second, Absent):
        return _Joint([(), ()], lambda _: first)
    if first.dtype is not second.dtype and Absent not in (type(first), type(second)):
        raise ModelError(clash)
    if isinstance(first, Value | OpenRank) and isinstance(second, Value | OpenRank):
        candidates = [*_candidates(first), *_candidates(second)]
        # The shape of a tensor of open rank is of no use unless its length stays known.
        is_shape = (leave_open or len(candidates) > 2) and all(map(_may_be_shape, candidates))
        form = attrgetter("size" if is_shape else "rank")
        if len(candidates) == 2 and form(first) == form(second):
            return _Joint([candidates[:1], candidates[1:]], lambda tensors: tensors[0])
        if leave_open or len(candidates) > 2 or depends_on_data():
            return _open_joint(b, builders, (first, second), form)
    if isinstance(first, TensorSequence) and isinstance(second, TensorSequence):
        if _are_alike(first, second):
            sides = [first.listed, second.listed]
            return _Joint(sides, lambda tensors: TensorSequence(first.dtype, tuple(tensors)))
        ranks = {rank for rank in map(rank_of, (first, second)) if rank is not None}
        if len(ranks) == 1:
            pairs = zip(builders, (first, second), strict=True)
            packed = [as_tensors(inner, pack(inner, own, *ranks)) for inner, own in pairs]
            return _Joint(packed, lambda tensors: from_tensors(b, *tensors))
    raise ChangingTypeError(clash)


def _are_alike(first: TensorSequence, second: TensorSequence) -> bool:
    """Says whether they are lists of as many tensors, of the same ranks."""
    ranks = [[tensor.rank for tensor in each.listed] for each in (first, second)]
    return first.start is None and second.start is None and ranks[0] == ranks[1]


def _candidates(tensor: Value | OpenRank) -> tuple[Value, ...]:
    return tensor.candidates if isinstance(tensor, OpenRank) else (tensor,)


def _may_be_shape(x: Value) -> bool:
    return x.dtype is INT64 and x.rank == 1 and isinstance(x.size, int) and x.size <= MAX_RANK


def _open_joint(
    b: OnnxBuilder,
    builders: Sequence[OnnxBuilder],
    tensors: Sequence[Value | OpenRank],
    form: Callable[[Value], Hashable],
) -> _Joint:
    """Joins results as an `OpenRank`.

    Each branch gives a choice and a candidate of every form: zeros, where it has none.
    """
    local = frozenset().union(*(inner.own_symbols() for inner in builders))
    given = [_candidates(tensor) for tensor in tensors]
    # Two candidates from one branch never share a place, even if they have one form.
    keys = [
        [(form(x), list(map(form, own[:j])).count(form(x))) for j, x in enumerate(own)]
        for own in given
    ]
    examples = dict(zip([*keys[0], *keys[1]], [*given[0], *given[1]], strict=True))
    sides = []
    for inner, tensor, own_keys, own in zip(builders, tensors, keys, given, strict=True):
        places = [list(examples).index(key) for key in own_keys]
        side = [inner.constant(places[0], INT64)]
        if isinstance(tensor, OpenRank):
            side = [inner.apply("gather", inner.constant(places, INT64), tensor.choice, axis=0)]
        for key, example in examples.items():
            if key in own_keys:
                side.append(own[own_keys.index(key)])
                continue
            shape = [
                b.at_least_zero(n) if local.isdisjoint(variables_of(n)) else 0
                for n in example.shape
            ]
            side.append(inner.full(0, shape, example.dtype))
        sides.append(side)
    return _Joint(sides, lambda results: OpenRank(results[0], tuple(results[1:])))

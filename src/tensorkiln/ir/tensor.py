"""Defines tensor expressions, which say what is computed and nothing about how."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import InternalError
from tensorkiln.ir.bounds import is_nonnegative
from tensorkiln.ir.expr import Expr, Load, call, const, loads_in
from tensorkiln.ir.index import Index, Shape, Var, variable
from tensorkiln.ir.node import Rewriter, substitute, variables_of

if TYPE_CHECKING:
    from tensorkiln.ir.loops import Statement

Indices: TypeAlias = tuple[Index, ...]


@dataclass(eq=False)
class Tensor:
    """Represents an input of a tensor expression, or a result of one of its stages."""

    name: str
    shape: Shape
    dtype: DType
    stage: Stage | Routine | None = None
    """What computes it. None for an input."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __getitem__(self, indices: Index | Sequence[Index]) -> Expr:
        position = tuple(indices) if isinstance(indices, Sequence) else (indices,)
        if len(position) != self.rank:
            raise InternalError(f"{self} is read with {len(position)} indices")
        return Load.intern(position, self)

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Reducer:
    """Combines tuples of values in an associative and commutative way."""

    name: str
    identity: Callable[[Sequence[DType]], Sequence[Expr]]
    combine: Callable[[Sequence[Expr], Sequence[Expr]], Sequence[Expr]]
    op: str | None = None
    """The scalar operation, if that is all that it is."""


def _reducer(op: str, identity: Callable[[DType], float]) -> Reducer:
    return Reducer(
        op, lambda types: [const(identity(types[0]), types[0])], lambda a, b: [call(op, *a, *b)], op
    )


SUM = _reducer("add", lambda dtype: 0)
SUM_OF_BLOCKS = _reducer("add", lambda dtype: 0)
"""Adds up partial sums, which have used all the error that is allowed, so that it adds none."""
PRODUCT = _reducer("mul", lambda dtype: 1)
MAX = _reducer("max", lambda dtype: dtype.lowest)
MIN = _reducer("min", lambda dtype: dtype.highest)
LARGEST = _reducer("larger", lambda dtype: dtype.lowest)
REDUCERS = {reducer.name: reducer for reducer in (SUM, PRODUCT, MAX, MIN, LARGEST)}


def jointly(*reducers: Reducer) -> Reducer:
    """Makes a reducer of tuples that applies one of these to each part, so one pass serves all."""
    return Reducer(
        "_".join(each.name for each in reducers),
        lambda types: [r.identity([t])[0] for r, t in zip(reducers, types, strict=True)],
        lambda a, b: [r.combine([x], [y])[0] for r, x, y in zip(reducers, a, b, strict=True)],
    )


@dataclass(eq=False)
class Stage:
    """Defines `outputs[j][axes]` as `values[j]`, combined over `reduce_axes` by the reducer."""

    name: str
    axes: tuple[Var, ...]
    values: tuple[Expr, ...]
    reduce_axes: tuple[Var, ...] = ()
    reducer: Reducer | None = None
    limits: tuple[Index, ...] = ()
    """Only terms for which none of these is negative are reduced. Every element has one."""
    outputs: tuple[Tensor, ...] = field(init=False)

    def __post_init__(self) -> None:
        shape = tuple(axis.extent for axis in self.axes)
        self.outputs = tuple(
            Tensor(f"{self.name}{j or ''}", shape, value.dtype, self)
            for j, value in enumerate(self.values)
        )

    @property
    def is_fixed(self) -> bool:
        """Says whether neither its extents nor its values depend on a symbol."""
        axes = self.axes + self.reduce_axes
        return all(isinstance(axis.extent, int) for axis in axes) and all(
            variables_of(term) <= set(axes) for term in (*self.values, *self.limits)
        )

    @property
    def inputs(self) -> list[Tensor]:
        return list(dict.fromkeys(load.tensor for load in loads_in(self.values)))


@dataclass(eq=False)
class Routine:
    """Holds, as loops, a computation that no tensor expression describes (a sort, a scan)."""

    name: str
    inputs: list[Tensor]
    outputs: tuple[Tensor, ...]
    body: Statement

    def __post_init__(self) -> None:
        for output in self.outputs:
            output.stage = self


def _axes(names: str | None, prefix: str, extents: Sequence[Index]) -> tuple[Var, ...]:
    labels = names.split() if names else [f"{prefix}{j}" for j in range(len(extents))]
    return tuple(variable(label, extent) for label, extent in zip(labels, extents, strict=True))


def compute(
    name: str, shape: Sequence[Index], element: Callable[[Indices], Expr], axes: str | None = None
) -> Tensor:
    """Defines the tensor whose element `i` is `element(i)`. `axes` names its loops: `"n c h w"`."""
    variables = _axes(axes, "i", shape)
    return Stage(name, variables, (element(tuple(v.value for v in variables)),)).outputs[0]


def reduce_tuple(
    name: str,
    shape: Sequence[Index],
    extents: Sequence[Index],
    terms: Callable[[Indices, Indices], Sequence[Expr]],
    reducer: Reducer,
    axes: str | None = None,
    reduce_axes: str | None = None,
) -> tuple[Tensor, ...]:
    """Defines the tensors whose elements `i` combine `terms(i, k)` for every `k` in `extents`."""
    spatial, reduced = _axes(axes, "i", shape), _axes(reduce_axes, "k", extents)
    values = terms(tuple(v.value for v in spatial), tuple(v.value for v in reduced))
    return Stage(name, spatial, tuple(values), reduced, reducer if reduced else None).outputs


def reduce(
    name: str,
    shape: Sequence[Index],
    extents: Sequence[Index],
    term: Callable[[Indices, Indices], Expr],
    reducer: Reducer = SUM,
    axes: str | None = None,
    reduce_axes: str | None = None,
) -> Tensor:
    """Defines the tensor whose element `i` combines `term(i, k)` for every `k` in `extents`."""
    return reduce_tuple(
        name, shape, extents, lambda i, k: [term(i, k)], reducer, axes, reduce_axes
    )[0]


def reduce_within(
    name: str,
    shape: Sequence[Index],
    extents: Sequence[Index],
    term: Callable[[Indices, Indices], Expr],
    limits: Callable[[Indices, Indices], Sequence[Index]],
    reducer: Reducer = SUM,
) -> Tensor:
    """Defines a reduction of just the terms for which none of `limits(i, k)` is negative.

    The others are not evaluated, and no loop runs over them.
    """
    spatial, reduced = _axes(None, "i", shape), _axes(None, "k", extents)
    i, k = tuple(v.value for v in spatial), tuple(v.value for v in reduced)
    unproven = tuple(limit for limit in limits(i, k) if not is_nonnegative(limit))
    return Stage(name, spatial, (term(i, k),), reduced, reducer, unproven).outputs[0]


def inlined(value: Expr, admits: Callable[[Stage], bool] = lambda stage: True) -> Expr:
    """Replaces each read of a stage that has no reduction, and is admitted, with its expression."""

    def rule(term: Any) -> Any:
        stage = term.tensor.stage if isinstance(term, Load) else None
        if not isinstance(stage, Stage) or stage.reducer or not admits(stage):
            return term
        element = rewriter(stage.values[stage.outputs.index(term.tensor)])
        return substitute(element, dict(zip(stage.axes, term.operands, strict=True)))

    rewriter = Rewriter(rule)
    return rewriter(value)


def stages_of(outputs: Iterable[Tensor], known: Iterable[Tensor] = ()) -> list[Stage | Routine]:
    """Lists the stages that compute `outputs` from inputs and `known` tensors, producers first."""
    ordered: list[Stage | Routine] = []
    seen = {tensor.stage for tensor in known}

    def visit(stage: Stage | Routine | None) -> None:
        if stage is not None and stage not in seen:
            seen.add(stage)
            for tensor in stage.inputs:
                visit(tensor.stage)
            ordered.append(stage)

    for output in outputs:
        visit(output.stage)
    return ordered

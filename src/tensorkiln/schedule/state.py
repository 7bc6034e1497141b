"""Defines a schedule: each stage's loops and place, from which `lower` makes a program.

Stages and loops have stable names. A loop is `stage/axis`; splitting it gives `stage/axis.o` and
`stage/axis.i`. Nothing here depends on extents, which are known only once regions are inferred.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.expr import Expr, Load, loads_in
from tensorkiln.ir.index import Index, Var
from tensorkiln.ir.layout import Layout, Pitches
from tensorkiln.ir.loops import SCRATCH, SERIAL, LoopKind, Scope, Storage
from tensorkiln.ir.tensor import Reducer, Routine, Stage, Tensor, stages_of
from tensorkiln.schedule.vocabulary import Vocabulary

PART_AXIS = "part"
"""Names the axis that `split_reduction` adds. Stored traces hold the name."""


@dataclass(frozen=True)
class Split:
    parent: str
    outer: str
    inner: str
    factor: int
    tail: str


@dataclass(frozen=True)
class Fuse:
    parts: tuple[str, ...]
    fused: str


@dataclass(frozen=True)
class Lookahead:
    tensor: Tensor
    over: str
    at: str
    distance: int
    most_lines: int
    length: int | None
    form: Literal["stretch", "lines", "beyond"] = "stretch"
    """Names the step: `prefetch`, `prefetch_lines` or `prefetch_beyond`."""


@lru_cache(maxsize=1024)
def _loads(values: tuple[Expr, ...]) -> tuple[Load, ...]:
    return tuple(loads_in(values))


@dataclass(frozen=True)
class Nest:
    """Holds one stage, and everything that has been decided about it."""

    name: str
    outputs: tuple[Tensor, ...]
    axes: tuple[Var, ...] = ()
    values: tuple[Expr, ...] = ()
    reduce_axes: tuple[Var, ...] = ()
    reducer: Reducer | None = None
    limits: tuple[Index, ...] = ()
    """Only terms for which none of these is negative are reduced. Every element has one."""
    routine: Routine | None = None

    loops: tuple[str, ...] = ()
    """Outermost first."""
    relations: tuple[Split | Fuse, ...] = ()
    reduce_loops: frozenset[str] = frozenset()
    kinds: Mapping[str, LoopKind] = field(default_factory=dict)
    partitioned: frozenset[str] = frozenset()
    unswitched: str | None = None
    """The loop whose iterations each test, just once, the guard that its value is."""
    lookaheads: tuple[Lookahead, ...] = ()
    init_loop: str | None = None

    computed_at: str | None = None
    """The loop that it runs in, or None at the top level."""
    follows: bool = False
    """Whether it runs after that loop's body, as a consumer, and not before it."""
    least_extents: tuple[int, ...] = ()
    """For each axis, how much it computes there even if less is read."""
    stored_at: str | None = None
    """The loop that holds its buffer, if that is not where it is computed."""
    scope: Scope = SCRATCH
    padding: tuple[tuple[int, int], ...] = ()

    @classmethod
    def of(cls, stage: Stage | Routine) -> Nest:
        if isinstance(stage, Routine):
            return cls(stage.name, stage.outputs, routine=stage)
        definition = stage.axes, stage.values, stage.reduce_axes, stage.reducer, stage.limits
        return cls(stage.name, stage.outputs, *definition).with_root_loops()

    def with_root_loops(self) -> Nest:
        spatial, reduced = self.spatial_roots, self.reduce_roots
        return replace(self, loops=spatial + reduced, reduce_loops=frozenset(reduced))

    @property
    def spatial_roots(self) -> tuple[str, ...]:
        """Names the loop of each axis, before any split."""
        return tuple(f"{self.name}/{axis.name}" for axis in self.axes)

    @property
    def reduce_roots(self) -> tuple[str, ...]:
        return tuple(f"{self.name}/{axis.name}" for axis in self.reduce_axes)

    @property
    def loads(self) -> tuple[Load, ...]:
        return _loads(self.values)

    @property
    def inputs(self) -> list[Tensor]:
        if self.routine:
            return self.routine.inputs
        return list(dict.fromkeys(load.tensor for load in self.loads))

    @property
    def part_axes(self) -> tuple[Var, ...]:
        """Returns the axes of partial results, if it is an early stage of a split reduction."""
        return tuple(axis for axis in self.axes if axis.name.startswith(PART_AXIS))

    def kind(self, loop: str) -> LoopKind:
        return self.kinds.get(loop, SERIAL)

    @property
    def init_position(self) -> int:
        """Returns the position of the loop that a reduction is initialised in front of."""
        if self.init_loop:
            return self.loops.index(self.init_loop)
        reducing = (p for p, loop in enumerate(self.loops) if loop in self.reduce_loops)
        return next(reducing, len(self.loops))

    def leaves(self, loop: str) -> set[str]:
        """Returns the current loops that a former one has become."""
        found = {loop}
        for relation in self.relations:
            if isinstance(relation, Split) and relation.parent in found:
                found |= {relation.outer, relation.inner}
            elif isinstance(relation, Fuse) and found.intersection(relation.parts):
                found.add(relation.fused)
        return found.intersection(self.loops)


class Schedule:
    """Holds a `Nest` for each stage of a tensor expression, and the trace of the steps taken."""

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        constants: Collection[Tensor] = (),
        layouts: Mapping[Tensor, Layout] | None = None,
        vocabulary: Vocabulary | None = None,
        pitches: Mapping[Tensor, Pitches] | None = None,
    ) -> None:
        """Starts with every stage as plain loops at the top level. Makes stage names unique.

        `constants` are the inputs known at compile time. Arguments have `layouts` and `pitches`.
        """
        self.inputs, self.outputs = list(inputs), list(outputs)
        self.constants = set(constants)
        self.layouts, self.pitches = dict(layouts or {}), dict(pitches or {})
        self.vocabulary = vocabulary or Vocabulary()
        self.trace: list[list[Any]] = []
        self.nests: dict[str, Nest] = {}
        """Producers first."""
        for stage in stages_of(outputs):
            stage.name = self.unused_name(stage.name)
            for number, tensor in enumerate(stage.outputs):
                tensor.name = f"{stage.name}.{number}" if number else stage.name
            self.nests[stage.name] = Nest.of(stage)
        self.defined = {t for nest in self.nests.values() for t in nest.outputs} | set(inputs)
        """The tensors of the expression itself, as against those that steps add."""

    def unused_name(self, name: str) -> str:
        taken = self.nests.keys() | {tensor.name for tensor in self.inputs}
        numbered = (f"{name}_{number}" for number in range(2, len(taken) + 3))
        return name if name not in taken else next(n for n in numbered if n not in taken)

    def nest(self, name: str) -> Nest:
        if name not in self.nests:
            raise ScheduleError(f"there is no stage {name!r}; there are {', '.join(self.nests)}")
        return self.nests[name]

    def owner(self, loop: str) -> Nest:
        nest = self.nest(loop.partition("/")[0])
        if loop not in nest.loops:
            raise ScheduleError(f"there is no loop {loop!r}; there are {', '.join(nest.loops)}")
        return nest

    def tensor(self, name: str) -> Tensor:
        for tensor in (*self.inputs, *(t for nest in self.nests.values() for t in nest.outputs)):
            if tensor.name == name:
                return tensor
        raise ScheduleError(f"there is no tensor {name!r}")

    def layout(self, tensor: Tensor) -> Layout:
        return self.layouts.get(tensor) or Layout.plain(tensor.rank)

    def storage(self, tensor: Tensor) -> Storage:
        """Says how a tensor lies in memory, if it is stored whole."""
        return Storage.whole(tensor, self.layout(tensor), self.pitches.get(tensor, ()))

    def producer(self, tensor: Tensor) -> Nest | None:
        return next((nest for nest in self.nests.values() if tensor in nest.outputs), None)

    def readers(self, *tensors: Tensor) -> list[Nest]:
        return [n for n in self.nests.values() if any(t in tensors for t in n.inputs)]

    def is_output(self, nest: Nest) -> bool:
        return any(tensor in self.outputs for tensor in nest.outputs)

    def is_constant(self, tensor: Tensor) -> bool:
        """Says whether a tensor can be computed at compile time."""
        if tensor.stage is None or tensor in self.constants:
            return tensor in self.constants
        if not isinstance(tensor.stage, Stage) or tensor not in self.defined:
            return False
        return tensor.stage.is_fixed and all(map(self.is_constant, tensor.stage.inputs))

    def enclosing(self, nest: Nest) -> tuple[str, ...]:
        """Lists the loops around a stage, outermost first."""
        return self.down_to(nest.computed_at) if nest.computed_at else ()

    def down_to(self, loop: str) -> tuple[str, ...]:
        """Lists the loops around a loop, and then the loop itself."""
        host = self.owner(loop)
        return self.enclosing(host) + host.loops[: host.loops.index(loop) + 1]

    def update(self, nest: Nest, **changes: Any) -> None:
        self.nests[nest.name] = replace(self.nests[nest.name], **changes)

    def insert(self, nest: Nest, before: Nest) -> None:
        names = list(self.nests)
        names.insert(names.index(before.name), nest.name)
        self.nests = {name: self.nests.get(name, nest) for name in names}

"""Defines an algorithm: an expression for a kind of workload, and a family of schedules for it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import ScheduleError
from tensorkiln.base.target import Target
from tensorkiln.graph.chain import Chain
from tensorkiln.graph.operator import Compute
from tensorkiln.graph.workload import Expression
from tensorkiln.ir.index import Index
from tensorkiln.ir.layout import Layout
from tensorkiln.schedule import Schedule
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import kind_of

Decisions: TypeAlias = Mapping[str, int]
Footprints: TypeAlias = Mapping[str, float]
Sizer: TypeAlias = Callable[[Index], int]
"""Gives an extent at the sizes that a kernel is tuned for."""


class Version(NamedTuple):
    """Holds the decisions that serve a kernel best while an open extent is at most `most`.

    They are right at any size. The constants must be packed as the default decisions pack them.
    """

    extent: Index
    most: int
    decisions: Decisions


class Algorithm(ABC):
    """Computes one kind of workload, with a schedule for each set of decisions."""

    name: str
    """An identifier. It starts the symbol of each of its kernels."""
    packing_decisions: tuple[str, ...] = ()
    """Those that lay out the constants. Tuning leaves them alone where versions share those."""

    @abstractmethod
    def applies(self, problem: Problem) -> bool:
        """Says whether it can solve a problem.

        It must not depend on the outputs' layouts: every algorithm can write any layout.
        """

    @abstractmethod
    def estimate(self, problem: Problem) -> float:
        """Estimates cycles on one core. Only the order of one workload's estimates matters."""

    @abstractmethod
    def schedule(
        self, s: Schedule, expression: Expression, problem: Problem, decisions: Decisions
    ) -> None:
        """Takes the steps that these decisions stand for."""

    def patterns(self, target: Target) -> Sequence[Chain]:
        """Offers the chains of operators that fusion should make one kernel of, best first."""
        return ()

    def operand_type(self, problem: Problem) -> DType:
        """Returns, for reports, the type that it multiplies in, or else that of its result."""
        return problem.working_type

    def natural_layout(self, problem: Problem) -> Layout | None:
        """Returns the cheapest layout to write its one output in. None means the plain one."""
        return None

    def alternatives(self, problem: Problem) -> Mapping[str, Compute]:
        """Offers other tensor expressions for operators, with the same results up to rounding."""
        return {}

    def default_decisions(self, problem: Problem) -> Decisions:
        return {}

    def versions(self, problem: Problem) -> Sequence[Version]:
        """Offers other decisions for small sizes. A run takes the first version that fits."""
        return ()

    def space(self, problem: Problem, size: Sizer) -> Mapping[str, Sequence[int]]:
        """Lists the values to try, in ascending order, for each decision a tuner may change."""
        return {}

    def footprints(self, problem: Problem, decisions: Decisions, size: Sizer) -> Footprints | None:
        """Works out, without scheduling, what a cost model should know of these decisions.

        None means that they are not worth a trial, as when a tile would spill.
        """
        return {}

    def unscheduled(self, problem: Problem) -> tuple[Schedule, Expression]:
        alternatives = dict(self.alternatives(problem))
        if problem.in_place:
            update = problem.workload.reference.steps[-1].op
            assert update.in_place
            alternatives[update.name] = update.in_place
        expression = problem.workload.express(alternatives)
        arguments = expression.inputs + expression.outputs
        layouts = dict(zip(arguments, problem.input_layouts + problem.output_layouts, strict=True))
        pitches = dict(zip(arguments, problem.pitches, strict=False))
        vocabulary = kind_of(problem.target).vocabulary
        schedule = Schedule(
            expression.inputs,
            expression.outputs,
            expression.constants,
            layouts,
            vocabulary,
            pitches,
        )
        return schedule, expression

    def scheduled(self, problem: Problem, decisions: Decisions) -> Schedule:
        """Returns the schedule for these decisions. Those that are left out take their defaults."""
        defaults = self.default_decisions(problem)
        if unknown := decisions.keys() - defaults.keys():
            raise ScheduleError(f"{self.name} has no decision {min(unknown)!r}")
        schedule, expression = self.unscheduled(problem)
        self.schedule(schedule, expression, problem, {**defaults, **decisions})
        return schedule

"""Describes what an algorithm is asked to compute."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.base.target import Target
from tensorkiln.graph.workload import Step, Workload
from tensorkiln.ir.index import Symbol
from tensorkiln.ir.index_json import index_from_json, index_to_json
from tensorkiln.ir.layout import Layout, Pitches
from tensorkiln.ir.node import variables_of
from tensorkiln.ir.tensor import Stage, Tensor, stages_of
from tensorkiln.schedule.stored_forms import sources_of


@dataclass(frozen=True)
class Problem:
    """Holds a workload, with the target and the layouts that its kernel is compiled for."""

    workload: Workload
    target: Target
    input_layouts: tuple[Layout, ...]
    output_layouts: tuple[Layout, ...]
    _: KW_ONLY
    pitches: tuple[Pitches, ...] = ()
    """Those of each input and then each output, if any of them lies inside a larger tensor."""
    in_place: bool = False
    """Whether its last step is an update, whose first operand is already where the result goes."""

    @property
    def anchors(self) -> list[Step]:
        return self.workload.reference.anchors

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        """Lists the sizes that its kernel is called with. A pitch has at most one of its own."""
        pitches = (pitch for each in self.pitches for _, pitch in each)
        return (*self.workload.symbols, *(x for pitch in pitches for x in variables_of(pitch)))

    @property
    def working_type(self) -> DType:
        """Returns the type of its first anchor's weights or only operand, or else of its result."""
        operands = (anchor.operands[:2][-1] for anchor in self.anchors)
        return next(operands, self.workload.reference.outputs[0]).dtype

    def is_constant(self, operand: Tensor) -> bool:
        """Says whether a tensor of the workload's reference can be computed at compile time."""
        stages = stages_of([operand])
        return (
            self.workload.reference.constants >= sources_of(operand)
            and all(isinstance(extent, int) for extent in operand.shape)
            and all(isinstance(x, Stage) and x.is_fixed for x in stages)
        )

    def has_anchors(self, *operators: str) -> bool:
        """Says whether exactly these are its anchor operators."""
        return tuple(step.op.name for step in self.anchors) == operators

    def computes_like(self, other: Problem) -> bool:
        """Says whether a schedule for one is a schedule for the other."""
        return (self.workload, self.in_place) == (other.workload, other.in_place)

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": self.workload.text,
            "target": self.target.to_resolved_json(),
            "input_layouts": list(map(str, self.input_layouts)),
            "output_layouts": list(map(str, self.output_layouts)),
            "pitches": [[(a, index_to_json(n)) for a, n in each] for each in self.pitches],
            "in_place": self.in_place,
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Problem:
        return cls(
            Workload(data["workload"]),
            Target.from_resolved_json(data["target"]),
            tuple(map(Layout.parse, data["input_layouts"])),
            tuple(map(Layout.parse, data["output_layouts"])),
            pitches=tuple(tuple((a, index_from_json(n)) for a, n in x) for x in data["pitches"]),
            in_place=data["in_place"],
        )

"""What a strategy is asked to solve."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tensorkiln.base.target import Target
from tensorkiln.graph.workload import Step, Workload
from tensorkiln.ir.layout import Layout


@dataclass(frozen=True)
class Problem:
    workload: Workload
    target: Target
    input_layouts: tuple[Layout, ...]
    output_layouts: tuple[Layout, ...]

    @property
    def heavy(self) -> list[Step]:
        return self.workload.reference.heavy

    def has_heavy(self, *operators: str) -> bool:
        """Whether exactly these are its heavy operators."""
        return tuple(step.op.name for step in self.heavy) == operators

    def to_json(self) -> dict[str, Any]:
        return {
            "workload": self.workload.text,
            "target": self.target.to_resolved_json(),
            "input_layouts": list(map(str, self.input_layouts)),
            "output_layouts": list(map(str, self.output_layouts)),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Problem:
        return cls(
            Workload(data["workload"]),
            Target.from_resolved_json(data["target"]),
            tuple(map(Layout.parse, data["input_layouts"])),
            tuple(map(Layout.parse, data["output_layouts"])),
        )

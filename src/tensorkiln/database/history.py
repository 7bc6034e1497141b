"""Applies a database's plans and records to one compile."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.assemble.versions import KernelVersion, version_at
from tensorkiln.base.errors import DatabaseError
from tensorkiln.base.notices import warn
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import format_target
from tensorkiln.database.records import Plan, PlanStep, Record, device_of, kernel_key
from tensorkiln.database.store import Database
from tensorkiln.database.structure import structural_keys
from tensorkiln.graph.ir import Graph, Node
from tensorkiln.graph.workload import Workload
from tensorkiln.strategy.select import Choice, Selection
from tensorkiln.targets.common.problem import Problem

_PLAN_OPTIONS = {"libs": [], "winograd": 1}
"""The options, with their defaults, that change what a plan may choose from."""


@dataclass(frozen=True)
class ChosenKernel:
    """Holds a node's kernel to build, and whether an estimate, a record or a plan chose it."""

    request: KernelRequest
    chosen_by: str = "estimate"
    step: PlanStep | None = None

    def adapted(self, request: KernelRequest) -> ChosenKernel:
        """Returns the kernel as it runs once its operands have their buffers."""
        is_same = request.problem.computes_like(self.request.problem)
        return replace(self, request=request) if is_same else ChosenKernel(request)


@dataclass(frozen=True)
class TuningHistory:
    """Holds a database's records, and the one of its plans that fits the graph, if any does."""

    database: Database = field(default_factory=Database)
    plan: Plan | None = None
    planned: Mapping[Node, ChosenKernel] = field(default_factory=dict)

    @classmethod
    def following(
        cls, plan: Plan, database: Database, fused: Graph, target: Target
    ) -> TuningHistory:
        """Makes a history that follows a plan.

        Raises `DatabaseError` if the plan does not fit the graph.
        """
        planned = {}
        for node, key in structural_keys(fused)[1].items():
            workload, step = Workload.of(node)[0], plan.steps.get(key)
            if step is None or plan.kernels[step.kernel].workload != workload.key:
                raise DatabaseError(f"it has no step for {', '.join(node.sources)}")
            planned[node] = ChosenKernel(
                plan.kernels[step.kernel].request(workload, target), "plan", step
            )
        return cls(database, plan, planned)

    @classmethod
    def from_database(cls, database: Database, fused: Graph, target: Target) -> TuningHistory:
        """Makes a history with the latest plan for this graph and target.

        It warns if the database has plans and none can be used.
        """
        if not database.plans:
            return cls(database)
        key = structural_keys(fused)[0]
        for_graph = [plan for plan in database.plans if plan.graph == key]
        usable = [plan for plan in for_graph if _is_for(plan, target)]
        if usable:
            plan = max(reversed(usable), key=lambda plan: plan.timestamp)
            try:
                return cls.following(plan, database, fused, target) if plan.steps else cls(database)
            except DatabaseError as error:
                reason = f"the one at {database.source_of(plan)} is damaged: {error}"
        elif for_graph or not has_plan_for(database, target):
            other, which = (
                (for_graph or database.plans)[-1],
                "this model's" if for_graph else "the last",
            )
            reason = (
                f"{which} is for another target, {format_target({'kind': '?'} | other.target)}"
                f" ({other.machine.cpu}, {other.machine.cores} cores)"
            )
        else:
            reason = "those in the database are for another model, input shapes or target"
        warn(f"No graph plan was applied: {reason}.")
        return cls(database)

    @property
    def choices(self) -> dict[Node, Choice]:
        requests = ((node, kernel.request) for node, kernel in self.planned.items())
        return {node: Choice(request.problem, request.algorithm) for node, request in requests}

    def choose(self, selection: Selection) -> dict[Node, ChosenKernel]:
        """Chooses each kernel's schedule.

        A record that won after the plan was made overrides it.
        """
        best: dict[Problem, tuple[Record, KernelRequest] | None] = {}
        chosen = {}
        for node, choice in selection.choices.items():
            if choice.problem not in best:
                best[choice.problem] = best_record(self.database, choice.problem)
            origin, won = selection.origins.get(node), best[choice.problem]
            planned = self.planned.get(origin) if origin else self._conversion(choice)
            if planned and self.plan and not (won and _overrides(won[0], self.plan, planned)):
                chosen[node] = planned
            else:
                chosen[node] = (
                    ChosenKernel(won[1], "record") if won else ChosenKernel(KernelRequest(*choice))
                )
        return chosen

    def tuned_version(self, version: KernelVersion) -> KernelRequest | None:
        """Returns the schedule that won at sizes where this version runs, if one did."""
        won = best_record(self.database, version.request.problem, version)
        return won and replace(version.request, trace=won[1].trace, decisions=())

    def _conversion(self, choice: Choice) -> ChosenKernel | None:
        for step in self.plan.conversions if self.plan else ():
            assert self.plan
            kernel = self.plan.kernels[step.kernel]
            key = kernel.workload, kernel.input_layouts, kernel.output_layouts
            if key == kernel_key(choice.problem):
                with suppress(DatabaseError):
                    request = kernel.request(choice.problem.workload, choice.problem.target)
                    return ChosenKernel(request, "plan", step)
        return None


def has_plan_for(database: Database, target: Target) -> bool:
    """Tells whether a plan, for whichever graph, was made for this target and its libraries."""
    return any(_is_for(plan, target) for plan in database.plans)


def best_record(
    database: Database, problem: Problem, version: KernelVersion | None = None
) -> tuple[Record, KernelRequest] | None:
    """Returns the fastest winner that the target allows, for a kernel or for one of its versions.

    A record serves whichever of those runs at the sizes that it was measured at.
    """
    for record in database.winners(problem):
        try:
            request = record.kernel.request(problem.workload, problem.target)
        except DatabaseError:
            continue
        if version_at(KernelRequest(problem, request.algorithm), record.sizes) == version:
            return record, request
    return None


def _overrides(record: Record, plan: Plan, planned: ChosenKernel) -> bool:
    return record.timestamp > plan.timestamp and not planned.request.is_library


def _is_for(plan: Plan, target: Target) -> bool:
    def options(fields: Mapping[str, Any]) -> list[Any]:
        return [fields.get(name, default) for name, default in _PLAN_OPTIONS.items()]

    return plan.device == device_of(target) and options(plan.target) == options(target.to_json())

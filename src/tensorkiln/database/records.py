"""Defines what the lines of a database hold. These classes are the schema."""

from __future__ import annotations

import json
import statistics
from collections.abc import Hashable, Sequence
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta, Raw, Struct, field

from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.base.errors import DatabaseError
from tensorkiln.base.target import Target
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.strategy.libraries import libraries_for
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of, kind_of

FORMAT_VERSION = 1

Seconds: TypeAlias = Annotated[float, Meta(gt=0)]
Status: TypeAlias = Literal["measured", "failed", "won", "lost"]


_IGNORED_OPTIONS = ("libs", "mattr", "mcpu", "mtriple", "num-cores", "winograd")
"""These change no kernel's time, or do so only through the `MeasuredMachine` that they come to."""


class Line(Struct, gc=False):
    version: Annotated[int, Meta(ge=1)]


class StoredWorkload(Line, gc=False):
    key: str
    workload: Raw


class MeasuredMachine(Struct, frozen=True, gc=False):
    """Records what a target came to where it was tuned: `llvm` is another CPU on every machine."""

    triple: str
    cpu: str
    features: tuple[str, ...]
    cores: int

    @classmethod
    def of(cls, target: Target) -> MeasuredMachine:
        return cls(target.cpu.triple, target.cpu.name, target.cpu.features, target.cores)


class MeasuredLine(Line, gc=False):
    target: dict[str, Any]
    machine: MeasuredMachine
    timestamp: float

    @property
    def device(self) -> Hashable:
        """Gives a key that is equal wherever one measurement of a kernel can stand for another."""
        return _device(self.machine, self.target)

    def resolved_target(self) -> Target:
        """Returns its target, with the CPU spelled out if the options alone mean another here."""
        target, machine = Target(self.target), self.machine
        if MeasuredMachine.of(target) == machine:
            return target
        if "mcpu" not in kind_of(target).options:
            return Target({**self.target, "mtriple": machine.triple})
        options = {"mtriple": machine.triple, "mcpu": machine.cpu, "num-cores": machine.cores}
        implied = Target({**self.target, **options, "mattr": []}).cpu.features
        changes = [f"-{feature}" for feature in implied if feature not in machine.features]
        changes += [f"+{feature}" for feature in machine.features]
        return Target({**self.target, **options, "mattr": changes})


def device_of(target: Target) -> Hashable:
    return _device(MeasuredMachine.of(target), target.to_json())


def _device(machine: MeasuredMachine, target: dict[str, Any]) -> Hashable:
    options = ((k, str(v)) for k, v in target.items() if k not in _IGNORED_OPTIONS)
    return machine, *sorted(option for option in options if option != ("precision", "full"))


class Scheduled(Struct, gc=False):
    """Describes one way to compute a workload."""

    workload: str
    input_layouts: tuple[str, ...]
    output_layouts: tuple[str, ...]
    algorithm: str
    trace: Raw
    """Left as text: traces are most of a database, and few are ever replayed. `null` stands for
    the algorithm's default schedule."""
    sizes: tuple[Annotated[int, Meta(ge=0)], ...] = ()

    @classmethod
    def of(cls, request: KernelRequest, sizes: Sequence[int]) -> Scheduled:
        key, inputs, outputs = kernel_key(request.problem)
        trace = Raw((request.trace or "null").encode())
        return cls(key, inputs, outputs, request.algorithm, trace, tuple(sizes))

    def request(self, workload: Workload, target: Target) -> KernelRequest:
        """Returns the request that builds this kernel.

        It raises `DatabaseError` if the kernel does not fit the workload, or the target rules it
        out.
        """
        expression, layouts = workload.reference, []
        for texts, tensors in (
            (self.input_layouts, expression.inputs),
            (self.output_layouts, expression.outputs),
        ):
            try:
                layouts.append(tuple(map(Layout.parse, texts)))
            except ValueError as error:
                raise DatabaseError(f"a layout is malformed: {error}") from None
            if [layout.rank for layout in layouts[-1]] != [tensor.rank for tensor in tensors]:
                raise DatabaseError("the layouts do not fit the workload")
        if self.algorithm in algorithms_of(target.host):
            target = target.host  # A plan for a device has its host's kernels too.
        problem = Problem(workload, target, *layouts)
        if self.algorithm in target.libs and self.algorithm in libraries_for(problem):
            return KernelRequest(problem, self.algorithm)
        algorithm = algorithms_of(target).get(self.algorithm)
        if not (algorithm and algorithm.applies(problem)):
            raise DatabaseError(f"{self.algorithm!r} cannot compute this workload on {target}")
        trace = json.loads(bytes(self.trace))
        return KernelRequest(problem, self.algorithm, None if trace is None else trace_text(trace))


def trace_text(trace: Any) -> str:
    return json.dumps(trace, sort_keys=True, separators=(",", ":"))


KernelKey: TypeAlias = tuple[str, tuple[str, ...], tuple[str, ...]]


def kernel_key(problem: Problem) -> KernelKey:
    """Returns the workload and the layouts. Kernels with one key can replace each other."""
    inputs, outputs = problem.input_layouts, problem.output_layouts
    return problem.workload.key, tuple(map(str, inputs)), tuple(map(str, outputs))


class Record(MeasuredLine, gc=False, omit_defaults=True):
    """Holds one measurement of one kernel."""

    workload: str
    input_layouts: tuple[str, ...]
    output_layouts: tuple[str, ...]
    algorithm: str
    decisions: dict[str, int]
    status: Status
    run_secs: list[Seconds]
    trace: Raw
    sizes: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    yardstick: str | None = field(default=None, name="anchor")
    yardstick_secs: Seconds | None = field(default=None, name="anchor_secs")
    """The default kernel that was timed in turns with this one, and its median."""
    error: str | None = None

    def __post_init__(self) -> None:
        if not self.run_secs and self.status != "failed":
            raise ValueError("`run_secs` is empty, and the status is not `failed`")

    @property
    def kernel_key(self) -> KernelKey:
        return self.workload, self.input_layouts, self.output_layouts

    @property
    def kernel(self) -> Scheduled:
        return Scheduled(*self.kernel_key, self.algorithm, self.trace, self.sizes)

    @property
    def seconds(self) -> float:
        return statistics.median(self.run_secs) if self.run_secs else float("inf")

    @property
    def ratio(self) -> float:
        """Gives its time over its yardstick's, which a busier moment or day does not change."""
        return (
            self.seconds / (self.yardstick_secs or self.seconds) if self.run_secs else float("inf")
        )


class PlanStep(Struct, gc=False, omit_defaults=True):
    """Holds what a plan has for one fused node."""

    kernel: int
    """A position in the plan's `kernels`."""
    seconds: float = 0.0
    runner_up: str | None = None


class Plan(MeasuredLine, gc=False):
    """Holds the choice for every kernel of one graph."""

    graph: str
    kernels: list[Scheduled]
    steps: dict[str, PlanStep]
    """By structural key. Empty if the default choices measured faster."""
    conversions: list[PlanStep]
    is_optimal: bool
    predicted_secs: float
    run_secs: list[Seconds]

    def __post_init__(self) -> None:
        for step in (*self.steps.values(), *self.conversions):
            if not 0 <= step.kernel < len(self.kernels) or not 0 <= step.seconds < 1e6:
                raise ValueError("a step's kernel or time is out of range")

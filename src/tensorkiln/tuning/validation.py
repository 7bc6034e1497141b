"""Checks every record and plan of a database against its workload, unscheduled."""

from __future__ import annotations

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.assemble.kernels import KernelRequest, run_job
from tensorkiln.assemble.workers import attempt_jobs
from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import DatabaseError, InputError, TensorkilnError
from tensorkiln.base.recursion import deep_recursion
from tensorkiln.base.target import Target
from tensorkiln.database.records import Plan, Record, Scheduled, device_of
from tensorkiln.database.store import Database
from tensorkiln.graph.workload import Workload
from tensorkiln.targets.common.kernel import Kernel
from tensorkiln.tuning.checking import Tolerance, unfit_baseline, unscheduled
from tensorkiln.tuning.devices import Device
from tensorkiln.tuning.evidence import Evidence, save_evidence
from tensorkiln.tuning.harness import BuiltKernel, checking_trial, empty_trial
from tensorkiln.tuning.operands import seeded_operands
from tensorkiln.tuning.trial import Outcome, Timing, TrialFailure

PASS, WRONG, ERROR, SKIPPED = VERDICTS = ("pass", "wrong answer", "error", "skipped")
PHASES = ("inputs", "build", "baseline", "run", "compare")
_BATCH = 16

Report: TypeAlias = dict[str, Any]
InputGenerator: TypeAlias = Callable[[Any, list[Array]], Sequence[Array]]
Metric: TypeAlias = Callable[[list[Array], list[Array]], bool]


@dataclass(frozen=True)
class Checks:
    baseline_target: Target
    target: Target | None = None
    top_k: int | None = None
    tolerance: Tolerance = field(default_factory=Tolerance)
    timing: Timing = field(default_factory=Timing)
    timeout: float = 60
    input_generator: InputGenerator | None = None
    metric: Metric | None = None
    failures: Path | None = None
    """The folder to save the evidence of each failure in."""


@dataclass(eq=False)
class _Case:
    """Holds a record, or one kernel of a plan, and its verdict."""

    entry: Record | Plan
    kernel: Scheduled
    name: str
    verdict: str | None = None
    detail: str | None = None
    seconds: float | None = None
    baseline_seconds: float | None = None
    evidence: Path | None = None

    def settle(self, verdict: str, detail: str | None = None) -> None:
        self.verdict, self.detail = verdict, detail

    def report(self) -> Report:
        return {
            "record": self.name,
            "workload": self.kernel.workload,
            "algorithm": self.kernel.algorithm,
            "verdict": self.verdict,
            "detail": self.detail,
            "ms": self.seconds and self.seconds * 1e3,
            "baseline_ms": self.baseline_seconds and self.baseline_seconds * 1e3,
            "evidence": self.evidence and str(self.evidence),
        }


class Validator:
    def __init__(self, database: Database, checks: Checks, device: Device, local: Device) -> None:
        """Lists the cases. Records will run on `device`, and baselines on `local`."""
        self._database, self._checks, self._device, self._local = database, checks, device, local
        self._phases = dict.fromkeys(PHASES, 0.0)
        self._targets: dict[object, Target | TensorkilnError] = {}
        self._missing: dict[Target, str | None] = {}
        self._cases = [
            _Case(record, record.kernel, database.source_of(record)) for record in database.records
        ] + [
            _Case(plan, kernel, f"{database.source_of(plan)}#{number}")
            for plan in database.plans
            for number, kernel in enumerate(plan.kernels)
        ]

    def run(self, observer: Callable[[Report], None] = lambda line: None) -> Report:
        if not self._cases and not self._database.damage:
            raise DatabaseError("The database has no records, so nothing can be validated.")
        self._local.require(self._checks.baseline_target)
        self._skip_unwanted()
        groups: dict[tuple[str, tuple[int, ...]], list[_Case]] = {}
        for case in self._cases:
            groups.setdefault((case.kernel.workload, case.kernel.sizes), []).append(case)
        if all(case.verdict == SKIPPED for case in self._cases) and not self._database.damage:
            reason, _ = Counter(case.detail for case in self._cases).most_common(1)[0]
            raise DatabaseError(f"Every record was skipped, so nothing was validated: {reason}")
        for (key, sizes), cases in groups.items():
            for case in self._validate(key, sizes, cases):
                observer(case.report())
        counts = Counter(case.verdict for case in self._cases)
        return {
            "passed": not (counts[WRONG] or counts[ERROR] or self._database.damage),
            "counts": {verdict: counts[verdict] for verdict in VERDICTS},
            "unparsable": list(self._database.damage),
            "records": [case.report() for case in self._cases],
            "phase_seconds": self._phases,
        }

    def sound_entries(self) -> list[Record | Plan]:
        """Returns the entries that did not fail in `run`.

        A plan goes whole if one of its kernels fails.
        """
        failed = {id(case.entry) for case in self._cases if case.verdict in (WRONG, ERROR)}
        entries: list[Record | Plan] = [*self._database.records, *self._database.plans]
        return [entry for entry in entries if id(entry) not in failed]

    def _target_of(self, case: _Case) -> Target | TensorkilnError:
        key = case.entry.machine, json.dumps(case.entry.target, sort_keys=True)
        if key not in self._targets:
            try:
                self._targets[key] = case.entry.resolved_target()
            except TensorkilnError as error:
                self._targets[key] = error
        return self._targets[key]

    def _skip_unwanted(self) -> None:
        checks, ranks = self._checks, Counter[object]()
        for case in sorted(self._cases, key=_rank):
            entry = case.entry
            if isinstance(entry, Record) and entry.status == "failed":
                case.settle(SKIPPED, "it failed when it was tuned, and is never applied")
            elif checks.target and entry.device != device_of(checks.target):
                case.settle(SKIPPED, "it is for another target")
            elif isinstance(target := self._target_of(case), TensorkilnError):
                case.settle(ERROR, str(target))
            elif not self._device.emulates(target.cpu.architecture) and (
                reason := self._device.lacks(target.cpu.architecture, target.cpu.features)
            ):
                case.settle(SKIPPED, f"{reason}. {self._device.advice}")
            elif reason := self._missing_device(target):
                case.settle(SKIPPED, reason)
            elif isinstance(entry, Record):
                ranks[entry.workload, entry.device] += 1
                if checks.top_k and ranks[entry.workload, entry.device] > checks.top_k:
                    case.settle(SKIPPED, f"it is not among its workload's best {checks.top_k}")

    def _missing_device(self, target: Target) -> str | None:
        """Says why the target's device cannot be opened, if it cannot.

        A record is no worse for a GPU that is not here, and must not be pruned for that.
        """
        if target.has_device and target not in self._missing:
            (outcome,) = self._device.run([empty_trial(target)])
            self._missing[target] = outcome.message if isinstance(outcome, TrialFailure) else None
        return self._missing.get(target)

    def _validate(self, key: str, sizes: tuple[int, ...], cases: list[_Case]) -> Iterator[_Case]:
        """Yields each case once it is settled. Those with one kernel share one run."""
        yield from (case for case in cases if case.verdict)
        cases = [case for case in cases if not case.verdict]
        if not cases:
            return
        common = self._baseline(key, sizes)
        distinct: dict[KernelRequest, list[_Case]] = {}
        for case in cases:
            try:
                if isinstance(common, str):
                    raise DatabaseError(common)
                target = self._target_of(case)
                assert isinstance(target, Target)
                with deep_recursion():
                    request = case.kernel.request(common.baseline.problem.workload, target)
                distinct.setdefault(request, []).append(case)
            except TensorkilnError as error:
                case.settle(ERROR, str(error))
                yield case
        requests = list(distinct)
        for start in range(0, len(requests), _BATCH):
            assert not isinstance(common, str)
            for request, outcome in self._attempt(requests[start : start + _BATCH], common):
                self._judge(distinct[request], request, outcome, common)
                yield from distinct[request]

    def _baseline(self, key: str, sizes: tuple[int, ...]) -> Evidence | str:
        """Returns the operands and the expected results, or why there are none."""
        if (workload := self._database.workloads.get(key)) is None:
            return "its workload is not in the database"
        with self._phase("inputs"):
            try:
                with deep_recursion():
                    request = unscheduled(workload, self._checks.baseline_target)
                    pairs = zip(workload.symbols, sizes, strict=True)
                    if not all(symbol.low <= size <= symbol.high for symbol, size in pairs):
                        return "its sizes are out of range"
                    operands = seeded_operands(workload, sizes)
            except Exception as error:  # The stored text could be anything.
                return f"its workload or sizes are malformed: {type(error).__name__}: {error}"
            evidence = Evidence(request, sizes, self._users_operands(workload, operands))
        ((_, outcome),) = self._attempt([request], evidence, is_baseline=True)
        if isinstance(outcome, TrialFailure):
            return f"the baseline {outcome.message}"
        evidence.expected, evidence.seconds = outcome
        return unfit_baseline(evidence.expected) or evidence

    def _users_operands(self, workload: Workload, seeded: list[Array]) -> list[Array]:
        if not (generate := self._checks.input_generator):
            return seeded
        wanted = [(x.dtype.name, x.shape) for x in seeded]
        given = [np.asarray(x) for x in generate(json.loads(workload.text), seeded)]
        if (found := [(x.dtype.name, x.shape) for x in given]) != wanted:
            raise InputError(f"The input generator gave {found}, and the workload takes {wanted}.")
        return given

    def _attempt(
        self, requests: Sequence[KernelRequest], common: Evidence, is_baseline: bool = False
    ) -> Iterator[tuple[KernelRequest, tuple[list[Array], float] | TrialFailure]]:
        """Builds each request afresh, without the kernel cache, and yields its results and time."""
        checks, built_kernels, trials = self._checks, [], []
        timing = Timing(warmup=0) if is_baseline else checks.timing
        limit = checks.timeout + timing.turns * timing.seconds
        with self._phase("build"):
            jobs = [json.dumps([request.text, False]).encode() for request in requests]
            replies = sorted(
                attempt_jobs(run_job, jobs, max(checks.timeout, 30)), key=lambda x: x[0]
            )
        for request, (_, reply) in zip(requests, replies, strict=True):
            if isinstance(reply, Exception):
                yield request, TrialFailure(f"does not build: {str(reply).splitlines()[-1]}")
                continue
            with self._phase("build"):
                built_kernels.append(BuiltKernel(request, common.sizes, Kernel.from_bytes(reply)))
                trials.append(checking_trial(built_kernels[-1], common.operands, limit, timing))
        with self._phase("baseline" if is_baseline else "run"):
            outcomes: list[Outcome] = (self._local if is_baseline else self._device).run(trials)
        for built_kernel, outcome in zip(built_kernels, outcomes, strict=True):
            if isinstance(outcome, TrialFailure):
                yield built_kernel.request, outcome
            else:
                seconds = statistics.median(outcome[0].laps.sum(axis=1).tolist())
                yield built_kernel.request, (built_kernel.unpack(outcome[0].outputs), seconds)

    def _judge(
        self,
        cases: Sequence[_Case],
        request: KernelRequest,
        outcome: tuple[list[Array], float] | TrialFailure,
        common: Evidence,
    ) -> None:
        checks, evidence = self._checks, None
        actual, seconds = (None, None) if isinstance(outcome, TrialFailure) else outcome
        with self._phase("compare"):
            if actual is None:
                assert isinstance(outcome, TrialFailure)
                fault: str | None = outcome.message
            elif checks.metric:
                fault = None if checks.metric(actual, common.expected) else "the metric refuses it"
            else:
                fault = checks.tolerance.mismatch(request, actual, common.expected)
        if self._device.emulates(request.problem.target.cpu.architecture):
            seconds = None
        if fault and checks.failures:
            evidence = save_evidence(checks.failures, cases[0].name, request, actual, common, fault)
        for case in cases:
            case.settle(ERROR if actual is None else WRONG if fault else PASS, fault)
            case.seconds, case.baseline_seconds, case.evidence = seconds, common.seconds, evidence

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._phases[name] += time.perf_counter() - start


def _rank(case: _Case) -> tuple[bool, float]:
    """Returns a sort key that puts first the cases that `compile` would apply."""
    if not isinstance(case.entry, Record):
        return False, 0
    return case.entry.status != "won", case.entry.seconds

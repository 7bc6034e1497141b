"""Builds, times and checks candidates, and writes what it finds to the database."""

from __future__ import annotations

import hashlib
import json
import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from msgspec import Raw

from tensorkiln.assemble.kernels import (
    KernelRequest,
    attempt_kernels,
    build_kernel,
    build_schedule,
)
from tensorkiln.assemble.workers import attempt_jobs
from tensorkiln.base.dtypes import Array
from tensorkiln.base.recursion import deep_recursion
from tensorkiln.database.records import (
    FORMAT_VERSION,
    MeasuredMachine,
    Record,
    Status,
    kernel_key,
    trace_text,
)
from tensorkiln.database.store import Database
from tensorkiln.graph import work
from tensorkiln.graph.workload import Workload
from tensorkiln.targets.common.kernel import Kernel
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.checking import Tolerance, unfit_baseline, unscheduled
from tensorkiln.tuning.devices import Device
from tensorkiln.tuning.harness import BuiltKernel, checking_trial, has_exact_times, timing_trial
from tensorkiln.tuning.operands import seeded_operands
from tensorkiln.tuning.trial import Timing, TrialFailure

_SCREENING = Timing(runs=7, seconds=0.08)
_CONTEST = Timing(runs=11, seconds=0.2)
_CONTEST_COPIES = 3
"""Where a kernel's weights and buffers happen to lie moves its time by a few percent."""
_MOST_PER_TRIAL = 32
_MOST_MODEL_BYTES = 192 << 20
"""More than this has left every cache anyway."""
_KEPT_TIMES = 7
_SLOWEST_OPERATIONS_PER_SECOND = 2e8


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    algorithm: str
    sizes: tuple[int, ...]
    decisions: tuple[tuple[str, int], ...] = ()
    trace: str | None = None
    """For one from a record. Otherwise the decisions make it."""

    @classmethod
    def of(
        cls, problem: Problem, algorithm: str, sizes: tuple[int, ...], decisions: Mapping[str, int]
    ) -> Candidate:
        return cls(problem, algorithm, sizes, tuple(sorted(decisions.items())))

    @property
    def key(self) -> str:
        """Names the candidate in the records that have it as their yardstick."""
        parts = [kernel_key(self.problem), self.algorithm, self.decisions]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:12]

    @classmethod
    def stored(cls, record: Record, request: KernelRequest, sizes: tuple[int, ...]) -> Candidate:
        decisions = tuple(sorted(record.decisions.items()))
        return cls(request.problem, request.algorithm, sizes, decisions, request.trace)


class TimingGroup(NamedTuple):
    """Holds kernels to time in turns with the yardstick that they are all compared with."""

    yardstick: BuiltKernel
    built_kernels: Sequence[BuiltKernel]


def build_candidate(job: bytes) -> bytes:
    """Builds a candidate in a worker process, and answers with the trace and then the kernel."""
    text, decisions = json.loads(job)
    request = KernelRequest.from_text(text)
    if request.trace is None and not request.is_library:
        with deep_recursion():
            schedule = algorithms_of(request.problem.target)[request.algorithm].scheduled(
                request.problem, dict(decisions)
            )
        request = KernelRequest(request.problem, request.algorithm, trace_text(schedule.trace))
        kernel = build_schedule(request, schedule)
    else:
        kernel = build_kernel(request)
    return json.dumps(request.trace).encode() + b"\n" + kernel.to_bytes()


class Measurer:
    """Builds, times and checks kernels on one device, and records what it finds."""

    def __init__(
        self, device: Device, database: Database, model_bytes: int, timeout: float = 10
    ) -> None:
        """Starts with no kernels built.

        `timeout` is for one build, and for one trial on top of what its work could take.
        """
        self.device, self.database, self.timeout = device, database, timeout
        self.trials = 0
        """Candidates that were tried for the first time."""
        self._model_bytes = min(model_bytes, _MOST_MODEL_BYTES)
        self._built: dict[Candidate, BuiltKernel | None] = {}
        self._expected: dict[tuple[Workload, tuple[int, ...]], list[Array] | str] = {}

    def build(self, candidates: Iterable[Candidate]) -> list[BuiltKernel | None]:
        """Builds the candidates. One that does not build gives None, and is recorded as failed."""
        candidates = list(candidates)
        new = [each for each in dict.fromkeys(candidates) if each not in self._built]
        requests = [KernelRequest(each.problem, each.algorithm, each.trace) for each in new]
        jobs = [
            json.dumps([r.text, c.decisions]).encode() for r, c in zip(requests, new, strict=True)
        ]
        for position, reply in attempt_jobs(build_candidate, jobs, self.timeout):
            each, decisions = new[position], dict(new[position].decisions)
            if isinstance(reply, Exception):
                self._built[each], error = None, f"does not build: {str(reply).splitlines()[-1]}"
                self._write(
                    [_record(requests[position], each.sizes, decisions, error=error)], [each]
                )
                self.trials += 1
                continue
            trace, _, kernel = reply.partition(b"\n")
            request = KernelRequest(each.problem, each.algorithm, json.loads(trace))
            self._built[each] = BuiltKernel(
                request, each.sizes, Kernel.from_bytes(kernel), decisions
            )
        return [self._built[each] for each in candidates]

    def screen(self, groups: Sequence[TimingGroup]) -> dict[BuiltKernel, Record]:
        """Times each kernel once, and records that."""
        records = self._time(groups, 1, _SCREENING)
        self.save(records)
        return records

    def contest(self, groups: Sequence[TimingGroup]) -> dict[BuiltKernel, Record]:
        """Times kernels more carefully than `screen` does.

        The caller saves the records, with its verdicts.
        """
        return self._time(groups, _CONTEST_COPIES, _CONTEST)

    def save(self, records: Mapping[BuiltKernel, Record]) -> None:
        self._write(list(records.values()), [built_kernel.request for built_kernel in records])

    def _write(self, records: list[Record], owners: Sequence[Candidate | KernelRequest]) -> None:
        self.database.add(records, (owner.problem.workload for owner in owners))

    def _time(
        self, groups: Sequence[TimingGroup], copies: int, timing: Timing
    ) -> dict[BuiltKernel, Record]:
        records: dict[BuiltKernel, Record] = {}
        if all(has_exact_times(group.yardstick.request.problem.target) for group in groups):
            copies, timing = 1, Timing(warmup=0)  # Simulated cycles are exact.
        waiting = list(self._bundles(groups, copies))
        while waiting:
            lineups = [_lineup(bundle) * copies for bundle in waiting]
            made = [
                timing_trial(lineup, self._model_bytes, timing, self._limit(lineup))
                for lineup in lineups
            ]
            outcomes, again = self.device.run([trial for trial, _ in made]), []
            for bundle, lineup, (_, calls), outcome in zip(
                waiting, lineups, made, outcomes, strict=True
            ):
                entries = [
                    (group.yardstick, each) for group in bundle for each in group.built_kernels
                ]
                if not isinstance(outcome, TrialFailure):
                    records |= _records_of(entries, lineup, outcome[0].laps[:, calls])
                elif len(entries) == 1:
                    records[entries[0][1]] = failure_of(entries[0][1], outcome.message)
                else:  # One at a time, to find which it was.
                    again += [[TimingGroup(yardstick, [each])] for yardstick, each in entries]
            waiting = again
        return records

    def _bundles(self, groups: Sequence[TimingGroup], copies: int) -> Iterator[list[TimingGroup]]:
        """Shares the groups out among trials whose weights are about as large as the model's."""
        bundle, count, size = list[TimingGroup](), 0, 0
        for yardstick, built_kernels in groups:
            weight = yardstick.weight_bytes * copies
            most = min(max(self._model_bytes // max(weight, 1), 3), _MOST_PER_TRIAL // copies)
            for start in range(0, len(built_kernels), most):
                part = built_kernels[start : start + most]
                count, size = count + (len(part) + 1) * copies, size + (len(part) + 1) * weight
                if bundle and (count > _MOST_PER_TRIAL or size > self._model_bytes):
                    yield bundle
                    bundle, count, size = [], (len(part) + 1) * copies, (len(part) + 1) * weight
                bundle.append(TimingGroup(yardstick, part))
        if bundle:
            yield bundle

    def _limit(self, built_kernels: Sequence[BuiltKernel]) -> float:
        operations = sum(_operations(built_kernel) for built_kernel in built_kernels)
        return self.timeout + operations / _SLOWEST_OPERATIONS_PER_SECOND

    def check(self, built_kernel: BuiltKernel) -> str | None:
        """Says what is wrong with the kernel that the trace replays to, if anything is."""
        request, problem = built_kernel.request, built_kernel.request.problem
        baseline, key = (
            unscheduled(problem.workload, problem.target),
            (problem.workload, built_kernel.sizes),
        )
        kernels, errors = attempt_kernels([request, baseline])
        for error in errors.values():
            return f"does not build: {str(error).splitlines()[-1]}"
        operands = seeded_operands(*key)
        if key not in self._expected:
            found = self._results(
                BuiltKernel(baseline, built_kernel.sizes, kernels[baseline]), operands
            )
            unfit = f"the baseline {found}" if isinstance(found, str) else unfit_baseline(found)
            self._expected[key] = f"cannot be checked: {unfit}" if unfit else found
        if isinstance(expected := self._expected[key], str):
            return expected
        actual = self._results(BuiltKernel(request, built_kernel.sizes, kernels[request]), operands)
        if isinstance(actual, str):
            return actual
        mismatch = Tolerance().mismatch(request, actual, expected)
        return mismatch and f"gives a wrong answer: {mismatch}"

    def _results(self, built_kernel: BuiltKernel, operands: Sequence[Array]) -> list[Array] | str:
        (outcome,) = self.device.run(
            [checking_trial(built_kernel, operands, self._limit([built_kernel] * 4))]
        )
        return (
            outcome.message
            if isinstance(outcome, TrialFailure)
            else built_kernel.unpack(outcome[0].outputs)
        )


def _operations(built_kernel: BuiltKernel) -> int:
    workload = built_kernel.request.problem.workload
    return work.operations_at(workload, built_kernel.sizes)


def _lineup(bundle: Sequence[TimingGroup]) -> list[BuiltKernel]:
    return list(
        dict.fromkeys(each for group in bundle for each in (group.yardstick, *group.built_kernels))
    )


def _records_of(
    entries: Sequence[tuple[BuiltKernel, BuiltKernel]], lineup: Sequence[BuiltKernel], laps: Array
) -> dict[BuiltKernel, Record]:
    def times(built_kernel: BuiltKernel) -> Array:
        """Returns the kernel's time in each pass, as the mean over its copies."""
        found: Array = laps[:, [n for n, each in enumerate(lineup) if each == built_kernel]].mean(
            axis=1
        )
        return found

    records = {}
    for yardstick, built_kernel in entries:
        own = times(built_kernel)
        spread = np.quantile(own, (np.arange(_KEPT_TIMES) + 0.5) / _KEPT_TIMES)
        record = _record(
            built_kernel.request, built_kernel.sizes, built_kernel.decisions, spread.tolist()
        )
        # The ratio within each pass leaves out whatever slowed that whole pass down.
        first = yardstick.request
        record.yardstick = Candidate.of(first.problem, first.algorithm, (), yardstick.decisions).key
        record.yardstick_secs = _rounded(record.seconds / np.median(own / times(yardstick)))
        records[built_kernel] = record
    return records


def failure_of(built_kernel: BuiltKernel, error: str) -> Record:
    return _record(built_kernel.request, built_kernel.sizes, built_kernel.decisions, error=error)


def _record(
    request: KernelRequest,
    sizes: tuple[int, ...],
    decisions: Mapping[str, int],
    seconds: Sequence[float] = (),
    error: str | None = None,
) -> Record:
    target, (workload, inputs, outputs) = request.problem.target, kernel_key(request.problem)
    status: Status = "failed" if error else "measured"
    return Record(
        version=FORMAT_VERSION,
        target=target.to_json(),
        machine=MeasuredMachine.of(target),
        timestamp=time.time(),
        workload=workload,
        input_layouts=inputs,
        output_layouts=outputs,
        algorithm=request.algorithm,
        decisions=dict(decisions),
        status=status,
        run_secs=list(map(_rounded, seconds)),
        trace=Raw((request.trace or "null").encode()),
        sizes=sizes,
        error=error,
    )


def _rounded(seconds: float) -> float:
    return round(float(seconds), 4 - math.floor(math.log10(seconds)))

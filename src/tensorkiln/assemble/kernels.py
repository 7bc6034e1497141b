"""Compiles kernels: each distinct one once, from the cache where possible, and else in workers."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from tensorkiln.assemble.cache import KernelCache, compiler_fingerprint
from tensorkiln.assemble.workers import attempt_jobs, run_jobs
from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import FLOAT32, DType
from tensorkiln.base.errors import TargetError, TensorkilnError
from tensorkiln.base.recursion import deep_recursion
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import HOST_KIND, KINDS
from tensorkiln.codegen.llvm.support import support_ir
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.graph.operator import operators
from tensorkiln.ir.printer import format_function
from tensorkiln.offload.glue import failures_of, kernel_ir, workspace_bytes
from tensorkiln.offload.registry import backend_for
from tensorkiln.schedule import Schedule, lower, replay
from tensorkiln.strategy.libraries import required_coverage
from tensorkiln.targets.common.kernel import Kernel, KernelCheck, KernelOperand
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import algorithms_of, kind_of

BUILD_SECONDS = 60
"""The longest that a stored trace may take to build."""


@dataclass(frozen=True)
class KernelRequest:
    """Says which kernel to build: a problem, an algorithm for it, and a schedule."""

    problem: Problem
    algorithm: str
    trace: str | None = None
    """The steps to replay, as JSON. None stands for the algorithm's default schedule."""
    decisions: tuple[tuple[str, int], ...] = ()
    """Without a trace, these replace the default decisions."""

    @cached_property
    def text(self) -> str:
        fields = [self.problem.to_json(), self.algorithm, self.trace, self.decisions]
        return json.dumps(fields, sort_keys=True)

    @classmethod
    def from_text(cls, text: str) -> KernelRequest:
        problem, algorithm, trace, decisions = json.loads(text)
        return cls(Problem.from_json(problem), algorithm, trace, tuple(map(tuple, decisions)))

    @property
    def is_library(self) -> bool:
        return self.algorithm in self.problem.target.libs

    @property
    def is_on_device(self) -> bool:
        return self.problem.target.has_device

    @property
    def operand_type(self) -> DType:
        """Gives the type that the kernel multiplies in, or else that of its result."""
        if self.is_library and self.is_on_device:  # It reads 16-bit operands without widening them.
            stored = (x.dtype for x in self.problem.workload.reference.inputs)
            return min(stored, key=lambda dtype: dtype.size)
        if self.is_library:
            return self.problem.working_type
        return algorithms_of(self.problem.target)[self.algorithm].operand_type(self.problem)

    @property
    def rounds_operands(self) -> bool:
        """Says whether it multiplies float weights as integers, or may do so in TF32."""
        if self.is_library and self.is_on_device:
            return self.problem.target.is_fast and self.operand_type is FLOAT32
        return self.problem.working_type.is_float and self.operand_type.is_integer

    @property
    def symbol(self) -> str:
        return f"{self.algorithm}_{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"


def schedule_of(request: KernelRequest) -> Schedule:
    algorithm = algorithms_of(request.problem.target)[request.algorithm]
    with deep_recursion():
        if request.trace is None:
            return algorithm.scheduled(request.problem, dict(request.decisions))
        schedule, _ = algorithm.unscheduled(request.problem)
        replay(schedule, json.loads(request.trace))
        return schedule


def build_kernel(request: KernelRequest, listings: bool = False) -> Kernel:
    if request.is_library:
        return _build_region(request, listings)
    return build_schedule(request, schedule_of(request), listings)


def _build_region(request: KernelRequest, listings: bool) -> Kernel:
    problem, library, target = request.problem, request.algorithm, request.problem.target
    layouts = problem.input_layouts + problem.output_layouts
    with deep_recursion():
        coverage = required_coverage(problem.workload, library, target)
    if not coverage.accepts(layouts):
        raise TargetError(f"-libs={library} cannot take the layouts {' '.join(map(str, layouts))}.")
    region = coverage.region(request.symbol, layouts)
    generated = backend_for(library, target).generate(region)
    code = compile_ir(kernel_ir(region, generated, target), target.cpu, listings=listings)
    patterns = ", ".join(match.pattern for match in region.matches)
    loops = {"loops": f"# {request.symbol} calls {library}: {patterns}\n"} if listings else {}
    last_step = len(problem.workload.reference.steps) - 1
    return Kernel(
        operands=[KernelOperand(f"in{n}", region.layouts[x]) for n, x in enumerate(region.inputs)],
        checks=[KernelCheck(last_step, message) for message in failures_of(library, generated)],
        listings={**loops, **code.listings},
        code=code.data,
        shared_bytes=workspace_bytes(generated) if target.has_device else 0,
    )


def build_schedule(request: KernelRequest, schedule: Schedule, listings: bool = False) -> Kernel:
    """Lowers and emits a schedule, which must be the one that the request stands for."""
    target = request.problem.target
    with deep_recursion():
        function = lower(schedule, request.symbol, request.problem.symbols)
        loops = {"loops": format_function(function)} if listings else {}
        kernel = kind_of(target).emit(function, target, listings)
    read = function.buffers[: -len(schedule.outputs)]
    operands = [KernelOperand(tensor.name, str(storage.layout)) for tensor, storage in read]
    return replace(kernel, operands=operands, listings=loops | kernel.listings if listings else {})


@cache
def toolchain_of(target: Target) -> str:
    """Returns a text that changes with anything that the target's code depends on.

    It raises if a part is missing.
    """
    return compiler_fingerprint() + kind_of(target).toolchain(target)


def prepare_to_build(resolved_target: str) -> None:
    """Imports what a worker's first kernel would otherwise wait for.

    The one that is told the target also leaves its support code in the cache.
    """
    KINDS.load(HOST_KIND)
    operators()
    if resolved_target:
        support_code(Target.from_resolved_json(json.loads(resolved_target)).cpu)


def run_job(job: bytes) -> bytes:
    """Builds the kernel that a job requests, as a worker process does, and returns its bytes."""
    text, listings = json.loads(job)
    return build_kernel(KernelRequest.from_text(text), listings).to_bytes()


def build_kernels(
    requests: Sequence[KernelRequest],
    listings: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[KernelRequest, Kernel]:
    return _build(requests, listings, progress, run_jobs)[0]


def attempt_kernels(
    requests: Sequence[KernelRequest],
    listings: bool = False,
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> tuple[dict[KernelRequest, Kernel], dict[KernelRequest, Exception]]:
    """Builds traces from outside, which may fail in any way, and returns the kernels and errors."""
    return _build(requests, listings, progress, partial(attempt_jobs, seconds=BUILD_SECONDS))


def _build(
    requests: Sequence[KernelRequest],
    listings: bool,
    progress: Callable[[int, int], None],
    run: Callable[..., Iterator[tuple[int, bytes | Exception]]],
) -> tuple[dict[KernelRequest, Kernel], dict[KernelRequest, Exception]]:
    distinct, store = list(dict.fromkeys(requests)), KernelCache()
    jobs = {request: json.dumps([request.text, listings]) for request in distinct}
    keys = {request: toolchain_of(request.problem.target) + job for request, job in jobs.items()}
    ours = [request for request in distinct if not request.is_library]
    built = {
        request: data
        for request in ours
        if _is_cached(request) and (data := store.get(keys[request]))
    }
    missing = [request for request in ours if request not in built]
    errors: dict[KernelRequest, Exception] = {}
    # A back end can change while our fingerprint does not, so its kernels are never cached.
    for request in [each for each in distinct if each.is_library]:
        try:
            built[request] = build_kernel(request, listings).to_bytes()
        except TensorkilnError as error:
            if run is run_jobs:
                raise
            errors[request] = error
    progress(len(built), len(distinct))
    for position, result in run(run_job, [jobs[request].encode() for request in missing]):
        if isinstance(result, Exception):
            errors[missing[position]] = result
        else:
            built[missing[position]] = result
            if _is_cached(missing[position]):
                store.put(keys[missing[position]], result)
        progress(len(built) + len(errors), len(distinct))
    return {each: Kernel.from_bytes(built[each]) for each in distinct if each in built}, errors


def _is_cached(request: KernelRequest) -> bool:
    """Says whether a kernel may be cached, which it may if its kind of target is built in.

    Our fingerprint does not cover the source of a kind that another distribution adds.
    """
    return request.problem.target.kind in KINDS.built_in


@cache
def support_code(cpu: Cpu, openmp: bool = False) -> bytes:
    return _cached_object(f"support {cpu} {openmp}", partial(support_ir, cpu, openmp), cpu)


@cache
def device_support_code(llvm_ir: str, cpu: Cpu) -> bytes:
    return _cached_object(llvm_ir, lambda: llvm_ir, cpu)


def _cached_object(name: str, write_ir: Callable[[], str], cpu: Cpu) -> bytes:
    store, key = KernelCache(), f"{compiler_fingerprint()} {name}"
    code = store.get(key)
    if code is None:
        code = compile_ir(write_ir(), cpu).data
        store.put(key, code)
    return code

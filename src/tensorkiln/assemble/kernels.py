"""Compiles kernels: each distinct one once, from the cache where possible, and else in workers."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

from tensorkiln.assemble.cache import KernelCache, compiler_fingerprint
from tensorkiln.assemble.workers import attempt_jobs, run_jobs
from tensorkiln.base.cpu import Cpu
from tensorkiln.base.errors import TargetError, TensorkilnError
from tensorkiln.base.forking import Turns
from tensorkiln.base.gpu import Gpu
from tensorkiln.base.target import Target
from tensorkiln.base.vta import Vta
from tensorkiln.codegen.llvm.statements import emit_kernel
from tensorkiln.codegen.llvm.support import support_ir
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.ir.expr import Fail
from tensorkiln.ir.index_json import index_to_json
from tensorkiln.ir.loops import Function
from tensorkiln.ir.printer import format_function
from tensorkiln.offload.glue import failures_of, kernel_ir
from tensorkiln.offload.registry import backend_for
from tensorkiln.runtime.devices.vta.disassembler import disassemble
from tensorkiln.schedule import Schedule, lower, replay
from tensorkiln.strategy import ALGORITHMS, Problem
from tensorkiln.strategy.libraries import required_coverage
from tensorkiln.targets.gpu.codegen import nvrtc
from tensorkiln.targets.gpu.codegen.statements import emit_source
from tensorkiln.targets.vta.lowering import emit_program

BUILD_SECONDS = 60
"""The longest that a stored trace may take to build."""

_RECURSION_LIMIT = 8000
"""Expressions are walked recursively. Fusion caps their depth, but above Python's default."""
_recursing = Turns()


@dataclass(frozen=True)
class KernelRequest:
    problem: Problem
    algorithm: str
    trace: str | None = None
    """The steps to replay, as JSON. None stands for the algorithm's default schedule."""

    @cached_property
    def text(self) -> str:
        return json.dumps([self.problem.to_json(), self.algorithm, self.trace], sort_keys=True)

    @classmethod
    def from_text(cls, text: str) -> KernelRequest:
        problem, algorithm, trace = json.loads(text)
        return cls(Problem.from_json(problem), algorithm, trace)

    @property
    def is_library(self) -> bool:
        return self.algorithm in self.problem.target.libs

    @property
    def is_on_device(self) -> bool:
        return self.problem.target.has_device

    @property
    def symbol(self) -> str:
        return f"{self.algorithm}_{hashlib.sha256(self.text.encode()).hexdigest()[:12]}"


@dataclass(frozen=True)
class Kernel:
    """Object code, and what the host program needs in order to call it."""

    operands: list[list[str]]
    """The name, in the algorithm's expression, and the layout of each buffer that it reads."""
    shared_bytes: Any
    thread_bytes: Any
    """Its workspace, as indices in JSON."""
    checks: list[list[Any]]
    """The step to blame, and the message, for each check that can fail."""
    listings: dict[str, str]
    code: bytes
    launches: list[list[Any]] = field(default_factory=list)
    """On a device, each function's name, threads and shared bytes, and its blocks in JSON."""

    def to_bytes(self) -> bytes:
        return json.dumps({**asdict(self), "code": None}).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> Kernel:
        header, _, code = data.partition(b"\n")
        return cls(**{**json.loads(header), "code": code})


@contextmanager
def deep_recursion() -> Iterator[None]:
    with _recursing:
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(max(limit, _RECURSION_LIMIT))
        try:
            yield
        finally:
            sys.setrecursionlimit(limit)


def schedule_of(request: KernelRequest) -> Schedule:
    algorithm = ALGORITHMS[request.algorithm]
    with deep_recursion():
        if request.trace is None:
            return algorithm.scheduled(request.problem, {})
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
    code = compile_ir(kernel_ir(region, generated, target.cpu), target.cpu, listings=listings)
    patterns = ", ".join(match.pattern for match in region.matches)
    loops = {"loops": f"# {request.symbol} calls {library}: {patterns}\n"} if listings else {}
    last_step = len(problem.workload.reference.steps) - 1
    return Kernel(
        operands=[[f"in{n}", region.layouts[tensor]] for n, tensor in enumerate(region.inputs)],
        shared_bytes=0,
        thread_bytes=0,
        checks=[[last_step, message] for message in failures_of(library, generated)],
        listings={**loops, **code.listings},
        code=code.data,
    )


def build_schedule(request: KernelRequest, schedule: Schedule, listings: bool = False) -> Kernel:
    """`schedule` must be the one that the request stands for."""
    target = request.problem.target
    with deep_recursion():
        function = lower(schedule, request.symbol, request.problem.workload.symbols)
        loops = {"loops": format_function(function)} if listings else {}
    if target.gpu:
        kernel = _for_gpu(function, target.gpu)
    elif target.vta:
        kernel = _for_vta(function, target.vta, listings)
    else:
        kernel = _for_cpu(function, target.cpu, listings)
    read = function.buffers[: -len(schedule.outputs)]
    operands = [[tensor.name, str(storage.layout)] for tensor, storage in read]
    return replace(kernel, operands=operands, listings=loops | kernel.listings if listings else {})


def _for_cpu(function: Function, cpu: Cpu, listings: bool) -> Kernel:
    with deep_recursion():
        emitted = emit_kernel(function, cpu)
    code = compile_ir(emitted.text, cpu, listings=listings)
    shared, each = map(index_to_json, emitted.workspace)
    return Kernel([], shared, each, _checks(emitted.checks), code.listings, code.data)


def _for_gpu(function: Function, gpu: Gpu) -> Kernel:
    """OpenCL has no portable binary, so its source is compiled when the package is loaded."""
    with deep_recursion():
        emitted = emit_source(function, gpu)
    code, listings = emitted.text.encode(), {"source": emitted.text}
    if gpu.arch:
        cubin = nvrtc.compile_cuda(emitted.text, gpu.arch)
        report = "".join(f"// {line}\n" for line in cubin.report.splitlines())
        code, listings["asm"] = cubin.data, report + cubin.ptx
    launches = [
        [entry.name, entry.threads, entry.shared_bytes, index_to_json(blocks)]
        for entry, blocks in zip(emitted.entries, emitted.blocks, strict=True)
    ]
    workspace = index_to_json(emitted.workspace)
    return Kernel([], workspace, 0, _checks(emitted.checks), listings, code, launches)


def _for_vta(function: Function, hardware: Vta, listings: bool) -> Kernel:
    with deep_recursion():
        program = emit_program(function, hardware)
    names = [tensor.name for tensor, _ in function.buffers]
    texts = (
        {"asm": f"{function.name}:\n{disassemble(program, hardware, names)}"} if listings else {}
    )
    return Kernel([], 0, 0, [], texts, program.to_bytes(), [[function.name, (1, 1), 0, 1]])


def _checks(checks: Sequence[Fail]) -> list[list[Any]]:
    return [[check.origin, list(check.message)] for check in checks]


@cache
def toolchain_of(target: Target) -> str:
    """Changes with anything that the target's code depends on. Raises if a part is missing."""
    arch = target.gpu.arch if target.gpu else None
    return compiler_fingerprint() + (f" NVRTC {nvrtc.version_for(arch)}" if arch else "")


def run_job(job: bytes) -> bytes:
    """What a worker process runs."""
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
    """For traces from outside, which may fail in any way: what was built, and what was not."""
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
    built = {request: data for request in ours if (data := store.get(keys[request]))}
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
            store.put(keys[missing[position]], result)
        progress(len(built) + len(errors), len(distinct))
    return {each: Kernel.from_bytes(built[each]) for each in distinct if each in built}, errors


@cache
def support_code(cpu: Cpu, openmp: bool = False) -> bytes:
    store, key = KernelCache(), f"{compiler_fingerprint()} support {cpu} {openmp}"
    code = store.get(key)
    if code is None:
        code = compile_ir(support_ir(cpu, openmp), cpu).data
        store.put(key, code)
    return code

"""Measures what this machine can do at best: its multiply-add rate and its memory bandwidth."""

from __future__ import annotations

import ctypes
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from threading import Barrier

import numpy as np

from tensorkiln.assemble.kernels import support_code
from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import FLOAT32, INT64
from tensorkiln.codegen.llvm.statements import emit_host
from tensorkiln.codegen.llvm.support import MAIN
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.ir import loops
from tensorkiln.ir.expr import Expr
from tensorkiln.ir.index import Index, variable
from tensorkiln.ir.loops import For, Statement, Storage, Store
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.abi import Context
from tensorkiln.runtime.library import Library

_CHAINS = 12
"""Independent accumulators: enough for two units with a latency of up to six cycles."""
_STEPS = 1 << 20
_STREAMED_BYTES = 1 << 28
_SECONDS = 0.3


@dataclass(frozen=True)
class Roofline:
    flops_per_second: float
    bytes_per_second: float

    def least_seconds(self, flops: float, traffic: float) -> float:
        return max(flops / self.flops_per_second, traffic / self.bytes_per_second)


def measure_roofline(cpu: Cpu, threads: int) -> Roofline:
    """Measures both rates on `threads` threads at once, each by the fastest tenth of its trials."""
    row = _CHAINS * cpu.vector_bytes
    rows = _STREAMED_BYTES // threads // row
    multiplying = _seconds(
        cpu, threads, 1, _STEPS, lambda x, step, at: x[0, at[0], at[1]] * x[0, 0, at[1]]
    )
    streaming = _seconds(cpu, threads, rows, rows, lambda x, step, at: x[step, at[0], at[1]])
    flops = 2 * _STEPS * row // FLOAT32.size
    return Roofline(threads * flops / multiplying, threads * rows * row / streaming)


def _seconds(
    cpu: Cpu,
    threads: int,
    rows: int,
    steps: int,
    term: Callable[[Tensor, Index, tuple[Index, Index]], Expr],
) -> float:
    """Measures how long it takes to add `steps` terms into each lane of each accumulator."""
    chain, lane = at = variable("chain", _CHAINS), variable("lane", cpu.vector_bytes // 4)
    step = variable("step", steps)
    context, data = (
        Tensor("context", (1,), INT64),
        Tensor("data", (rows, _CHAINS, lane.extent), FLOAT32),
    )
    sums = Tensor("sums", data.shape[1:], FLOAT32)

    def each(store: Store) -> Statement:
        return For(chain, _CHAINS, For(lane, lane.extent, store, loops.VECTORISED), loops.UNROLLED)

    body = loops.block(
        [
            each(Store(sums, at, data[0, chain, lane])),
            For(step, steps, each(Store(sums, at, term(data, step, at), "add"))),
            each(Store(data, (0, *at), sums[at])),
        ]
    )
    allocation = loops.Allocate(sums, Storage.whole(sums), loops.LOCAL, body)
    main = loops.Function(
        MAIN, tuple((t, Storage.whole(t)) for t in (context, data)), (), allocation
    )
    library = Library([support_code(cpu), compile_ir(emit_host(main, cpu), cpu).data])

    def best(_: int) -> float:
        words = (ctypes.c_int64 * Context.SLOTS)()
        words[Context.POOL] = library.pool_create(1)
        memory = np.full((rows * _CHAINS + 1) * cpu.vector_bytes, 0, np.uint8)
        aligned = memory.ctypes.data + -memory.ctypes.data % cpu.vector_bytes
        times: list[float] = []
        together.wait()
        while sum(times) < _SECONDS:
            start = time.perf_counter()
            library.run(words, aligned)
            times.append(time.perf_counter() - start)
        library.pool_destroy(words[Context.POOL])
        return float(np.percentile(times, 10))

    together = Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        seconds = statistics.harmonic_mean(pool.map(best, range(threads)))
    library.close()
    return seconds

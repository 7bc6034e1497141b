"""Times each task of each parallel loop of a package, on one thread.

The package's thread pool is swapped for one that runs the tasks in order and reads a clock after
each. Its kernels are the ones that users get.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx.parser

import tensorkiln as tk
from tensorkiln.codegen.llvm.support import support_ir
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.runtime.manifest import KernelCall, Package
from tensorkiln.runtime.memory import address_of
from tensorkiln.runtime.model import Model, executable_of, package_of

_LOG_WORDS = 1 << 22
_LOGGING = """
; The log's first word counts the words in use. A kernel's end adds -1, its call and the time.
; A loop adds its count of tasks, the time at its start, and the time after each task.
define internal void @log(i64 %word) #0 {{
  %used = load i64, ptr inttoptr (i64 {log} to ptr)
  %more = add i64 %used, 1
  %kept = call i64 @llvm.smin.i64(i64 %more, i64 {last})
  store i64 %kept, ptr inttoptr (i64 {log} to ptr)
  %at = getelementptr i64, ptr inttoptr (i64 {log} to ptr), i64 %kept
  store i64 %word, ptr %at
  ret void
}}
define internal void @log_time() #0 {{
  %now = call i64 @now(i32 1)
  call void @log(i64 %now)
  ret void
}}
define internal void @charge(ptr %context, i64 %call) #0 {{
  call void @log(i64 -1)
  call void @log(i64 %call)
  call void @log_time()
  ret void
}}
define void @tk_parallel(ptr %context, ptr %task, ptr %closure, i64 %count) #0 {{
entry:
  %any = icmp sgt i64 %count, 0
  br i1 %any, label %start, label %done
start:
  call void @log(i64 %count)
  call void @log_time()
  br label %next
next:
  %number = phi i64 [0, %start], [%following, %next]
  %following = add i64 %number, 1
  call void %task(ptr %closure, i64 %number, i64 %following, i64 0)
  call void @log_time()
  %more = icmp slt i64 %following, %count
  br i1 %more, label %next, label %done
done:
  ret void
}}
"""
_EMPTY_LOOPS = """
define internal void @nothing(ptr %closure, i64 %first, i64 %stop, i64 %thread) #0 {{
entry:
  %began = call i64 @now(i32 1)
  br label %spin
spin:
  %now = call i64 @now(i32 1)
  %waited = sub i64 %now, %began
  %more = icmp slt i64 %waited, {nanoseconds}
  br i1 %more, label %spin, label %done
done:
  ret void
}}
define internal i64 @loops(ptr %context, ptr %frame) #0 {{
entry:
  br label %next
next:
  %number = phi i64 [0, %entry], [%following, %next]
  call void @tk_parallel(ptr %context, ptr @nothing, ptr null, i64 {tasks})
  %following = add i64 %number, 1
  %more = icmp slt i64 %following, {loops}
  br i1 %more, label %next, label %done
done:
  ret i64 0
}}
"""


@dataclass(frozen=True)
class KernelTimes:
    call: KernelCall
    serial: float
    """The seconds outside its parallel loops, with those of the host program before it."""
    loops: tuple[np.ndarray, ...]
    """The seconds of each task."""

    @property
    def seconds(self) -> float:
        return self.serial + sum(tasks.sum() for tasks in self.loops)


def _with_support(package: Package, edit: Callable[[str], str], threads: int) -> Model:
    cpu = tk.Target(package.manifest.target).cpu
    support = compile_ir(edit(support_ir(cpu)), cpu).data
    return Model(replace(package, objects=(support, *package.objects[1:])), threads)


class TaskClock:
    """Holds a model whose runs are logged."""

    def __init__(self, package: Package) -> None:
        self._log = np.ones(_LOG_WORDS, np.int64)
        logging = _LOGGING.format(log=address_of(self._log), last=_LOG_WORDS - 1)

        def edit(text: str) -> str:
            for name in ("void @tk_parallel", "internal void @charge"):
                assert f"define {name}(" in text
                text = text.replace(f"define {name}(", f"define {name}.unused(")
            return text + logging

        self.model, self._calls = _with_support(package, edit, 1), package.manifest.calls
        self._runs: list[list[tuple[int, float, list[np.ndarray]]]] = []

    def record(self, run: Callable[[], object]) -> None:
        """Logs what `run` does with the model, which must be the same work each time."""
        self._log[0] = 0
        run()
        if self._log[0] == _LOG_WORDS - 1:
            raise ValueError("the run has too many tasks to log")
        words, at, kernels, loops, last = self._log[1 : self._log[0] + 1], 0, [], [], 0
        while at < len(words):
            if (count := words[at]) > 0:
                loops.append(np.diff(words[at + 1 : at + count + 2]) / 1e9)
                at += count + 2
                continue
            call, now = words[at + 1 : at + 3]
            if call >= 0:
                kernels.append((call, (now - last) / 1e9 - sum(x.sum() for x in loops), loops))
            at, loops, last = at + 3, [], now
        self._runs.append(kernels)

    def medians(self) -> list[KernelTimes]:
        """Gives each launch in order, with the median time of each of its tasks.

        Medians leave out the interruptions that every whole run has, so they are scaled up to it.
        """
        found = []
        for launches in zip(*self._runs, strict=True):
            (call, *_), serial, loops = zip(*launches, strict=True)
            tasks = tuple(np.median(each, axis=0) for each in zip(*loops, strict=True))
            found.append(KernelTimes(self._calls[call], float(np.median(serial)), tasks))
        totals = [sum(own + sum(map(np.sum, loops)) for _, own, loops in run) for run in self._runs]
        scale = np.median(totals) / sum(kernel.seconds for kernel in found)
        return [
            KernelTimes(x.call, x.serial * scale, tuple(tasks * scale for tasks in x.loops))
            for x in found
        ]


def pool_costs() -> tuple[float, float]:
    """Measures the seconds to share a loop between two threads, and to claim each task.

    The tasks only wait, so the costs are what two threads take over half of one thread's time.
    """
    signature = "(float[1] x) => (float[1] y)"
    relu = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> one {signature} {{ y = Relu(x) }}'
    )
    loops, package, feeds = 2000, package_of(tk.compile(relu)), {"x": np.zeros(1, np.float32)}

    def loop_seconds(tasks: int, threads: int) -> float:
        extra = _EMPTY_LOOPS.format(nanoseconds=1000, tasks=tasks, loops=loops)
        model = _with_support(
            package, lambda x: x.replace("call i64 @tk_main(", "call i64 @loops(") + extra, threads
        )
        times = []
        for _ in range(7):
            start = time.perf_counter()
            executable_of(model).run(feeds)
            times.append(time.perf_counter() - start)
        return float(np.median(times)) / loops

    task = loop_seconds(1, 1)
    few, many = (loop_seconds(tasks, 2) - tasks / 2 * task for tasks in (2, 16))
    claim = max((many - few) / 7, 0)
    return few - claim, claim

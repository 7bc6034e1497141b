"""A package written by hand to the ABI, so that the runtime is tested apart from the compiler.

sum = a + b              float32[n], allocated by the generated code
picked = table[index]    float32 scalar, allocated by the caller; the table is the weights
"""

from dataclasses import replace
from functools import cache

import llvmlite.binding as llvm
import numpy as np

from tensorkiln.base import host
from tensorkiln.runtime.abi import ALIGNMENT, Context
from tensorkiln.runtime.manifest import Failure, KernelCall, Manifest, Package, TensorSpec

TABLE = np.array([10, 20, 30, 40], np.float32)

KERNEL = """
define void @add(ptr %sum, ptr %a, ptr %b, i64 %n) {
entry:
  br label %test
test:
  %i = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %i, %n
  br i1 %more, label %body, label %done
body:
  %a.at = getelementptr float, ptr %a, i64 %i
  %b.at = getelementptr float, ptr %b, i64 %i
  %sum.at = getelementptr float, ptr %sum, i64 %i
  %x = load float, ptr %a.at
  %y = load float, ptr %b.at
  %z = fadd float %x, %y
  store float %z, ptr %sum.at
  %next = add i64 %i, 1
  br label %test
done:
  ret void
}
"""

FRAME = ["a", "n", "b", "b.n", "index", "sum", "sum.n", "picked"]
ADDRESSES = "\n".join(
    [f"%{name}.word = getelementptr i64, ptr %frame, i64 {at}" for at, name in enumerate(FRAME)]
    + [f"%{word.name} = getelementptr i64, ptr %context, i64 {word.value}" for word in Context]
)

HOST = f"""
declare ptr @malloc(i64)
declare ptr @realloc(ptr, i64)
declare void @free(ptr)
declare void @add(ptr, ptr, ptr, i64)

define ptr @tk_pool_create(i64 %threads) {{
  %pool = call ptr @malloc(i64 8)
  ret ptr %pool
}}

define void @tk_pool_destroy(ptr %pool) {{
  call void @free(ptr %pool)
  ret void
}}

define i64 @tk_run(ptr %context, ptr %frame) {{
  {ADDRESSES}
  %a = load ptr, ptr %a.word
  %b = load ptr, ptr %b.word
  %n = load i64, ptr %n.word
  %bytes = mul i64 %n, 4
  %old = load ptr, ptr %SLOTS
  %sum = call ptr @realloc(ptr %old, i64 %bytes)
  store ptr %sum, ptr %SLOTS
  store ptr %sum, ptr %sum.word
  store i64 %n, ptr %sum.n.word
  call void @add(ptr %sum, ptr %a, ptr %b, i64 %n)
  %launches = load i64, ptr %LAUNCHES
  %launched = add i64 %launches, 1
  store i64 %launched, ptr %LAUNCHES

  %index.at = load ptr, ptr %index.word
  %index = load i64, ptr %index.at
  %inside = icmp ult i64 %index, {len(TABLE)}
  br i1 %inside, label %pick, label %fail
fail:
  store i64 %index, ptr %DETAILS
  ret i64 1
pick:
  %table = load ptr, ptr %WEIGHTS
  %row = getelementptr float, ptr %table, i64 %index
  %value = load float, ptr %row
  %picked = load ptr, ptr %picked.word
  store float %value, ptr %picked
  %clock = load ptr, ptr %CLOCK
  %timed = icmp ne ptr %clock, null
  br i1 %timed, label %tick, label %done
tick:
  store i64 7, ptr %clock
  br label %done
done:
  ret i64 0
}}
"""

MANIFEST = Manifest(
    target={"kind": "llvm"},
    architecture=host.architecture(),
    cpu_features=(),
    threads=None,
    inputs=(
        TensorSpec("a", "float32", ("n",)),
        TensorSpec("b", "float32", ("n",)),
        TensorSpec("index", "int64", (), index_limit=len(TABLE)),
    ),
    outputs=(TensorSpec("sum", "float32", ("n",), slot=0), TensorSpec("picked", "float32", ())),
    calls=(KernelCall("add", "llvm", "elementwise", ("add",), ("/layer/Add",), ("float32[n]",)),),
    failures=(Failure(("Index ", 0, " is outside the table.")),),
    slots=1,
    arena_bytes=0,
    unplanned_bytes=0,
)


@cache
def assemble(source: str) -> bytes:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    machine = target.create_target_machine(reloc="pic", codemodel="small")
    return machine.emit_object(llvm.parse_assembly(source))


def handwritten_package(table=TABLE, **manifest_changes) -> Package:
    memory = np.zeros(table.nbytes + ALIGNMENT, np.uint8)
    weights = memory[-memory.ctypes.data % ALIGNMENT :][: table.nbytes]
    weights[:] = table.view(np.uint8)
    manifest = replace(MANIFEST, **manifest_changes)
    return Package(manifest, (assemble(HOST), assemble(KERNEL)), weights)


def feeds(size=3, **changes):
    ramp = np.arange(size, dtype=np.float32)
    return {"a": ramp, "b": 2 * ramp, "index": np.array(2), **changes}

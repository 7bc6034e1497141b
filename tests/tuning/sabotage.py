"""Plants faults in kernels, between the compiler and the device."""

from dataclasses import replace

from tensorkiln.assemble.kernels import build_kernel
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.tuning import harness, measurer, validation

BODIES = {
    "unwritten": "ret void",
    "crash": "store volatile i8 1, ptr inttoptr (i64 8 to ptr)\nret void",
    "hang": 'br label %again\nagain:\ncall void asm sideeffect "", ""()\nbr label %again',
}


def _faulty_code(request, fault):
    if fault == "miscompiled":
        sound = build_kernel(request, listings=True).listings["ll"]
        text = sound.replace(" fadd ", " fsub ")
        assert text != sound
    else:
        text = f"define void @{request.symbol}() {{\n{BODIES[fault]}\n}}"
    return compile_ir(text, request.problem.target.cpu).data


def plant(monkeypatch, fault_of):
    """`fault_of` is given each request, and names its fault or returns None."""

    def built_kernel(request, sizes, kernel, *rest):
        if fault := fault_of(request):
            kernel = replace(kernel, code=_faulty_code(request, fault))
        return harness.BuiltKernel(request, sizes, kernel, *rest)

    for module in (measurer, validation):
        monkeypatch.setattr(module, "BuiltKernel", built_kernel)

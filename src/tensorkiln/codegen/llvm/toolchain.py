"""Compiles lLVM IR to object code and assembly."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.errors import InternalError
from tensorkiln.base.llvm import llvm


@dataclass(frozen=True)
class ObjectCode:
    data: bytes
    listings: dict[str, str]
    """`ll` and `asm`, if they were asked for."""


@cache
def _machine(triple: str, baseline: str, features: tuple[str, ...], level: int) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(triple).create_target_machine(
        cpu=baseline,
        features=",".join(f"+{feature}" for feature in features),
        opt=level,
        reloc="pic",
        codemodel="small",
    )


def _optimised(text: str, machine: Any, optimise: bool) -> Any:
    try:
        module = llvm.parse_assembly(text, llvm.create_context())
        module.data_layout = str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise InternalError(f"LLVM refused the generated code: {error}") from None
    if optimise:
        # The schedule has decided what is unrolled and vectorised.
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_unrolling = options.loop_vectorization = False
        options.loop_interleaving = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
    return module


def compile_ir(text: str, cpu: Cpu, optimise: bool = True, listings: bool = False) -> ObjectCode:
    machine = _machine(cpu.triple, cpu.baseline, cpu.features, 2 if optimise else 0)
    module, listed = _optimised(text, machine, optimise), {}
    if listings:
        # Emitting changes a module, so the assembly comes from a copy.
        listed = {"ll": str(module), "asm": machine.emit_assembly(module.clone())}
    return ObjectCode(machine.emit_object(module), listed)

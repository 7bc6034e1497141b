"""Asks LLVM which features a named CPU has. This is a program, which `cpu.py` runs.

It has a process to itself because LLVM answers only on stderr, or by aborting, when it is given a
name that it does not know.

    cpu_probe TRIPLE CPU ATTRIBUTES FEATURE...

prints those of the features that the CPU has once the attributes (`+a,-b`) are applied.
"""

import resource
import sys

import llvmlite.binding as llvm


def present_features(triple: str, cpu: str, attributes: str, features: list[str]) -> list[str]:
    """Returns those of `features` that the CPU has once the attributes are applied.

    llvmlite cannot list features, but the inliner shows them. It inlines a function only into a
    caller that has every feature which the function asks for.
    """
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(cpu=cpu, features=attributes)

    source = [f'target triple = "{triple}"', "declare void @effect()"]
    for number, feature in enumerate(features):
        extended = f"{attributes},+{feature}".lstrip(",")
        source += [
            f'define void @needs{number}() "target-features"="{extended}" {{',
            "call void @effect() ret void }",
            f"define void @asks{number}() {{ call void @needs{number}() ret void }}",
        ]
    module = llvm.parse_assembly("\n".join(source))
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)
    return [
        feature
        for number, feature in enumerate(features)
        if "@needs" not in str(module.get_function(f"asks{number}"))
    ]


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # An abort is an answer, not a crash.
    print(*present_features(sys.argv[1], sys.argv[2], sys.argv[3], sys.argv[4:]))

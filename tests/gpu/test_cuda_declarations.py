"""Compiles what the runtime believes of the driver API against NVIDIA's own header."""

import ctypes
import re
import subprocess

import pytest

import tensorkiln as tk
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.runtime.devices.cuda.api import SIGNATURES, Cu
from tensorkiln.runtime.devices.cuda_abi import LEGACY_STREAM
from tensorkiln.runtime.linker import Image
from tensorkiln.targets.gpu.cuda_support import DRIVER_CONSTANTS, cuda_support_ir
from tests.support.cuda_stand_in import cuda_headers
from tests.support.tools import CORTEX_A72, needs_cuda_stand_in

_PRELUDE = """
#include <cuda.h>
#include <type_traits>
template <int... bytes> struct Sizes {};
template <class... T> Sizes<sizeof(T)...> sizes_of(CUresult (*)(T...));
template <class... T> constexpr bool has_floats(CUresult (*)(T...)) {
  return (std::is_floating_point_v<T> || ...);
}
"""


def native_declarations():
    found = re.findall(r"^declare i32 @(cu\w+)\((.*)\)", cuda_support_ir(tk.Target().cpu), re.M)
    sizes = {"ptr": 8, "i64": 8, "i32": 4, "i8 zeroext": 1}
    return [(name, [sizes[x] for x in parameters.split(", ")]) for name, parameters in found]


def header_accepts(folder, declarations, constants):
    lines = [_PRELUDE]
    for name, sizes in declarations:
        listed = ", ".join(map(str, sizes))
        # A name that is a macro would be checked as a newer function than the one that we link to.
        lines.append(f"#ifdef {name}\n#error {name} is an old name\n#endif")
        lines.append(f"static_assert(std::is_same_v<decltype(sizes_of({name})), Sizes<{listed}>>);")
        lines.append(f"static_assert(!has_floats({name}));")
    # Some are casts to pointers, which no static_assert takes.
    wrong = "".join(f" || (long){name} != {value}" for name, value in constants.items())
    lines.append(f"int main() {{ return false{wrong}; }}")
    command = ["g++", "-std=c++20", "-I", cuda_headers(), "-xc++", "-", "-o", folder / "check"]
    built = subprocess.run(command, input="\n".join(lines), text=True)
    return built.returncode == 0 and subprocess.run(folder / "check").returncode == 0


@needs_cuda_stand_in
def test_every_function_and_constant_is_as_cuda_h_declares_it(tmp_path):
    python = [(name, list(map(ctypes.sizeof, types))) for name, types in SIGNATURES.items()]
    constants = {name: member.value for name, member in Cu.__members__.items()}
    constants |= DRIVER_CONSTANTS | {"CU_STREAM_LEGACY": LEGACY_STREAM}
    assert len(native_declarations()) > 20
    assert header_accepts(tmp_path, python + native_declarations(), constants)


@needs_cuda_stand_in
@pytest.mark.parametrize(
    ("declarations", "constants"),
    [([("cuMemFree", [8])], {}), ([("cuInit", [8])], {}), ([], {"CU_STREAM_LEGACY": 0})],
)
def test_the_header_refuses_a_wrong_belief(tmp_path, declarations, constants):
    assert not header_accepts(tmp_path, declarations, constants)


def test_the_code_that_drives_a_gpu_links_for_arm():
    cpu = tk.Target(CORTEX_A72).cpu
    image = Image([compile_ir(cuda_support_ir(cpu), cpu).data], cpu.architecture)
    assert image.offset_of("tk_device_run") is not None

"""Objects that our linker has placed must run, here and under qemu."""

import ctypes
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base import host
from tensorkiln.base.cpu_features import FEATURE_PLACES
from tensorkiln.base.errors import PackageError
from tensorkiln.base.llvm import llvm
from tensorkiln.codegen.llvm.toolchain import compile_ir
from tensorkiln.export.qemu import qemu_command
from tensorkiln.export.toolchain import system_compiler
from tensorkiln.runtime import abi, elf
from tensorkiln.runtime.library import Library
from tensorkiln.runtime.linker import CODE, Image, LinkError
from tensorkiln.runtime.package_file import read_package
from tensorkiln.runtime.relocations import INSTRUCTION_SETS
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import needs_arm

FIRST = Path(__file__).parents[1] / "release" / "first"
BASE = 0x12_3456_0000
PAGE_BYTES = 1 << 16

LOADS = {"i8": 11, "i16": 12, "i32": 13, "i64": 14}
RESULTS = [
    *((f"%r = load volatile {t}, ptr @own_{t}", t, x) for t, x in LOADS.items()),
    ("%v = load volatile <2 x i64>, ptr @pair\n%r = extractelement <2 x i64> %v, i1 1", "i64", 16),
    ("%r = load i64, ptr @elsewhere", "i64", 17),
    ("%p = load volatile ptr, ptr @pointer\n%r = load i64, ptr %p", "i64", 17),
    ("%r = call i64 @absolute(i64 -18)", "i64", 18),
    ("%p = load volatile ptr, ptr @import\n%r = call i64 %p(i64 -19) ", "i64", 19),
    ("%r = call i64 @replaced()", "i64", 20),
    ("%r = icmp eq ptr @optional, null", "i1", 1),
    ("%r = load volatile i64, ptr @zeros", "i64", 0),
    ("%r = call i64 @through_distances()", "i64", 28),
]

FIRST_OBJECT = """
@before = dso_local constant [3000 x i8] zeroinitializer
@pair = dso_local global <2 x i64> <i64 15, i64 16>, align 16
@zeros = dso_local global [9000 x i64] zeroinitializer
@pointer = dso_local global ptr @elsewhere
@import = dso_local global ptr @labs
@near = dso_local constant i32 trunc (i64 sub (i64 ptrtoint (ptr @own_i64 to i64),
                                               i64 ptrtoint (ptr @near to i64)) to i32)
@far = dso_local constant i64 sub (i64 ptrtoint (ptr @own_i64 to i64),
                                   i64 ptrtoint (ptr @far to i64))
@elsewhere = external global i64
@optional = extern_weak global i64
declare i64 @labs(i64)
declare i64 @absolute(i64)
define weak i64 @replaced() { ret i64 -1 }
define i64 @through_distances() {
  %near = load volatile i32, ptr @near
  %far = load volatile i64, ptr @far
  %x = sext i32 %near to i64
  %y = add i64 %x, ptrtoint (ptr @near to i64)
  %z = add i64 %far, ptrtoint (ptr @far to i64)
  %p = inttoptr i64 %y to ptr
  %q = inttoptr i64 %z to ptr
  %a = load i64, ptr %p
  %b = load i64, ptr %q
  %sum = add i64 %a, %b
  ret i64 %sum
}
"""
SECOND_OBJECT = """
@elsewhere = global i64 17
declare i64 @labs(i64) nobuiltin
define i64 @absolute(i64 %x) { %r = tail call i64 @labs(i64 %x) ret i64 %r }
define i64 @replaced() { ret i64 20 }
define void @tk_pool_create() { ret void }
define void @tk_pool_destroy() { ret void }
"""


def assembled(text, architecture=None):
    cpu = tk.Target(f"llvm -mtriple={architecture or host.architecture()}-linux-gnu").cpu
    return compile_ir(f'target triple = "{cpu.triple}"\n{text}', cpu).data


def exercise(architecture):
    """Objects whose `tk_run` fills its first argument with `RESULTS`, each reached another way."""
    lines = [FIRST_OBJECT, *(f"@own_{t} = dso_local global {t} {x}" for t, x in LOADS.items())]
    lines.append("define i64 @tk_run(ptr %out) {")
    for n, (code, kind, _) in enumerate(RESULTS):
        widen = "bitcast" if kind == "i64" else "zext"
        code += f"\n%w = {widen} {kind} %r to i64\n%t = getelementptr i64, ptr %out, i64 {n}"
        lines.append(re.sub(r"%(\w)\b", rf"%\g<1>{n}", f"{code}\nstore i64 %w, ptr %t"))
    lines.append("ret i64 0 }")
    return [assembled(text, architecture) for text in ("\n".join(lines), SECOND_OBJECT)]


def relocation_sections(image):
    return [section for section in elf.sections_of(image) if section.type == elf.RELOCATIONS]


def test_each_way_to_reach_a_symbol_runs_here():
    results = np.full(len(RESULTS), -7)
    library = Library(exercise(host.architecture()))
    library.run(results.ctypes.data, None)
    assert results.tolist() == [expected for _, _, expected in RESULTS]


def test_code_cannot_be_written_and_data_cannot_be_executed():
    objects = exercise(host.architecture())
    image, library = Image(objects, host.architecture()), Library(objects)
    base = ctypes.cast(library.run, ctypes.c_void_p).value - image.offset_of(abi.RUN)

    def access(address):
        mappings = re.findall(r"^(\w+)-(\w+) (...)", Path("/proc/self/maps").read_text(), re.M)
        return next((x for low, end, x in mappings if int(low, 16) <= address < int(end, 16)), None)

    assert [access(base + segment.start) for segment in image.segments] == ["r-x", "r--", "rw-"]
    library.close()
    assert access(base) != "r-x"


@pytest.fixture(scope="module")
def run_on_arm(tmp_path_factory):
    """A function that links objects, calls `tk_run` or `entry` on some words, and returns them."""
    folder = tmp_path_factory.mktemp("runner")
    source = str(Path(__file__).with_name("image_runner.c"))
    system_compiler("aarch64").run(folder, source, "-o", "runner", "-Wl,--no-as-needed", "-lm")

    def run(objects, entry, data_at, features=("neon",)):
        image, names = Image(objects, "aarch64", PAGE_BYTES), []
        memory = np.zeros(image.size, np.uint8)
        image.write(memory.copy(), BASE, lambda name: names.append(name) or 0)
        data = data_at(BASE + image.size)
        sizes = image.size + len(data), len(image.segments[CODE])
        numbers = BASE, *sizes, BASE + image.offset_of(entry), BASE + image.size
        command = [*qemu_command(features), folder / "runner", *map(str, numbers), *names]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            addresses = zip(names, map(int, process.stdout.readline().split()), strict=True)
            image.write(memory, BASE, {name: x for name, x in addresses if x}.get)
            after, _ = process.communicate(memory.tobytes() + data)
        assert process.returncode == 0
        return after[image.size :]

    return run


@needs_arm
def test_every_relocation_of_aarch64_runs_under_qemu(run_on_arm):
    objects = exercise("aarch64")
    tables = (x.content(image) for image in objects for x in relocation_sections(image))
    used = set(np.frombuffer(b"".join(tables), "<u4")[2::6].tolist())
    assert used == INSTRUCTION_SETS["aarch64"].relocations.keys()
    results = run_on_arm(objects, abi.RUN, lambda _: b"\xff" * 8 * len(RESULTS))
    assert np.frombuffer(results, np.int64).tolist() == [expected for _, _, expected in RESULTS]


ON_TWO_THREADS = """
declare ptr @tk_pool_create(i64)
declare i64 @tk_run(ptr, ptr)
define void @start(ptr %context) {
  %pool = call ptr @tk_pool_create(i64 2)
  store ptr %pool, ptr %context
  %frame = getelementptr i8, ptr %context, i64 4096
  call i64 @tk_run(ptr %context, ptr %frame)
  ret void
}
"""


@needs_arm
def test_the_first_releases_package_for_arm_links_and_runs(run_on_arm):
    package, x = read_package(FIRST / "arm.tkm"), np.load(FIRST / "image.npz")["x"]
    (expected,) = onnx_runtime(onnx.load(FIRST / "image.onnx"), {"x": x})

    def data_at(address):
        words = np.zeros(1024, np.int64)
        words[abi.Context.WEIGHTS] = weights = address + words.nbytes
        source = weights + package.weights.nbytes
        frame = [source, *x.shape, source + x.nbytes, *expected.shape]
        words[512 : 512 + len(frame)] = frame
        return b"".join(each.tobytes() for each in (words, package.weights, x, 0 * expected))

    objects = [*package.objects, assembled(ON_TWO_THREADS, "aarch64")]
    after = run_on_arm(objects, "start", data_at, package.manifest.cpu_features)
    assert_matches([np.frombuffer(after[-expected.nbytes :], np.float32)[None]], [expected])


def with_unknown_relocation(image):
    at = relocation_sections(image)[0].offset + 8
    return image[:at] + (1000).to_bytes(4, "little") + image[at + 4 :]


OTHER_ARCHITECTURE = "aarch64" if host.architecture() == "x86_64" else "x86_64"
FAULTS = {
    "relocation type 1000 is not known": with_unknown_relocation,
    "is malformed": lambda x: x[:-10],
    "is not relocatable ELF": lambda _: assembled("", OTHER_ARCHITECTURE),
    "'tk_run' is defined twice": lambda _: assembled("define void @tk_run() { ret void }"),
    "thread-local": lambda _: assembled("@own = thread_local global i64 1"),
    "nothing defines the symbol 'no_such_thing'": lambda _: assembled(
        "@no_such_thing = external global i8\n@address = global ptr @no_such_thing"
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_what_cannot_be_linked_is_named(message):
    sound = assembled("@environ = external global i8\n@variables = global ptr @environ")
    objects = (*exercise(host.architecture()), FAULTS[message](sound))
    with pytest.raises(PackageError, match=f"cannot be linked: .*{message}"):
        Library(objects)


@pytest.mark.parametrize("architecture", INSTRUCTION_SETS)
def test_a_target_out_of_range_is_never_truncated(architecture):
    text = "@x = external dso_local global i64\ndefine ptr @f() { ret ptr @x }"
    image = Image([assembled(text, architecture)], architecture)
    image.write(np.zeros(image.size, np.uint8), BASE, lambda _: BASE - (1 << 30))
    with pytest.raises(LinkError, match="out of range"):
        image.write(np.zeros(image.size, np.uint8), BASE, lambda _: BASE + (1 << 33))


def test_the_cpus_features_are_those_that_llvm_finds():
    found = {name for name, present in llvm.get_host_cpu_features().items() if present}
    assert host.cpu_features() == found & FEATURE_PLACES[host.architecture()].keys()

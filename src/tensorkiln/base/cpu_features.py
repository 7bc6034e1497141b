"""Asks this processor which features it has, of those that generated code may use."""

import ctypes
import mmap
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tensorkiln.base.pages import make_executable, map_pages, unmap_pages

_EAX, _EBX, _ECX = range(3)
_YMM, _ZMM = 0x06, 0xE6
_AT_HWCAP, _AT_HWCAP2 = 16, 26

FEATURE_PLACES: dict[str, dict[str, tuple[int, ...]]] = {
    # The leaf, subleaf, register and bit of CPUID, and the state that XCR0 must enable.
    "x86_64": {
        "sse3": (1, 0, _ECX, 0, 0),
        "ssse3": (1, 0, _ECX, 9, 0),
        "sse4.1": (1, 0, _ECX, 19, 0),
        "sse4.2": (1, 0, _ECX, 20, 0),
        "popcnt": (1, 0, _ECX, 23, 0),
        "avx": (1, 0, _ECX, 28, _YMM),
        "avx2": (7, 0, _EBX, 5, _YMM),
        "fma": (1, 0, _ECX, 12, _YMM),
        "f16c": (1, 0, _ECX, 29, _YMM),
        "bmi": (7, 0, _EBX, 3, 0),
        "bmi2": (7, 0, _EBX, 8, 0),
        "lzcnt": (0x80000001, 0, _ECX, 5, 0),
        "avxvnni": (7, 1, _EAX, 4, _YMM),
        "avx512f": (7, 0, _EBX, 16, _ZMM),
        "avx512vl": (7, 0, _EBX, 31, _ZMM),
        "avx512bw": (7, 0, _EBX, 30, _ZMM),
        "avx512dq": (7, 0, _EBX, 17, _ZMM),
        "avx512vnni": (7, 0, _ECX, 11, _ZMM),
        "avx512bf16": (7, 1, _EAX, 5, _ZMM),
        "avx512vbmi": (7, 0, _ECX, 1, _ZMM),
    },
    # The word and bit of the auxiliary vector.
    "aarch64": {
        "neon": (_AT_HWCAP, 1),
        "lse": (_AT_HWCAP, 8),
        "fullfp16": (_AT_HWCAP, 10),
        "dotprod": (_AT_HWCAP, 20),
        "i8mm": (_AT_HWCAP2, 13),
        "bf16": (_AT_HWCAP2, 14),
    },
}
"""Where a machine reports each feature, by LLVM's names."""

_CPUID = bytes.fromhex(
    "53"  # push %rbx
    "4989d0 89f8 89f1"  # mov %rdx,%r8; mov %edi,%eax; mov %esi,%ecx
    "0fa2"  # cpuid
    "418900 41895804 41894808"  # mov %eax,(%r8); mov %ebx,4(%r8); mov %ecx,8(%r8)
    "5b c3"  # pop %rbx; ret
)
_XGETBV = bytes.fromhex("31c9 0f01d0 c3")  # xor %ecx,%ecx; xgetbv; ret
_OSXSAVE_BIT = 27
_EXTENDED_LEAVES = 0x80000000


def aarch64_features() -> frozenset[str]:
    # The kernel's capability words are the authority on AArch64, and emulators fill them in too.
    getauxval = ctypes.CFUNCTYPE(ctypes.c_ulong, ctypes.c_ulong)(("getauxval", ctypes.CDLL(None)))
    places = FEATURE_PLACES["aarch64"]
    return frozenset(name for name, (word, bit) in places.items() if getauxval(word) >> bit & 1)


def x86_features() -> frozenset[str]:
    """Executes CPUID, because under an emulator /proc/cpuinfo describes the wrong processor."""
    places = FEATURE_PLACES["x86_64"]
    leaves = {leaf: cpuid(*leaf) for leaf in {place[:2] for place in places.values()}}
    saved = 0  # Wide registers are of no use unless the kernel saves them.
    if leaves[1, 0][_ECX] >> _OSXSAVE_BIT & 1:
        with _function(_XGETBV) as xgetbv:
            saved = xgetbv(0, 0, None)
    return frozenset(
        name
        for name, (leaf, subleaf, register, bit, state) in places.items()
        if leaves[leaf, subleaf][register] >> bit & 1 and saved & state == state
    )


def cpuid(leaf: int, subleaf: int = 0) -> tuple[int, ...]:
    """Returns EAX, EBX and ECX, which are zeros for a leaf that the processor does not have."""
    registers = (ctypes.c_uint32 * 3)()
    with _function(_CPUID) as ask:
        ask(leaf & _EXTENDED_LEAVES, 0, registers)
        if registers[_EAX] < leaf:
            return 0, 0, 0
        ask(leaf, subleaf, registers)
    return tuple(registers)


@contextmanager
def _function(code: bytes) -> Iterator[Callable[[int, int, object], int]]:
    address, size = map_pages(mmap.PAGESIZE)
    try:
        ctypes.memmove(address, code, len(code))
        make_executable(address, size)
        word = ctypes.c_uint32
        yield ctypes.CFUNCTYPE(word, word, word, ctypes.c_void_p)(address)
    finally:
        unmap_pages(address, size)

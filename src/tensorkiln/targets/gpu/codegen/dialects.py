"""Holds all that differs between OpenCL C and CUDA C, mostly as macros, so one printer serves."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files

VECTOR_BYTES = 16
"""Of the widest load."""
VECTOR = 4
"""The float32 elements in that."""

_TYPES = """\
typedef short i16; typedef int i32;
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32;
#define TK_FAIL(check, a, b, c, d) \\
  if (TK_CLAIM((TK_GLOBAL i32 *)status, (i32)(check)) == 0) \\
    { status[1] = a; status[2] = b; status[3] = c; status[4] = d; }
"""


@dataclass(frozen=True)
class Dialect:
    file: str
    pointer_bytes: int
    """What a pointer takes of a kernel's parameters."""
    may_lack_float64: bool = False
    closes_branches: bool = False
    """Whether a body that has a barrier, and that a block may skip, must end with another."""
    has_dynamic_shared: bool = False

    @cached_property
    def prelude(self) -> str:
        """Gives what precedes the kernels. It is guarded, so that many sources can be joined."""
        text = files(__package__).joinpath(self.file).read_text()
        return f"#ifndef TK_KERNEL\n{_TYPES}{text}#endif\n"


DIALECTS = {
    "opencl": Dialect("opencl_prelude.cl", 16, may_lack_float64=True, closes_branches=True),
    "cuda": Dialect("cuda_prelude.h", 8, has_dynamic_shared=True),
}

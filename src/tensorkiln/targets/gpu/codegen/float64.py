"""Defines the type `f64` and its functions, through which kernels do all their work in float64.

Many OpenCL devices have no float64, and operators need it even where the model has none: for the
coordinates of a resize, say. So OpenCL source also carries those functions in integer arithmetic,
and the driver chooses between the two when it compiles the source.
"""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files

from tensorkiln.ir.scalar_ops import LIBM_FUNCTIONS
from tensorkiln.runtime.devices.driver import NATIVE_FLOAT64
from tensorkiln.targets.gpu.codegen.arithmetic import FUNCTIONS, INFIX

_BINARY = "add", "sub", "mul", "div", "eq", "lt", "le"
_MACROS = {
    "of_bits(a)": "TK_AS_DOUBLE(a)",
    "bits(a)": "TK_DOUBLE_BITS(a)",
    **{f"of_{kind}(a)": "((f64)(a))" for kind in ("int", "uint", "float")},
    **{f"to_{kind}(a)": "(a)" for kind in ("int", "uint", "float")},
    "neg(a)": "(-(a))",
    **{f"{op}(a, b)": f"((a) {INFIX[op]} (b))" for op in _BINARY},
    **FUNCTIONS,
    **{op: op for op in ("fma", "floor", "ceil", "trunc", "sqrt", "pow", "erfc", *LIBM_FUNCTIONS)},
}
_NATIVE = f"typedef {NATIVE_FLOAT64} f64;\n" + "".join(
    f"#define f64_{head} {body}\n" for head, body in _MACROS.items()
)


def float64_prelude(kernels: str, is_optional: bool) -> str:
    """Returns what must come before the kernels. `is_optional` says that a device may lack it."""
    if not re.search(r"\bf64\b|\bf64_", kernels):
        return ""
    if not is_optional:
        return f"#define {NATIVE_FLOAT64} double\n{_NATIVE}"
    either = f"#ifdef {NATIVE_FLOAT64}\n{_NATIVE}#else\n{_software()}#endif\n"
    return f"#ifndef TK_HAS_F64\n#define TK_HAS_F64\n{either}#endif\n"


@cache
def _software() -> str:
    return files(__package__).joinpath("soft_float64.cl").read_text()

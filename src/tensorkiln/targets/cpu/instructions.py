"""Declares the dot-product instructions of CPUs. None of them saturates."""

from collections.abc import Callable

from tensorkiln.base.dtypes import INT8, INT16, INT32, UINT8, DType
from tensorkiln.codegen.llvm.dot_products import DotProduct
from tensorkiln.ir.instructions import sum_of_products
from tensorkiln.ir.tensor import Tensor

_VNNI = "avx512vnni", "avxvnni"
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}


def _dot(left: DType, right: DType, terms: int) -> Callable[..., Tensor]:
    return lambda lanes=4: sum_of_products(left, right, INT32, 1, lanes, terms)


DOT_PRODUCTS = (
    DotProduct(
        "vpdpbusd",
        meaning=_dot(UINT8, INT8, 4),
        features=_VNNI,
        intrinsic=lambda lanes: f"llvm.x86.avx512.vpdpbusd.{32 * lanes}",
    ),
    DotProduct(
        "sdot",
        meaning=_dot(INT8, INT8, 4),
        features=("dotprod",),
        intrinsic=lambda lanes: f"llvm.aarch64.neon.sdot.v{lanes}i32.v{4 * lanes}i8",
    ),
    DotProduct(
        "vpdpwssd",
        meaning=_dot(INT16, INT16, 2),
        features=_VNNI,
        intrinsic=lambda lanes: f"llvm.x86.avx512.vpdpwssd.{32 * lanes}",
    ),
    DotProduct(
        "vpmaddwd",
        meaning=_dot(INT16, INT16, 2),
        features=("avx512bw", "avx2", "sse2"),
        intrinsic=lambda lanes: f"llvm.x86.{_PMADDWD[lanes]}",
        accumulates=False,
    ),
)
"""The fastest come first."""

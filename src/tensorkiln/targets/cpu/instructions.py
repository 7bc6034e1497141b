"""Declares the dot-product instructions of CPUs. None of them saturates."""

from collections.abc import Callable

from tensorkiln.base.dtypes import INT8, INT16, INT32, UINT8, DType
from tensorkiln.codegen.llvm.dot_products import DotProduct, NibbleProduct
from tensorkiln.ir.expr import Expr, cast
from tensorkiln.ir.instructions import sum_of_products
from tensorkiln.ir.tensor import Indices, Tensor, reduce

_VNNI = "avx512vnni", "avxvnni"
_PMADDWD = {4: "sse2.pmadd.wd", 8: "avx2.pmadd.wd", 16: "avx512.pmaddw.d.512"}
_PMADDUBSW = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}


def _dot(left: DType, right: DType, terms: int) -> Callable[..., Tensor]:
    return lambda lanes=4: sum_of_products(left, right, INT32, 1, lanes, terms)


def low_nibble(code: Expr) -> Expr:
    return cast(code & 15, INT32)


def _nibble_dot(lanes: int = 4) -> Tensor:
    """Sums 32 terms. Each half of a lane gets 16 of at most 15 * 128, which fit in 16 bits."""
    codes, row = Tensor("codes", (8, lanes, 4), UINT8), Tensor("row", (32,), INT8)

    def term(i: Indices, k: Indices) -> Expr:
        return low_nibble(codes[k[0] // 4, i[1], k[0] % 4]) * cast(row[k], INT32)

    return reduce("sums", (1, lanes), (32,), term, axes="row column", reduce_axes="k")


NIBBLE_PRODUCT = NibbleProduct(
    "vpmaddubsw",
    meaning=_nibble_dot,
    features=("avx512bw", "avx2", "ssse3"),
    intrinsic=lambda lanes: f"llvm.x86.{_PMADDUBSW[lanes]}",
    widening=lambda lanes: f"llvm.x86.{_PMADDWD[lanes]}",
)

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
"""Those that take any values of their types. The fastest come first."""

INSTRUCTIONS = (*DOT_PRODUCTS, NIBBLE_PRODUCT)

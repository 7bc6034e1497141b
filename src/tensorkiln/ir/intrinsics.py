"""Instructions that do the work of a small loop nest. `tensorise` matches loops against them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from tensorkiln.base.cpu import Cpu
from tensorkiln.base.dtypes import INT8, INT16, INT32, UINT8, DType
from tensorkiln.ir.expr import Call, Expr, Load
from tensorkiln.ir.loops import LoopKind
from tensorkiln.ir.tensor import Reducer


@dataclass(frozen=True, kw_only=True)
class TensorInstruction(LoopKind):
    """The kind of the outermost loop of a nest that an accelerator carries out whole."""

    accepts: Callable[[Expr, Reducer | None], bool]
    """From a stage's value and its reducer."""
    does: str


@dataclass(frozen=True, kw_only=True)
class DotProduct(LoopKind):
    """The kind of the inner loop of::

        for lane in vectorised(n):
            for j in range(group):
                sums[lane] += int32(left[j]) * int32(right[lane][j])

    Nothing saturates. Both operands lie in memory as they are indexed here.
    """

    left: DType
    right: DType
    features: tuple[str, ...]
    """A CPU has it at its full vector width if it has one of these, and no wider vectors."""

    @property
    def group(self) -> int:
        return INT32.size // self.left.size

    def operands_of(self, term: Expr) -> tuple[Load, Load] | None:
        """The left and right loads, if this is the instruction's term."""
        if not isinstance(term, Call) or (term.op, term.dtype) != ("mul", INT32):
            return None
        casts = (x for x in term.operands if isinstance(x, Call) and x.op == "cast")
        loads = [x.operands[0] for x in casts if isinstance(x.operands[0], Load)]
        return (loads[0], loads[1]) if [x.dtype for x in loads] == [self.left, self.right] else None

    def runs_on(self, cpu: Cpu) -> bool:
        offered = {"sse2"} if (cpu.architecture, cpu.vector_bytes) == ("x86_64", 16) else set()
        offered.update(f for f in cpu.features if cpu.vector_bytes < 64 or f.startswith("avx512"))
        return not offered.isdisjoint(self.features)


def _dot(name: str, left: DType, right: DType, *features: str) -> DotProduct:
    return DotProduct(name, within_lanes=True, left=left, right=right, features=features)


DOT_PRODUCTS = {
    dot.name: dot
    for dot in (
        _dot("vpdpbusd", UINT8, INT8, "avx512vnni", "avxvnni"),
        _dot("sdot", INT8, INT8, "dotprod"),
        _dot("vpdpwssd", INT16, INT16, "avx512vnni", "avxvnni"),
        _dot("vpmaddwd", INT16, INT16, "avx512bw", "avx2", "sse2"),
    )
}
"""Fastest first."""

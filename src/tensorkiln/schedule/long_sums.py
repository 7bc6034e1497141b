"""Lowers a long float32 sum in blocks, so that its error does not grow with its length.

After each block of terms, the accumulators are added to running totals, and start the next block
with what that addition rounded away. This belongs to lowering and not to a schedule, so that it
holds on every target and for every stored trace.
"""

from __future__ import annotations

from dataclasses import dataclass

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.ir.bounds import ceiling
from tensorkiln.ir.expr import Call, const, local, nonnegative
from tensorkiln.ir.index import Index, ceil_div, high, minimum, product, variable
from tensorkiln.ir.loops import (
    LOCAL,
    SCRATCH,
    Allocate,
    Block,
    For,
    If,
    Let,
    Statement,
    Storage,
    Store,
    block,
    branch,
    map_children,
    map_terms,
    statements_in,
)
from tensorkiln.ir.node import Substitution
from tensorkiln.ir.summation import BLOCK_TERMS, rounding_error
from tensorkiln.ir.tensor import SUM, SUM_OF_BLOCKS, Indices, Tensor
from tensorkiln.schedule.domain import Domain
from tensorkiln.schedule.partitioning import MIDDLE_MARK
from tensorkiln.schedule.state import Nest

_PRODUCT_BLOCK_TERMS = 256
LONGEST_PLAIN_PRODUCT = 8192
"""A plain sum waits for memory, so its blocks are free. A product is bound by arithmetic, and pays
about 2% for its longer blocks, which is more than the layers of ordinary networks would gain."""
_FEW_ACCUMULATORS, _LONGEST_WITH_FEW = 4, 2048
"""A thread with so few waits for each step anyway, and has registers to spare for their totals."""


@dataclass(frozen=True)
class LongSum:
    """Lowers one stage's sum, from the point at which its accumulators start."""

    sums: Tensor
    totals: Tensor
    periods: dict[str, int]
    """For each reduction loop that is cut, the iterations in a block."""

    @classmethod
    def of(cls, nest: Nest, domain: Domain) -> LongSum | None:
        """Plans the blocks of a float32 sum that may be long. Returns None for any other stage."""
        sums = nest.outputs[0]
        if nest.reducer not in (SUM, SUM_OF_BLOCKS) or sums.dtype is not FLOAT32:
            return None
        most = _block_terms(nest, domain)
        periods, terms = {}, 1
        for loop, stand_in in reversed(domain.pending.items()):
            if most and loop in nest.reduce_loops:
                count = max(ceiling(stand_in.extent), 1)
                if nest.kind(loop).sequential and count > 1 and terms * count > most:
                    periods[loop] = _period(stand_in.extent, max(most // terms, 1))
                terms *= count
        totals = Tensor(f"{sums.name}_totals", sums.shape, sums.dtype)
        return cls(sums, totals, periods) if periods else None

    def start(self, at: Indices) -> Statement:
        return Store(self.totals, at, const(0, FLOAT32))

    def carry(self, at: Indices) -> Statement:
        rounded, total, term = (
            local(f"{self.totals.name}'", FLOAT32),
            self.totals[at],
            self.sums[at],
        )
        return block(
            [
                Let(rounded, total + term),
                Store(self.sums, at, rounding_error(total, term, rounded)),
                Store(self.totals, at, rounded),
            ]
        )

    def finish(self, at: Indices) -> Statement:
        return Store(self.sums, at, self.totals[at] + self.sums[at])

    def allocate(self, nest: Nest, held: Storage, body: Statement) -> Allocate:
        size = held.size * FLOAT32.size
        is_divided = (isinstance(x, For) and x.kind.cooperative for x in statements_in(body))
        if nest.scope.is_by_thread or any(is_divided):
            scope = nest.scope  # Threads then divide the totals as they do the accumulators.
        else:
            scope = LOCAL if isinstance(size, int) and size <= (LOCAL.max_bytes or 0) else SCRATCH
        return Allocate(self.totals, held, scope, body)

    def in_blocks(self, statement: Statement, loop: str, carry: Statement) -> Statement:
        """Cuts the lowered `loop`, or its middle if it was partitioned, into blocks."""
        if isinstance(statement, Block | If):
            return map_children(statement, lambda part: self.in_blocks(part, loop, carry))
        if not isinstance(statement, For) or statement.var.name.removesuffix(MIDDLE_MARK) != loop:
            return statement
        period, var = self.periods[loop], statement.var
        number = variable(f"{loop}.block", ceil_div(statement.extent, period))
        first = number.value * period
        within = variable(var.name, minimum(statement.extent - first, period))
        body = map_terms(statement.body, Substitution({var: first + within.value}))
        inner = For(within, within.extent, body, statement.kind)
        steps = [branch(nonnegative(number.value - 1), carry), inner]
        return For(number, number.extent, block(steps))


def is_plain_sum(nest: Nest) -> bool:
    """Says whether a stage is a float32 sum whose terms are not those of a product."""
    if nest.reducer is not SUM or nest.outputs[0].dtype is not FLOAT32:
        return False
    (term,) = nest.values
    return not isinstance(term, Call) or term.op != "mul" or len(set(term.operands)) == 1


def _block_terms(nest: Nest, domain: Domain) -> int | None:
    if nest.reducer is SUM_OF_BLOCKS:
        return 1
    if is_plain_sum(nest):
        return BLOCK_TERMS
    length = product(axis.extent for axis in (*nest.reduce_axes, *nest.part_axes))
    accumulators = product(
        ceiling(stand_in.extent)
        for loop, stand_in in domain.pending.items()
        if loop not in nest.reduce_loops and not nest.kind(loop).cooperative
    )
    longest = LONGEST_PLAIN_PRODUCT if high(accumulators) > _FEW_ACCUMULATORS else _LONGEST_WITH_FEW
    return _PRODUCT_BLOCK_TERMS if ceiling(length) > longest else None


def _period(extent: Index, most: int) -> int:
    """Returns a block length of at most `most`, preferring one that makes every block whole."""
    return next((size for size in range(most, most // 2, -1) if extent % size == 0), most)

"""Defines operators that give a stored constant its values, in whichever kernel reads it.

They are views, so each reader repeats them and the decoded tensor is never stored.
"""

from __future__ import annotations

from typing import Any

from tensorkiln.base.dtypes import DType
from tensorkiln.graph.operator import Kind, operator, operators
from tensorkiln.ir.index import Shape, ravel
from tensorkiln.ir.sub_byte import code_in_byte
from tensorkiln.ir.tensor import Tensor, compute


@operator(Kind.VIEW)
def unpack(packed: Tensor, *, dtype: DType, shape: Shape) -> Tensor:
    """Reads elements of 2 or 4 bits from a row of bytes, the lowest bits first."""
    return compute(
        "unpack", shape, lambda i: code_in_byte(packed.__getitem__, ravel(i, shape), dtype)
    )


@operator(Kind.VIEW)
def decode(*operands: Tensor, by: str, **attributes: Any) -> Any:
    """Applies the operator named `by` to constants, where folding it would make them larger."""
    return operators()[by].compute(*operands, **attributes)

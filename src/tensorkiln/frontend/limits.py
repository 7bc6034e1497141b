"""Limits what a model may ask for, well above what real ones need, and refuses more at once."""

from __future__ import annotations

import math

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import UnsupportedError
from tensorkiln.ir.index import Shape

OLDEST_OPSET = 7
"""In an older model, only the operators that were still the same in this opset are accepted."""
OLDER_OPERATORS = ("Reshape",)
"""And these, whose earlier forms are the only others that ONNX Runtime runs."""
MAX_NESTING = 64
"""Function calls within function calls."""
MAX_SUBGRAPH_NESTING = 16
"""Subgraphs within subgraphs, as of If, Loop and Scan."""
MAX_UNROLLED_ITERATIONS = 1024
"""Of a Loop that has to be written out, because it changes the rank or kind of a value."""
MAX_EXPANDED_NODES = 1_000_000
"""Nodes that come from calls to the model's own functions."""
MAX_RANK = 24
MAX_TENSOR_BYTES = 1 << 40
MAX_WINDOW = (1 << 31) - 1
"""A window's size, stride, dilation or padding along one axis."""


def check_subgraph_nesting(depth: int) -> None:
    if depth > MAX_SUBGRAPH_NESTING:
        raise UnsupportedError(f"subgraphs nest past the limit of {MAX_SUBGRAPH_NESTING} levels")


def check_rank(rank: int) -> None:
    if rank > MAX_RANK:
        raise UnsupportedError(f"a tensor of rank {rank} is past the limit of {MAX_RANK}")


def check_size(shape: Shape, dtype: DType) -> None:
    """Refuses a tensor whose rank or bytes are past the limits.

    Zeros count as ones: an empty tensor's strides have to be addressable too.
    """
    check_rank(len(shape))
    if math.prod(max(n, 1) for n in shape if isinstance(n, int)) * dtype.size > MAX_TENSOR_BYTES:
        raise UnsupportedError(
            f"a tensor of type {dtype}{list(shape)} is past the limit of {MAX_TENSOR_BYTES} bytes"
        )

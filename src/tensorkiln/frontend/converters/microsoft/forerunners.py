"""Converts operators that ONNX Runtime had before the standard, and older exports still use."""

from __future__ import annotations

from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.converters.creation import range_, trilu
from tensorkiln.frontend.converters.gather import gather_nd
from tensorkiln.frontend.converters.microsoft.common import microsoft
from tensorkiln.frontend.converters.reshaping import unsqueeze
from tensorkiln.frontend.converters.sampling import grid_sample
from tensorkiln.graph.ir import Value

AS_STANDARD = [
    microsoft("ExpandDims")(unsqueeze),
    microsoft("GatherND")(gather_nd),
    microsoft("GridSample")(grid_sample),
    microsoft("Trilu")(trilu),
]


@microsoft("Range")
def range_by_ones(b: OnnxBuilder, start: Value, limit: Value, delta: Value | None = None) -> Value:
    return range_(b, start, limit, delta or b.constant(1, start.dtype))

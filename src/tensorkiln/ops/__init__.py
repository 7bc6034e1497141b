"""Defines the graph operators, each once and for no target."""

MODULES = (
    "appending", "blocks", "channels", "creation", "cumulative", "decoding", "determinant",
    "elementwise", "extremum", "gather", "host", "matmul", "movement", "narrowing",
    "normalisation", "packed", "quantised", "random", "reduction", "regions", "resize", "rounding",
    "sampling", "scatter", "selection", "signal", "sorting", "spreading", "window",
)  # fmt: skip
"""Those whose operators are in the table that `graph.operator.operators` builds."""

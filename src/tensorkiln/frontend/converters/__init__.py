"""Holds the converters, a module for each family of operators."""

MODULES = (
    "activation", "arithmetic", "attention", "branch", "casting", "creation", "cumulative",
    "einsum", "gather", "legacy", "loop", "loss", "matmul", "microsoft.activation",
    "microsoft.attention", "microsoft.blocked", "microsoft.common", "microsoft.forerunners",
    "microsoft.grouped_attention", "microsoft.layers", "microsoft.low_bit",
    "microsoft.normalisation", "microsoft.quantised", "microsoft.rotary", "normalisation", "packed",
    "power", "quantised", "random", "recurrent", "reduction", "reshaping", "resize", "sampling",
    "scan_loop", "scatter", "selection", "sequence", "signal", "slicing", "transposed", "window",
)  # fmt: skip
"""Those whose converters are in the table that `frontend.registry.converters` builds."""

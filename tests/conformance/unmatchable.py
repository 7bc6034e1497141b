"""The cases whose expected values no correct engine can be held to, each with its reason."""

from fnmatch import fnmatchcase

_CANCELS = (
    "The graph spells out log(1 + tiny), whose sum rounds to 1 in its own type, but the expected "
    "values are those of log1p(tiny). onnx.reference fails it too."
)
_RANDOM = "The expected values are one draw from NumPy's generator."
_NOISE = (
    "Where the exact result is 0, the expected value is NumPy's own rounding error of 1.9e-7, "
    "which is more than the case allows. ONNX Runtime fails it too."
)
_REASONS = {
    "attention_4d_causal_fp16_expanded": (
        "The expected values carry the roundings inside NumPy's float16 softmax, and the case "
        "allows about one unit in the last place. With each node rounded once, 2 of 192 elements "
        "are two units off, though the largest error against exact arithmetic is the smaller."
    ),
    "bernoulli*": _RANDOM,
    "training_dropout": _RANDOM,
    "training_dropout_default*": _RANDOM,
    "training_dropout_mask": _RANDOM,
    "dft_inverse": _NOISE,
    "dft_inverse_opset19": _NOISE,
    "logsoftmax_small_log_probability_float[36]?_*_expanded": _CANCELS,
    "logsoftmax_small_log_probability_float[36]?_*_expanded_ver18": _CANCELS,
    "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
        "The node has no pads, yet the expected averages count as padding what the last window "
        "overhangs. The standard divides by the elements and the pads, and so does ONNX Runtime."
    ),
}


def why_unmatchable(name: str) -> str | None:
    return next((why for pattern, why in _REASONS.items() if fnmatchcase(name, pattern)), None)


def is_drawn(name: str) -> bool:
    """Such a case can match by chance, so only its types and shapes say anything."""
    return why_unmatchable(name) == _RANDOM

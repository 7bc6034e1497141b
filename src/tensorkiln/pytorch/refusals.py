"""Refuses the calls that torch's exporter accepts, but turns into something else."""

from collections.abc import Mapping
from typing import Any

import torch

from tensorkiln.base.errors import UnsupportedError

_CHANCES = ("p", "dropout", "dropout_p")
_SCALES = ("scales", "scales_d", "scales_h", "scales_w")


def check_call(node: torch.fx.Node) -> None:
    if reason := _objection(node):
        raise UnsupportedError(f"{node.target} {reason}")


def _objection(node: torch.fx.Node) -> str | None:
    schema = node.target._schema
    name = schema.name.removeprefix("aten::").strip("_")
    given = {x.name: x.default_value for x in schema.arguments} | dict(node.kwargs)
    given |= {x.name: value for x, value in zip(schema.arguments, node.args, strict=False)}
    if torch.Tag.nondeterministic_seeded in node.target.tags and _draws(given):
        return (
            "draws random numbers, and Tensorkiln cannot follow torch's generator. "
            "Call eval() on the module, or draw them outside it and pass them in."
        )
    if name.startswith("as_strided") and not _fills_its_storage(node.args[0].meta["val"]):
        return (
            "depends on how a view lies in memory, which ONNX does not keep. "
            "Apply it to a contiguous clone."
        )
    if given.get("divisor_override") is not None:
        return "is exported without its divisor_override. Scale the plain average instead."
    if name == "scatter_reduce" and given["reduce"] == "mean":
        return "is exported wrongly for a mean. Divide a sum by a count instead."
    if name.startswith("upsample") and name.endswith("_aa") and given.get("align_corners"):
        return "is exported wrongly with both antialias and align_corners."
    if name.startswith("upsample") and _loses_its_scale(node, name, given):
        return (
            "is exported wrongly for a scale factor that gives no whole size. "
            "Give the size instead, or recompute_scale_factor=True."
        )
    return None


def _draws(given: Mapping[str, Any]) -> bool:
    is_evaluating = given.get("train") is False or given.get("training") is False
    return not is_evaluating and not any(given.get(name) == 0 for name in _CHANCES)


def _fills_its_storage(tensor: torch.Tensor) -> bool:
    size = tensor.numel() * tensor.itemsize
    return bool(tensor.is_contiguous() and tensor.untyped_storage().nbytes() == size)


def _loses_its_scale(node: torch.fx.Node, name: str, given: Mapping[str, Any]) -> bool:
    """Says whether one of torch and ONNX would sample by the scales, and the other by the sizes."""
    if given.get("align_corners"):
        return False
    scales = given.get("scale_factors") or [given[key] for key in _SCALES if key in given]
    is_exported_by_scales = "nearest" in name or (
        "scale_factors" in given and not name.endswith("_aa")
    )
    before, after = (x.meta["val"].shape[2:] for x in (node.args[0], node))
    # torch copies an axis whose size stays the same, whatever its scale.
    return any(
        scale is not None
        and not float(scale).is_integer()
        and (size == scaled if is_exported_by_scales else size * scale != scaled)
        for scale, size, scaled in zip(scales, before, after, strict=False)
    )

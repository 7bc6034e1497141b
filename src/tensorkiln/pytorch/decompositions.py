"""Decides which of torch's operators are spelled out in others before export, and which not."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch._export.utils import _special_op_to_preserve_cia
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.nn import functional

_aten = torch.ops.aten
_RESIZES = (
    "nearest1d",
    "nearest2d",
    "nearest3d",
    "linear1d",
    "bilinear2d",
    "bicubic2d",
    "trilinear3d",
)


def resizes_kept_whole() -> AbstractContextManager[None]:
    """Stops AOTAutograd from turning interpolation into gathers, so that it becomes Resize."""
    operators = (getattr(_aten, f"upsample_{name}").vec for name in _RESIZES)
    kept: AbstractContextManager[None] = _override_composite_implicit_decomp(
        dict.fromkeys(operators, _special_op_to_preserve_cia)
    )
    return kept


def is_odd_attention(*operands: Tensor) -> bool:
    """Says whether a query, a key and a value have shapes that ONNX's Attention does not take."""
    return any(x.dim() != 4 for x in operands[:3])


def _attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, *rest: Any, **options: Any
) -> Any:
    if not is_odd_attention(q, k, v):
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(q.dtype)
    return _aten._scaled_dot_product_attention_math(q, k, v, attn_mask, *rest, **options)[0]


def _multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes the kernel that `nn.MultiheadAttention` calls when it needs no gradients."""
    q, k, v = (
        functional.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    )
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        is_padding = mask_type == 1
        scores = scores.masked_fill((mask[:, None, None] if is_padding else mask) != 0, -torch.inf)
    weights = scores.softmax(-1)
    y = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, None
    return y, weights.mean(1) if average_attn_weights else weights


def _encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    uses_gelu: bool,
    is_norm_first: bool,
    epsilon: float,
    *rest: Any,
) -> Tensor:
    """Computes the kernel that `nn.TransformerEncoderLayer` calls when it needs no gradients."""
    norms, up, down = (rest[0:2], rest[2:4]), rest[4:6], rest[6:8]
    mask, mask_type = (*rest[8:], None, None)[:2]

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _multi_head_attention(x, x, x, width, heads, *weights, mask, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activate = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activate(functional.linear(x, *up)), *down)

    for block, (scale, shift) in zip((attend, feed_forward), norms, strict=True):
        if is_norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


def _strided_scatter(
    x: Tensor, part: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None = None
) -> Tensor:
    """Writes into a contiguous tensor, as torch does for inputs that overlap."""
    positions = torch.full((), offset or 0)
    for extent, step in zip(size, stride, strict=True):
        positions = positions[..., None] + torch.arange(extent) * step
    return x.flatten().index_put((positions.flatten(),), part.flatten()).view(x.shape)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    _aten.scaled_dot_product_attention.default: _attention,
    _aten._native_multi_head_attention.default: _multi_head_attention,
    _aten._transformer_encoder_layer_fwd.default: _encoder_layer,
    _aten.as_strided_scatter.default: _strided_scatter,
    **get_decompositions(
        [
            _aten._native_batch_norm_legit_functional,  # Exported as if it were not training.
        ]
    ),
}

"""Offloads convolutions to cuDNN, with a bias, a residual and a ReLU."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.graph.pattern import anything, op
from tensorkiln.ir.layout import Layout
from tensorkiln.offload.interface import Backend, Code, Match, Region, Tensor
from tensorkiln.offload.nvidia.convolution import convolution_code
from tensorkiln.offload.nvidia.layers import (
    ADVICE,
    CUBLAS_LT,
    Epilogue,
    epilogue_of,
    maybe_widened,
    stored,
    with_epilogue,
)
from tensorkiln.runtime.manifest import SharedLibrary

_OPERAND = maybe_widened(anything())


class Cudnn(Backend):
    device = "cuda"
    merges = False
    patterns = {"convolution": with_epilogue(op("conv", _OPERAND, _OPERAND))}  # noqa: RUF012

    def decline(self, match: Match) -> str | None:
        """Accepts what cuDNN's precompiled engines take, so that a GPU is sure to have one."""
        anchor, epilogue = match.named["anchor"], epilogue_of(match, 1)
        if isinstance(epilogue, str):
            return epilogue
        if len(anchor.shape) > 5:
            return "it has over 3 spatial axes"
        if min(anchor.attributes["before"] + anchor.attributes["after"]) < 0:
            return "its padding is negative"
        if (dtype := stored(anchor.operands[0]).dtype) != match.result.dtype:
            return f"a convolution of {dtype} has a result of that type only"
        if epilogue.scale != 1:
            return "it fuses no scale"
        if residual := epilogue.residual:
            if not epilogue.bias:
                return "it fuses a residual only together with a bias"
            if residual.shape != anchor.shape:
                return "the residual has fewer axes than the result"
        return None

    def layouts(self, match: Match, tensor: Tensor) -> Sequence[str]:
        """Puts channels last first: cuDNN transposes anything else for its tensor cores."""
        anchor, epilogue, rank = match.named["anchor"], _accepted(match), len(tensor.shape)
        image, weights = map(stored, anchor.operands)
        if tensor not in (image, weights, epilogue.residual, match.result):
            return super().layouts(match, tensor)
        # The residual and the result must agree, and each is given its layout alone.
        is_tied = epilogue.residual and tensor in (epilogue.residual, match.result)
        if tensor == weights or is_tied:
            return [str(Layout.channels_last(rank))]
        return [str(Layout.channels_last(rank)), str(Layout.plain(rank))]

    def generate(self, region: Region) -> Code:
        (match,) = region.matches
        return convolution_code(region, match.named["anchor"], _accepted(match), self.target)

    def shared_libraries(self) -> Sequence[SharedLibrary]:
        # It opens its own parts from its folder, and cuBLASLt by name.
        return CUBLAS_LT, SharedLibrary("libcudnn.so.9", ADVICE, distribution="nvidia-cudnn-cu13")


def _accepted(match: Match) -> Epilogue:
    epilogue = epilogue_of(match, 1)
    assert not isinstance(epilogue, str)
    return epilogue

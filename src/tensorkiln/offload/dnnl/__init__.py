"""Offloads float32 convolution, matrix products and pooling to oneDNN, with fused post-ops."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.base.errors import TargetError
from tensorkiln.base.target import Target
from tensorkiln.ir.layout import Layout
from tensorkiln.offload.dnnl import api
from tensorkiln.offload.dnnl.layers import PATTERNS, layer_of
from tensorkiln.offload.dnnl.primitives import region_ir
from tensorkiln.offload.interface import Backend, Code, Match, Region, Tensor
from tensorkiln.runtime.abi import OPENMP
from tensorkiln.runtime.manifest import SharedLibrary


class OneDnn(Backend):
    patterns = PATTERNS

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.cpu.architecture != "x86_64":
            raise TargetError(
                f"oneDNN is offered for x86_64, and the target is {target.cpu.architecture}. "
                "For Arm, install Arm Compute Library and use -libs=acl."
            )

    def decline(self, match: Match) -> str | None:
        layer = layer_of(match)
        return layer if isinstance(layer, str) else None

    def layouts(self, match: Match, tensor: Tensor) -> Sequence[str]:
        rank = len(tensor.shape)
        plain = Layout.plain(rank)
        if tensor.is_constant or rank not in api.CHANNEL_BLOCKED:
            return [str(plain)]
        dense = [Layout.channels_last(rank), plain]
        if match.pattern == "matmul":
            dense.reverse()
        # oneDNN needs zeros where a block is padded, and our kernels leave anything there.
        blocks = [n for n in api.CHANNEL_BLOCKED[rank] if tensor.shape[1] % n == 0]
        return list(map(str, dense + [plain.blocked(1, n) for n in blocks]))

    def generate(self, region: Region) -> Code:
        return Code(
            run="run",
            prepare="prepare",
            release="release",
            llvm_ir=region_ir(region, self.target.cpu),
            errors=api.ERRORS,
        )

    def shared_libraries(self) -> Sequence[SharedLibrary]:
        return (
            SharedLibrary(OPENMP, "Install GNU OpenMP: apt-get install libgomp1."),
            SharedLibrary(
                "libdnnl.so.3",
                "Install oneDNN: pip install 'tensorkiln[dnnl]'.",
                distribution="onednn-cpu-gomp",
            ),
        )

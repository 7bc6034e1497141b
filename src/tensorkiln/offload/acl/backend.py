"""Says what the library is offered, and generates the code that calls it."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tensorkiln.base.errors import TargetError
from tensorkiln.base.target import Target
from tensorkiln.offload import Backend, Code, Match, Pattern, Region, SharedLibrary, Tensor
from tensorkiln.offload.acl import elementwise, pooling, products
from tensorkiln.offload.acl.installation import MULTIARCH, find_installation
from tensorkiln.offload.acl.layers import AclLayer, LayerKind, Unsuitable
from tensorkiln.offload.acl.operands import order_of
from tensorkiln.offload.acl.plan import region_plan, statuses
from tensorkiln.offload.acl.shim import shim_for

_FORMS: dict[str, tuple[Pattern, Callable[[Match], AclLayer]]] = {
    "convolution": (products.CONVOLUTION, products.convolution),
    "dense": (products.DENSE, products.dense),
    "max_pool": (pooling.MAXIMUM, pooling.maximum),
    "average_pool": (pooling.AVERAGE, pooling.average),
    "add": (elementwise.ADD, elementwise.add),
    "reshape": (elementwise.RESHAPE, elementwise.reshape),
}
_FIRST_WITHOUT_PADDING = (20, 11)
_EXEMPT_FROM_PADDING = (LayerKind.CONVOLUTION, LayerKind.DEPTHWISE, LayerKind.RESHAPE)
_VECTOR_BYTES = 16


class ArmComputeLibrary(Backend):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        if target.cpu.architecture != "aarch64":
            raise TargetError(
                f"Arm Compute Library is for aarch64, and the target is {target.cpu.architecture}. "
                f"Add -mtriple={MULTIARCH} and install libarm-compute-dev:arm64, or use "
                "-libs=dnnl, from `pip install 'tensorkiln[dnnl]'`."
            )
        self.patterns = {name: pattern for name, (pattern, _) in _FORMS.items()}
        self._installation = find_installation()
        self._libraries = (*self._installation.shared_libraries(), shim_for(self._installation))

    def decline(self, match: Match) -> str | None:
        try:
            return self._padding_risk(_layer_of(match))
        except Unsuitable as reason:
            return str(reason)

    def layouts(self, match: Match, tensor: Tensor) -> Sequence[str]:
        return [",".join(map(str, order_of(tensor)))]

    def generate(self, region: Region) -> Code:
        layers = [_layer_of(match) for match in region.matches]
        winograd = self.target.to_json().get("winograd", 1) == 1
        return Code(
            prepare="tk_acl_prepare",
            run="tk_acl_run",
            release="tk_acl_release",
            description=region_plan(layers, region.inputs + region.outputs, winograd),
            errors=statuses(layers),
        )

    def shared_libraries(self) -> Sequence[SharedLibrary]:
        return self._libraries

    def _padding_risk(self, layer: AclLayer) -> str | None:
        installation = self._installation
        if installation.version >= _FIRST_WITHOUT_PADDING or layer.kind in _EXEMPT_FROM_PADDING:
            return None
        for operand in layer.operands:
            if operand.row_bytes % _VECTOR_BYTES:
                role = "the result" if operand is layer.output else "an input"
                return (
                    f"release {installation.release} would pad {role}, whose innermost dimension "
                    f"of {operand.row_bytes} bytes is not a multiple of {_VECTOR_BYTES}"
                )
        is_pooling = layer.kind in (LayerKind.MAX_POOL, LayerKind.AVERAGE_POOL)
        if is_pooling and layer.output.shape[2] > layer.input.shape[2]:
            return f"release {installation.release} would pad an input narrower than the result"
        return None


def _layer_of(match: Match) -> AclLayer:
    return _FORMS[match.pattern][1](match)

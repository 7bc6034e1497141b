"""Turns the names in a user's options into tests of a graph's nodes."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import cast

from tensorkiln.base.compile_options import CompileOptions
from tensorkiln.base.errors import TargetError
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import HOST_KIND, KINDS, kind_named
from tensorkiln.frontend.importer import body_of
from tensorkiln.frontend.loading import LoadedModel
from tensorkiln.frontend.node_positions import NodePositions
from tensorkiln.graph.ir import Node
from tensorkiln.strategy.place import DeviceRanges
from tensorkiln.targets.kind import TargetKind, kind_of


def resolve(
    options: CompileOptions, model: LoadedModel, target: Target
) -> tuple[DeviceRanges, Callable[[Node], bool] | None]:
    """Returns the device's ranges, and a test of which layers stay float if the user has said."""
    if not options:
        return DeviceRanges(), None
    if options.graph_pack is not None and kind_of(target).runs_any_kernel:
        accelerators = " or ".join(filter(_is_accelerator, KINDS.built_in))
        raise TargetError(
            f"graph_pack is for the target {accelerators}, and not for {target.kind}."
        )
    if options.annotates and not target.has_device:
        devices = " or ".join(name for name in KINDS.built_in if name != HOST_KIND)
        raise TargetError(f"There is no device to annotate. Name the target {devices}.")
    nodes = NodePositions(body_of(model).nodes)

    def among(positions: Container[int]) -> Callable[[Node], bool]:
        return lambda node: nodes.position_of(node) in positions

    ends, names = (options.annot_start_name, options.annot_end_name), options.float_layers
    ranges = DeviceRanges(
        among(nodes.between(*options.graph_pack)) if options.graph_pack else None,
        among(nodes.through(*ends)) if options.annotates else None,
    )
    if names is None:
        return ranges, None
    return ranges, among({at for name in names for at in nodes.find("float_layers", name)})


def _is_accelerator(name: str) -> bool:
    return not cast(TargetKind, kind_named(name)).runs_any_kernel

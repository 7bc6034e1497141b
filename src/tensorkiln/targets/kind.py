"""Describes a kind of target. The rest of the compiler knows a target only through this record."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence, Set
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, cast

from tensorkiln.base.dtypes import DType
from tensorkiln.base.target import Target
from tensorkiln.base.target_syntax import TargetSyntax, kind_named
from tensorkiln.graph.chain import Chain
from tensorkiln.graph.ir import Graph, Node, TensorType
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import Function
from tensorkiln.runtime.abi import ALIGNMENT
from tensorkiln.schedule import Vocabulary
from tensorkiln.targets.common.kernel import Kernel

if TYPE_CHECKING:
    from tensorkiln.targets.common.algorithm import Algorithm

OperandLayouts: TypeAlias = tuple[tuple[Layout, ...], tuple[Layout, ...]]
"""The layouts of a kernel's inputs, and those of its outputs."""

IS_FLOAT = "it is a float operator"
"""A reason to refuse a node, which calibration data would remove."""


class DeviceMemory(NamedTuple):
    alignment: int = ALIGNMENT
    """Every tensor starts on a multiple of so many bytes."""
    buffer_bytes: int | None = None
    """The largest allocation, if something other than the size of the memory limits that."""


class TargetKind(TargetSyntax, ABC):
    """Holds a kind's options, algorithms and emitter, and says which nodes it accepts."""

    algorithms: Sequence[Algorithm]
    """Their names are stored in tuning records, and must differ from those of the host's."""
    vocabulary = Vocabulary()

    runs_any_kernel = True
    """Whether it runs whatever fusion makes of the nodes that it accepts, in any layouts.

    If not, it is an accelerator. That is offered whole layers, and the host keeps the rest.
    """
    needs_fixed_shapes = False
    """If so, a model with open shapes is compiled for those of its calibration data."""
    view_alignment: int | None = None
    """If set, an operand may have pitches, and may start at any multiple of so many bytes.

    Otherwise its kernels get dense operands that are as aligned as buffers are.
    """
    tolerated_refusals: Collection[str] = ()
    """The refusals that only some designs give. A model that one keeps off the device compiles."""

    @abstractmethod
    def emit(self, function: Function, target: Target, listings: bool) -> Kernel:
        """Compiles the loops of one kernel. It raises `ScheduleError` for those that it cannot."""

    def toolchain(self, target: Target) -> str:
        """Names, for the cache, the versions of outside tools. It raises if one is missing."""
        return ""

    def device_support(self, target: Target) -> str | None:
        """Returns LLVM IR with which a package drives its device, or None if the runtime does.

        It defines the functions that `runtime/abi.py` asks of such a package.
        """
        return None

    def memory(self, target: Target) -> DeviceMemory:
        return DeviceMemory()

    def vector_lanes(self, dtype: DType, target: Target) -> int:
        """Returns the block of channels that the graph tuner tries in layouts."""
        return 1

    def lower_precision(self, graph: Graph, target: Target) -> Graph:
        """Changes the graph as the model and `-precision` allow. Its algorithms may do more."""
        return graph

    def for_half_model(self, graph: Graph, target: Target, wide: Set[str]) -> Graph:
        """Rounds what a 16-bit model would round itself, where its device gains by that.

        The model computes the nodes with a source in `wide` in a wider type.
        """
        return graph

    def legalise(self, graph: Graph, target: Target) -> Graph:
        """Respells what the device would refuse, with the same results, before it is placed."""
        return graph

    def refuse_node(self, node: Node, target: Target) -> str | None:
        """Says why the device cannot run a node, or returns None if it can."""
        return None

    def refuse_layer(self, members: Sequence[Node], target: Target) -> str | None:
        """Says why an accelerator cannot run these nodes, which it accepts singly, as a kernel."""
        return None

    def layer_layouts(self, workload: Workload, target: Target) -> OperandLayouts:
        """Returns the layouts in which an accelerator needs the operands of a layer."""
        expression = workload.reference
        inputs = tuple(Layout.plain(x.rank) for x in expression.inputs)
        return inputs, tuple(Layout.plain(x.rank) for x in expression.outputs)

    def packed_layout(self, type: TensorType, target: Target) -> Layout | None:
        """Returns the layout that `graph_pack` gives a result of the host, if it gives one."""
        return None


def kind_of(target: Target) -> TargetKind:
    return cast(TargetKind, kind_named(target.kind))


def algorithms_of(target: Target) -> dict[str, Algorithm]:
    return {algorithm.name: algorithm for algorithm in kind_of(target).algorithms}


def patterns_of(target: Target) -> list[Chain]:
    return [chain for each in kind_of(target).algorithms for chain in each.patterns(target)]

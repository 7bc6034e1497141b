"""Defines what a package says about itself, and the package as it is held in memory.

Every start pays to define these classes, and a dataclass costs twenty times what a `Struct` does.
So only those that are public, or are given to `replace`, are dataclasses.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self, TypeAlias

from msgspec import Meta, Struct

from tensorkiln.base.dtypes import Array
from tensorkiln.base.target_syntax import has_device

Count: TypeAlias = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]

STATIC_SHARED_BYTES = 48 << 10
"""The most shared memory that a CUDA kernel may declare."""


class StoredArray(Struct, frozen=True):
    shape: tuple[Count, ...]
    content: bytes


@dataclass(frozen=True)
class TensorSpec:
    """Describes an input or output."""

    name: str
    dtype: str
    shape: tuple[Count | str, ...]
    """Text stands for a size known only at run time. Among inputs, equal text is an equal size."""
    index_limit: Count | None = None
    """For an input whose values index a table: how many rows the smallest such table has."""
    slot: Count | None = None
    """For an output that generated code allocates: the context slot that holds it."""
    kind: str = "tensor"
    """`Model` also describes a `sequence`, an `optional` and an `optional sequence` this way."""
    declared: tuple[Count | str, ...] | None = field(default=None, repr=False)
    """The shape in the model's own words, if it has one name for sizes that may differ."""
    default: StoredArray | None = field(default=None, repr=False)
    """For an input that may be left out: its initialiser."""
    device_slot: Count | None = field(default=None, repr=False)
    """The slot that holds an output instead of `slot`, if the caller wants it on the device."""

    def as_declared(self) -> Self:
        """Returns the description that users see."""
        return replace(self, shape=self.declared, declared=None) if self.declared else self


class ResultSpec(Struct, frozen=True):
    """Describes a model's output, which is made of the next few of the manifest's `outputs`."""

    name: str
    dtype: str
    form: str
    """`tensor`; `none`, an empty optional; `list`, a sequence of these tensors; `packed`, a
    sequence given as a vector of all its elements and a table with the shape of each tensor; or
    `choice`, a tensor of open rank, given as a position and the candidates that it picks from."""
    tensors: Count


class InputAxis(Struct, frozen=True):
    input: str
    axis: Count


@dataclass(frozen=True)
class StateSpec:
    """Describes an input that a stream feeds from an output of the run before."""

    input: str
    output: str
    start: tuple[Count | InputAxis, ...]
    """The shape of a new stream's zeros. It takes some sizes from the inputs of its first run."""
    layout: str | None = None
    """If it grows in place, how the code stores the input and the output."""
    copied_because: str | None = None
    """Otherwise, if it has an open length, why each run writes all of it."""


class Failure(Struct, frozen=True):
    """Describes a way in which a run can fail."""

    message: tuple[str | Count, ...]
    """Pieces to join: text as it is, and for a number, that word of the context's details."""


@dataclass(frozen=True)
class KernelCall:
    """Describes one kernel launch of the host program, for reports."""

    kernel: str
    """Its symbol. Calls share one if their workloads, layouts, pitches and schedules are equal."""
    device: str
    """The kind of target that it runs on."""
    algorithm: str
    operators: tuple[str, ...]
    """The graph operators that were fused into it."""
    nodes: tuple[str, ...]
    """The ONNX nodes that it came from."""
    results: tuple[str, ...]
    """The type and layout of each result."""
    operations: Count | None = None
    traffic_bytes: Count | None = None
    """The work of one launch by the operators' definitions, unless it depends on run-time sizes."""
    is_conversion: bool = False
    """Whether it only changes a tensor's layout."""
    choice: str = ""
    """Its algorithm, and the layouts that it reads and writes."""
    chosen_by: str = "estimate"
    """Or by a tuning `record`, or by a `plan` for the whole graph."""
    nanoseconds: Count | None = None
    runner_up: str | None = None
    """What a plan expects of it, and the next best candidate."""
    on_host_because: str | None = None
    """In a package for a device, why this kernel is not run there."""
    arithmetic: str | None = None
    """The type that it multiplies in, or else that of its result. Format 1 does not say."""
    windows: tuple[str, ...] = ()
    """That of each convolution, such as `3x3/2 depthwise`."""


class Transfer(Struct, frozen=True):
    """Describes a copy between the host and the device, for reports."""

    to: str
    """`host` or `device`."""
    type: str
    tensor: str
    """The input's name, or the ONNX node that made it."""


class Copy(Struct, frozen=True):
    """Describes, for reports, a step that moves a tensor and could not be done in place."""

    nodes: tuple[str, ...]
    """The ONNX nodes that it came from."""
    type: str
    reason: str


class QuantisedLayer(Struct, frozen=True):
    """Reports what quantising did to a layer. Errors are relative, in root mean square."""

    node: str
    scale: float
    """What one step of its result stands for."""
    weight_error: float
    error: float
    """Of its result on the calibration data, with that of every layer before it."""


class DeviceEntry(Struct, frozen=True):
    """Describes one function of a device's program."""

    name: str
    threads: tuple[Count, ...]
    """The size of a block, along x and y."""
    shared_bytes: Count

    @property
    def dynamic_shared_bytes(self) -> int:
        """Gives what a CUDA launch must ask for: all of it, if it is too much to declare."""
        return self.shared_bytes if self.shared_bytes > STATIC_SHARED_BYTES else 0

    def exceeds(self, max_threads: int, shared_bytes: int) -> str | None:
        if (threads := math.prod(self.threads)) > max_threads:
            return f"{self.name} has {threads} threads in a block, and the limit is {max_threads}"
        if self.shared_bytes > shared_bytes:
            return (
                f"{self.name} needs {self.shared_bytes} bytes of shared memory, and the limit is "
                f"{shared_bytes}"
            )
        return None


class DeviceProgram(Struct, frozen=True):
    """Describes a kernel on a device: functions to launch in order, all with the same arguments."""

    entries: tuple[DeviceEntry, ...]
    pointers: Count
    """How many follow the one to the status words, which the runtime gives."""
    words: Count
    has_checks: bool


@dataclass(frozen=True)
class SharedLibrary:
    """Describes a library that a package's code calls."""

    soname: str
    """Its file name, as in `libdnnl.so.3`."""
    advice: str = ""
    """A sentence that says how to install it."""
    distribution: str | None = None
    """A Python distribution whose files may include it."""
    content: bytes | None = field(default=None, repr=False)
    """The library itself, if it travels in the package, as a back end's own shim does."""
    prefix_variable: str | None = None
    """An environment variable that may name the folder it is installed under, as `/usr` is."""


@dataclass(frozen=True)
class Manifest:
    """Describes a package: its target, its inputs and outputs, and what its code needs and does."""

    target: dict[str, Any]
    """`Target.to_json()` of the target that it was built for."""
    architecture: str
    """`x86_64` or `aarch64`."""
    cpu_features: tuple[str, ...]
    """Every optional CPU feature that the code may use, by LLVM's names."""
    threads: Count | None
    """The target's `-num-cores`. None means every usable core of the machine that loads it."""
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    calls: tuple[KernelCall, ...]
    failures: tuple[Failure, ...]
    slots: Count
    arena_bytes: Count
    """The planned memory for intermediate tensors of fixed size."""
    unplanned_bytes: Count
    """What those tensors would take if none shared memory."""
    results: tuple[ResultSpec, ...] = ()
    """Empty if each of the model's outputs is a tensor."""
    libraries: tuple[SharedLibrary, ...] = ()
    """Each comes after those that it depends on. `shared_libraries.library_files` finds them."""
    programs: tuple[DeviceProgram, ...] = ()
    """One for each of the package's last objects."""
    device_slots: tuple[Count, ...] = ()
    transfers: tuple[Transfer, ...] = ()
    copies: tuple[Copy, ...] = ()
    weight_starts: tuple[Count, ...] = ()
    """With a device, the offset of each tensor in the weights, where a driver may divide them."""
    table_bytes: Count | None = None
    """How much of the weights is tables, of which a run reads only a few rows. None if unknown."""
    table_spans: tuple[tuple[Count, Count], ...] = ()
    """The offset and size of each large table, in order. Loading maps them from a file."""
    quantised: tuple[QuantisedLayer, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)
    """The model's `metadata_props`."""
    state: tuple[StateSpec, ...] = ()
    drives_device: bool = False
    """Whether the code calls the device's driver itself. Otherwise it asks the runtime to."""
    is_replayable: bool = False
    """Whether such code makes the same launches in every run, but for its tensors' addresses."""

    @property
    def has_device(self) -> bool:
        return has_device(self.target)


@dataclass(frozen=True)
class Package:
    """Holds a compiled model in memory: its manifest, its code and its weights."""

    manifest: Manifest
    objects: tuple[bytes, ...]
    """Relocatable ELF objects that link with each other, libc, libm and its `libraries`, and then
    the code of each of its `programs`."""
    weights: Array
    """Bytes, aligned to `abi.ALIGNMENT`."""

"""Maps a model's inputs and outputs that are not plain tensors to tensors that stand for them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from tensorkiln.base.dtypes import DType
from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.base.input_facts import InputFacts
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.dependence import NeedsSpecialisingError
from tensorkiln.frontend.items import Absent, Item, OpenRank, TensorSequence
from tensorkiln.frontend.loading import text
from tensorkiln.frontend.nodes import blaming
from tensorkiln.frontend.onnx_core import GraphProto, ModelProto, TypeProto, ValueInfoProto
from tensorkiln.frontend.sequences import as_tensors, pack
from tensorkiln.frontend.tensors import ONNX_CODES, element_type, tensor_type
from tensorkiln.graph.ir import Value
from tensorkiln.runtime.manifest import ResultSpec, TensorSpec


def optional_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Returns the inputs that have an initialiser."""
    stored = {tensor.name for tensor in graph.initializer}
    stored.update(tensor.values.name for tensor in graph.sparse_initializer)
    return [info for info in graph.input if info.name in stored]


def fed_inputs(graph: GraphProto, optional: Collection[str] = ()) -> list[ValueInfoProto]:
    """Returns the inputs that have no initialiser, and those among `optional` that have one."""
    folded = {info.name for info in optional_inputs(graph) if info.name not in optional}
    return [info for info in graph.input if info.name not in folded]


def metadata_of(model: ModelProto) -> dict[str, str]:
    """Returns the model's metadata, with any bytes that are not UTF-8 escaped.

    Protobuf gives bytes for text that is not UTF-8, which is no reason to refuse a model.
    """

    def lenient(value: str | bytes) -> str:
        return value if isinstance(value, str) else value.decode(errors="backslashreplace")

    return {lenient(entry.key): lenient(entry.value) for entry in model.metadata_props}


def _unwrapped(type: TypeProto) -> tuple[list[str], TypeProto]:
    """Returns the containers around a tensor's type, outermost first, and that type."""
    containers = []
    while (kind := type.WhichOneof("value")) in ("optional_type", "sequence_type"):
        containers.append(kind.removesuffix("_type"))
        type = getattr(type, kind).elem_type
    if kind is None:
        raise ModelError("it must have a name and a type")
    if kind != "tensor_type":
        raise UnsupportedError(f"{kind.removesuffix('_type')} values are not supported")
    if containers not in ([], ["sequence"], ["optional"], ["optional", "sequence"]):
        raise UnsupportedError(f"the type {' of '.join(containers)} is not supported")
    return containers, type


def declared_element_type(type: TypeProto) -> DType:
    return element_type(_unwrapped(type)[1].tensor_type.elem_type)


def declared_spec(info: ValueInfoProto) -> TensorSpec:
    """Returns what the model says about an input or output. A shape of unknown rank is `...`."""
    containers, type = _unwrapped(info.type)
    tensor = type.tensor_type
    shape = tuple(
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else text(dim.dim_param) or "?"
        for dim in tensor.shape.dim
    )
    return TensorSpec(
        text(info.name),
        element_type(tensor.elem_type).name,
        shape if tensor.HasField("shape") and "sequence" not in containers else ("...",),
        kind=" ".join(containers) or "tensor",
    )


def declared_output(info: ValueInfoProto) -> TensorSpec:
    try:
        return declared_spec(info)
    except ModelError:  # Types are inferred, so an output need not declare one.
        return TensorSpec(info.name, "?", ("...",))


def tensor_inputs(infos: Sequence[ValueInfoProto], known: InputFacts) -> list[ValueInfoProto]:
    """Returns the declaration of each tensor among the inputs.

    In a sequence, each has its own shape.
    """
    flat, unknown = [], []
    for info in infos:
        with blaming(f"input {info.name!r}"):
            containers, type = _unwrapped(info.type)
            code = ONNX_CODES[declared_element_type(type)]
        is_ranked = type.tensor_type.HasField("shape") and "sequence" not in containers
        if info.name not in known.forms:
            unknown += [info.name] if containers else []
            flat.append(info)
            continue
        for name, rank in known.forms[info.name] or ():
            own = type if is_ranked else tensor_type(code, [None] * rank)
            flat.append(ValueInfoProto(name=name, type=own))
    if unknown:
        raise NeedsSpecialisingError("the number of input tensors", containers=unknown)
    return flat


def input_item(info: ValueInfoProto, known: InputFacts, tensors: Mapping[str, Value]) -> Item:
    if info.name not in known.forms:
        return tensors[info.name]
    form, dtype = known.forms[info.name], declared_element_type(info.type)
    if form is None:
        return Absent(dtype)
    held = tuple(tensors[name] for name, _ in form)
    return TensorSequence(dtype, held) if "sequence" in _unwrapped(info.type)[0] else held[0]


def output_tensors(b: OnnxBuilder, name: str, item: Item) -> tuple[ResultSpec, dict[str, Value]]:
    """Returns how the runtime makes an output, and the tensors that it makes it from."""
    named: dict[str, Value] = {}
    if isinstance(item, Value):
        form, named = "tensor", {name: item}
    elif isinstance(item, OpenRank):
        form, named = "choice", {f"{name}[choice]": item.choice}
        named |= {f"{name}[{number}]": x for number, x in enumerate(item.candidates)}
    elif isinstance(item, Absent):
        form = "none"
    elif item.start is None:
        form, named = "list", {f"{name}[{number}]": x for number, x in enumerate(item.listed)}
    else:
        data, extents = as_tensors(b, pack(b, item))
        form, named = "packed", {f"{name}[elements]": data, f"{name}[shapes]": extents}
    return ResultSpec(name, item.dtype.name, form, len(named)), named

"""Turns an `ExportedProgram` into ONNX with torch's exporter, and refuses what that would lose."""

import logging
import tempfile
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import onnx
import torch
from torch.export.graph_signature import OutputKind

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import ToolError, UnsupportedError
from tensorkiln.pytorch.decompositions import DECOMPOSITIONS, is_odd_attention
from tensorkiln.pytorch.refusals import check_call

_OPSET = 23
"""The first with Attention, which gives zeros for a query that sees no key, as torch does."""
_WEIGHTS_FILE = "weights"
_ALIGNMENT = 64
_aten = torch.ops.aten


def program_as_onnx(program: torch.export.ExportedProgram) -> onnx.ModelProto:
    """Returns a model with a copy of the weights that the program has now."""
    if not find_spec("onnxscript"):
        raise ToolError("torch's exporter needs onnxscript: pip install 'tensorkiln[torch]'")
    calls = list(_calls_of(program.graph_module))
    for node in calls:
        check_call(node)
    from onnxscript.function_libs.torch_lib.ops.nn import aten_gelu

    # This spells GELU as torch computes it. ONNX's operator keeps the negative tail down to
    # subnormal numbers, which slow the next product up to twelve times.
    translations = {_aten.gelu.default: aten_gelu}
    try:
        with _quietly():
            if any(map(_needs_decomposing, calls)):
                program = program.run_decompositions(DECOMPOSITIONS)
            exported = torch.onnx.export(
                program,
                dynamo=True,
                opset_version=_OPSET,
                custom_translation_table=translations,
                optimize=False,  # Our own passes do that, and sooner.
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        raise UnsupportedError(
            f"torch cannot export the graph to ONNX: {_reason(error)}"
        ) from error
    for spec in exported.exported_program.graph_signature.output_specs:
        if spec.kind not in (OutputKind.USER_OUTPUT, OutputKind.TOKEN):
            raise UnsupportedError(
                f"The program writes to {spec.target!r}, and a compiled model only gives outputs. "
                "Return the new value, call eval() before exporting, or use torch.compile."
            )
    model: onnx.ModelProto = exported.model_proto
    return model


@contextmanager
def file_with_constants(model: onnx.ModelProto, constants: Mapping[str, Array]) -> Iterator[Path]:
    """Gives the path of a temporary copy of a model, in which some inputs have become constants."""
    bound = onnx.ModelProto()
    bound.CopyFrom(model)
    del bound.graph.input[:]
    bound.graph.input.extend(x for x in model.graph.input if x.name not in constants)
    with tempfile.TemporaryDirectory(prefix="tensorkiln-") as folder:
        with Path(folder, _WEIGHTS_FILE).open("wb") as file:
            for name, array in constants.items():
                file.write(bytes(-file.tell() % _ALIGNMENT))
                tensor = bound.graph.initializer.add(name=name, dims=array.shape)
                tensor.data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
                tensor.data_location = onnx.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=_WEIGHTS_FILE)
                tensor.external_data.add(key="offset", value=str(file.tell()))
                file.write(array.tobytes())
        path = Path(folder, "model.onnx")
        path.write_bytes(bound.SerializeToString())
        yield path


def _calls_of(root: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    for module in root.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from (
                x for x in module.graph.nodes if isinstance(x.target, torch._ops.OpOverload)
            )


def _needs_decomposing(node: torch.fx.Node) -> bool:
    if node.target == _aten.scaled_dot_product_attention.default:
        return is_odd_attention(*(operand.meta["val"] for operand in node.args[:3]))
    return node.target in DECOMPOSITIONS


def _reason(error: BaseException) -> str:
    """Returns the message of the first cause, as the exporter wraps it in pages of advice."""
    while error.__cause__:
        error = error.__cause__
    return str(error)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hides the exporter's remarks on itself, such as that torchvision is not installed."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        logger.setLevel(level)

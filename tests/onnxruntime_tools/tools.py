"""ONNX Runtime's tools. Each reads the model at `source` and writes one to `result`."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
from onnxruntime import quantization

CODES = {
    "u8": quantization.QuantType.QUInt8,
    "s8": quantization.QuantType.QInt8,
    "u16": quantization.QuantType.QUInt16,
    "s4": quantization.QuantType.QInt4,
}


def session_optimiser(source, result, level):
    """`level` is `basic`, `extended`, `layout` or `all`."""
    options = onnxruntime.SessionOptions()
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = getattr(levels, f"ORT_ENABLE_{level.upper()}")
    options.optimized_model_filepath, options.log_severity_level = str(result), 3
    options.intra_op_num_threads = 1
    onnxruntime.InferenceSession(str(source), options, providers=["CPUExecutionProvider"])


def transformer_optimiser(source, result, multi_head=False, float16=False, lengths=False):
    """With `lengths`, attention gets the length of each row in place of the mask."""
    from onnxruntime.transformers import float16 as halving
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.use_multi_head_attention = multi_head
    options.use_raw_attention_mask(not lengths)
    # Its own shape inference needs sympy, and the shapes that `onnx` infers are enough.
    options.enable_shape_inference = False
    model = optimizer.optimize_model(str(source), "bert", optimization_options=options, opt_level=0)
    if float16:
        # Without shape inference, only saving would add the import that the converter needs.
        model.model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
        model.model = halving.convert_float_to_float16(model.model, keep_io_types=True)
    model.save_model_to_file(str(result))


def dynamic_quantiser(source, result, weights="s8", per_channel=False):
    quantization.quantize_dynamic(
        source,
        result,
        weight_type=CODES[weights],
        per_channel=per_channel,
        reduce_range=True,  # Without VNNI, ONNX Runtime's own sums saturate on eight bits.
        extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
    )


def static_quantiser(source, result, samples, form, codes="u8", weights="s8", per_channel=False):
    """`form` is `QOperator` or `QDQ`."""

    class Samples(quantization.CalibrationDataReader):
        remaining = iter(samples)

        def get_next(self):
            return next(self.remaining, None)

    quantization.quantize_static(
        source,
        result,
        Samples(),
        quantization.QuantFormat[form],
        activation_type=CODES[codes],
        weight_type=CODES[weights],
        per_channel=per_channel,
        reduce_range=True,
        extra_options={"UseQDQContribOps": codes == "u16" or weights == "s4"},
    )


def apply(steps, source, folder):
    """Runs each tool on what the one before it wrote, and returns the last file."""
    for number, step in enumerate(steps):
        step(source, result := folder / f"step{number}.onnx")
        source = result
    return source

"""A speech synthesiser with LSTMs, an STFT, and a length that depends on its data.

Three of its steps amplify rounding noise: it rounds durations, takes the sine of a phase in the
thousands, and takes the angle of spectra that are almost zero. So the values that enter those steps
are compared, and ONNX Runtime then goes on from ours.
"""

import numpy as np
import onnx
import pytest
from onnx import helper

from tensorkiln.hub import local_path
from tests.support.models import assert_matches, compile_for, onnx_runtime

FOLDER = "hf://onnx-community/Kokoro-82M-v1.0-ONNX/onnx"
AMPLIFIED = [
    "/encoder/Div_output_0",
    "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",
    "/decoder/decoder/generator/STFT_output_0",
]
"""The durations, the phases and the spectra."""


def utterance(phonemes):
    rng = np.random.default_rng(phonemes)
    return {
        "input_ids": np.array([[0, *rng.integers(43, 160, phonemes), 0]]),
        "style": 0.1 * rng.standard_normal((1, 256), np.float32),
        "speed": np.float32([1]),
    }


def read_from_inputs(model, names):
    """Has the readers of each value take the input `given` + its name instead."""
    for node in model.graph.node:
        node.input[:] = [f"given{name}" if name in names else name for name in node.input]
    model.graph.input.extend(
        helper.make_tensor_value_info(f"given{name}", onnx.TensorProto.FLOAT, None)
        for name in names
    )


def noisy_values(model):
    """Those of `AMPLIFIED`, and all that is quantised: a rounding there moves a whole code."""
    quantising = [x for x in model.graph.node if x.op_type.startswith("DynamicQuantize")]
    names = [*AMPLIFIED, *(node.input[0] for node in quantising)]
    names += [node.output[0] for node in quantising if node.op_type.endswith("LSTM")]
    computed = {name for node in model.graph.node for name in node.output}
    return [name for name in dict.fromkeys(names) if name in computed]


@pytest.mark.full
@pytest.mark.cpu
@pytest.mark.parametrize(
    ("file", "tolerance"),
    # A quantised LSTM rounds its state in each step, where no value can be handed over.
    [("model.onnx", 1e-4), ("model_quantized.onnx", 5e-3)],
)
def test_each_stage_of_an_utterance(file, tolerance, target):
    model = onnx.load(local_path(f"{FOLDER}/{file}"))
    names, feeds = noisy_values(model), utterance(20)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    results = compile_for(model, target)(feeds)
    read_from_inputs(model, names)
    feeds |= {f"given{name}": x for name, x in zip(names, results[1:], strict=True)}
    assert_matches(results, onnx_runtime(model, feeds), tolerance)

"""Whole models. SqueezeNet gets 1001 classes, whose pooling the library would corrupt."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, version_converter

import tensorkiln as tk
from benchmarks.mobilenet import mobilenet_v2
from tensorkiln.export.emulated import emulate_if_foreign
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime.model import Model
from tests.models.light_graphs import light_graph
from tests.models.test_vision import check_classifier
from tests.offload.acl.nets import ACL
from tests.support.models import assert_matches, onnx_runtime, random
from tests.support.tools import needs_acl

pytestmark = needs_acl

IMAGE = {"data_0": random(1, 3, 224, 224)}


def widened():
    model = light_graph("squeezenet")
    for tensor in model.graph.initializer:
        if tensor.dims[:1] == [1000]:
            old = numpy_helper.to_array(tensor)
            tensor.CopyFrom(numpy_helper.from_array(np.concatenate([old, -old[:1]]), tensor.name))
    return model


def quantised(model, folder):
    from onnxruntime import quantization

    class Images(quantization.CalibrationDataReader):
        images = iter([IMAGE])

        def get_next(self):
            return next(self.images, None)

    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    uint8, path = quantization.QuantType.QUInt8, folder / "uint8.onnx"
    model = version_converter.convert_version(model, 13)
    quantization.quantize_static(model, path, Images(), activation_type=uint8, weight_type=uint8)
    return onnx.load(path)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("uint8", 5e-2)])
def test_squeezenet(dtype, tolerance, tmp_path):
    model = widened() if dtype == "float32" else quantised(widened(), tmp_path)
    compiled = compile_model(model, tk.Target(ACL))
    placed = Counter((x.operator.removeprefix("integer_"), x.library) for x in compiled.placements)
    assert (placed["conv", "acl"], placed["pool", "acl"]) == (26, 3)
    # Each of the eight concatenations ends a region.
    assert len({x.region for x in compiled.placements if x.library}) == 9
    assert [call.algorithm for call in compiled.package.manifest.calls].count("acl") == 9
    ours = {operator: count for (operator, library), count in placed.items() if not library}
    conversions = {"quantise": 10, "dequantise": 18} if dtype == "uint8" else {}
    assert ours == {"concat": 8, "reduce": 1, "div": 1, **conversions}
    (pooling,) = (x for x in compiled.placements if x.operator == "reduce")
    assert "would pad an input" in pooling.declines["acl"]

    results = emulate_if_foreign(Model(compiled.package)).run(IMAGE)
    expected = onnx_runtime(model, IMAGE)
    assert expected[0].shape == (1, 1001, 1, 1)
    assert_matches(results, expected, tolerance)


@pytest.mark.full
def test_mobilenet_v2():
    model = mobilenet_v2()
    placements = compile_model(model, tk.Target(ACL)).placements
    assert [x.library for x in placements if x.operator == "conv"] == ["acl"] * 52
    check_classifier(model, tk.Target(ACL))

import numpy as np
import pytest
from onnx import helper

from tests.support.models import Fed, check, random, single_node

f32, u8 = np.float32, np.uint8
X, ROW = Fed(random(2, 5, 24)), random(24)
CODES = Fed(random(2, 3, 4, 5, dtype=u8)), f32(0.031), u8(100)
MATRIX = Fed(random(7, 24, dtype=u8))
# With seven bits, ONNX Runtime's integer kernels cannot saturate.
WEIGHTS, SCALES, ZEROS = random(24, 24, dtype=np.int8) // 2, np.abs(ROW) / 99, np.zeros(24, np.int8)
GEMM = MATRIX, f32(0.03), u8(9), WEIGHTS, SCALES, ZEROS, np.int32(ROW * 999)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, ROW], {}),
        ("FastGelu", [X, ROW], {}),
        ("QuickGelu", [X], {}),
        ("SkipLayerNormalization", [X, Fed(random(1, 5, 24)), ROW, -ROW, ROW], {"epsilon": 0.1}),
        ("QLinearAdd", [*CODES, random(5, dtype=u8), f32(0.0173), u8(5), f32(0.0517), u8(7)], {}),
        ("QLinearMul", [*CODES, *CODES, f32(0.0517)], {}),
        ("QLinearGlobalAveragePool", [*CODES, f32(0.0117), u8(3)], {}),
        ("QLinearGlobalAveragePool", [*CODES, f32(0.0117), u8(3)], {"channels_last": 1}),
        ("QGemm", GEMM, {"alpha": 0.5, "transB": 1}),
        ("QGemm", [*GEMM, f32(0.11), u8(128)], {}),
        ("DynamicQuantizeMatMul", [X, WEIGHTS, SCALES, ZEROS, ROW], {}),
        ("MatMulIntegerToFloat", [MATRIX, WEIGHTS, f32(0.1), SCALES, u8(3), ZEROS, ROW], {}),
    ],
)
def test_it_matches_onnx_runtime(target, op_type, operands, attributes):
    model, feeds = single_node(op_type, *operands, domain="com.microsoft", **attributes)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    check(model, feeds, target)

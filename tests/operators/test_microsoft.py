"""ONNX Runtime's operators one at a time, with the options that its tools seldom write."""

import platform

import numpy as np
import pytest
from onnx import TensorProto, helper

from tensorkiln.base.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend.microsoft_schemas import SIGNATURES
from tensorkiln.frontend.schemas import find_schema
from tests.support.interpreter import interpret
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    import_model,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)

f16, f32, i32, s8, u8 = np.float16, np.float32, np.int32, np.int8, np.uint8
X, ROW = Fed(random(2, 5, 24)), random(24)
OTHER = Fed(random(2, 5, 24, seed=1))
IMAGE, FILTERS = Fed(random(2, 3, 6, 5)), random(4, 3, 3, 3)
CODES = Fed(random(2, 3, 4, 5, dtype=u8)), f32(0.031), u8(100)
OTHER_CODES = Fed(random(2, 3, 4, 5, dtype=u8, seed=1)), f32(0.0173), u8(5)
SIGNED = Fed(random(2, 3, 4, 5, dtype=s8)), f32(0.031), s8(-9)
RESULT = f32(0.02171), u8(97)
MATRIX = Fed(random(7, 24, dtype=u8))
# With seven bits, ONNX Runtime's integer kernels cannot saturate.
WEIGHTS, SCALES, ZEROS = random(24, 24, dtype=s8) // 2, np.abs(ROW) / 99, np.zeros(24, s8)
GEMM = MATRIX, f32(0.03), u8(9), WEIGHTS, SCALES, ZEROS, i32(ROW * 999)
CONV = (*CODES, random(6, 5, 2, 2, dtype=s8) // 2, f32(0.0013), s8(0), *RESULT, i32(ROW[:6] * 999))

QKV = X, random(24, 72) / 5, random(72)
QUANTISED_QKV = (
    Fed(random(2, 5, 24, dtype=u8)),
    random(24, 72, dtype=s8) // 2,
    random(72),
    f32(0.01),
)
MASK = Fed(i32([[0, 0, 1, 1, 0], [1, 1, 1, 1, 1]]))
PAST, PAST_MASK = Fed(random(2, 2, 3, 4, 8)), Fed(i32(random(2, 9) > -1))
PASTS = Fed(random(2, 3, 4, 8)), Fed(random(2, 3, 4, 8, seed=1))
CROSS = X, Fed(random(2, 7, 24)), Fed(random(2, 7, 12))
HEADS, CAUSAL = {"num_heads": 3}, {"num_heads": 3, "unidirectional": 1}

IDS, SEGMENT_IDS = Fed(i32([[1, 8, 0, 3, 3], [7, 2, 2, 5, 4]])), Fed(i32(random(2, 5) > 0))
TABLES = random(9, 24), random(6, 24), random(2, 24)
CODED_EMBEDDINGS = [random(*shape, dtype=u8) for shape in ([9, 24], [6, 24], [2, 24], [24], [24])]


def activated_conv(name, *parameters):
    listed = {"activation_params": parameters} if parameters else {}
    return "FusedConv", [IMAGE, FILTERS, ROW[:4]], {"activation": name, **listed}


def activated_gemm(name, **parameters):
    named = {f"activation_{key}": number for key, number in parameters.items()}
    operands = [Fed(random(7, 24)), random(5, 24) / 3, ROW[:5]]
    return "FusedGemm", operands, {"activation": name, "transB": 1, "beta": 0.5, **named}


def quantised_lstm(ways, columns, *optional, **attributes):
    w, r = (random(ways, rows, 16, dtype=s8) // 2 for rows in (24, 4))
    scales, zeros = np.abs(random(ways, *columns)) / 200, np.zeros((ways, *columns), s8)
    operands = [X, w, r, *optional, *[None] * (5 - len(optional)), scales, zeros, 2 * scales, zeros]
    return "DynamicQuantizeLSTM", operands, {"hidden_size": 4, "results": 3, **attributes}


EVERYDAY = [
    ("BiasGelu", [X, ROW], {}),
    ("SkipLayerNormalization", [X, Fed(random(1, 5, 24)), ROW, -ROW, ROW], {"epsilon": 0.1}),
    ("QLinearAdd", [*CODES, random(5, dtype=u8), f32(0.0173), u8(5), f32(0.0517), u8(7)], {}),
    ("QGemm", [*GEMM, f32(0.11), u8(128)], {}),
    ("DynamicQuantizeMatMul", [X, WEIGHTS, SCALES, ZEROS, ROW], {}),
    ("Attention", [*QKV, PAST_MASK, PAST], {**CAUSAL, "results": 2}),
]
OTHERS = [
    ("ExpandDims", [X, i32(-2)], {}),
    ("GatherND", [X, Fed(i32([[1, 4], [0, 2]]))], {}),
    ("GridSample", [IMAGE, Fed(random(2, 4, 3, 2))], {"padding_mode": "border"}),
    ("Range", [Fed(i32(3)), i32(9)], {}),
    ("Trilu", [X, np.int64(2)], {"upper": 0}),
    ("Gelu", [X], {}),
    ("FastGelu", [X, ROW], {}),
    ("QuickGelu", [X], {}),
    ("ScaledSiLU", [X], {"alpha": 0.3}),
    ("ScaledSiLU", [X, f32(1.7)], {"alpha": 0.3}),
    ("GatedAdd", [X, OTHER, Fed(random(2, 5, 1))], {}),
    ("SkipLayerNormalization", [X, OTHER, ROW], {"results": 4}),
    ("SkipSimplifiedLayerNormalization", [X, OTHER, ROW, -ROW], {"epsilon": 0.1, "results": 4}),
    ("EmbedLayerNormalization", [IDS, SEGMENT_IDS, *TABLES, ROW, -ROW, MASK], {"results": 3}),
    (
        "EmbedLayerNormalization",
        [IDS, None, *TABLES[:2], None, ROW, -ROW, None, Fed(i32([[5, 0, 1, 1, 2]]))],
        {"results": 2, "epsilon": 0.1},
    ),
    (
        "QEmbedLayerNormalization",
        [IDS, SEGMENT_IDS, *CODED_EMBEDDINGS, MASK, *SCALES[:5], *u8([3, 200, 128, 77, 9])],
        {"results": 2},
    ),
    ("TransposeMatMul", [X, OTHER], {"transA": 1, "alpha": 0.3}),
    ("FusedMatMul", [X, ROW], {"transB": 1}),
    ("FusedMatMul", [X, OTHER], {"transBatchA": 1, "transBatchB": 1, "transB": 1}),
    (
        "FusedMatMul",
        [Fed(random(2, 3, 4, 5)), random(2, 3, 4, 6)],
        {"transBatchA": 1, "transBatchB": 1, "transA": 1},
    ),
    ("FusedConv", [IMAGE, FILTERS, None, Fed(random(2, 4, 4, 3))], {"activation": "Relu"}),
    ("FusedConv", [IMAGE, FILTERS], {"strides": [2, 1], "pads": [1, 0, 2, 1], "dilations": [1, 2]}),
    *map(activated_conv, ("Tanh", "Sigmoid", "HardSwish")),
    activated_conv("LeakyRelu", 0.3),
    activated_conv("Clip", -1.0, 2.0),
    activated_conv("HardSigmoid", 0.1, 0.4),
    *map(activated_gemm, ("Relu", "Softplus", "Softsign")),
    *(activated_gemm(name, alpha=0.7) for name in ("Elu", "ThresholdedRelu")),
    *(activated_gemm(name, alpha=0.7, beta=0.4) for name in ("ScaledTanh", "ParametricSoftplus")),
    activated_gemm("Selu", alpha=0.7, gamma=1.3),
    ("Attention", QKV, {**HEADS, "scale": 0.2}),
    ("Attention", [*QKV, MASK], {**HEADS, "mask_filter_value": -2.0}),
    ("Attention", [*QKV, MASK], {**CAUSAL, "mask_filter_value": -2.0}),
    ("Attention", [*QKV, Fed(i32([3, 5]))], HEADS),
    ("Attention", [*QKV, Fed(i32([3, 5]), ("ends",))], HEADS),
    ("Attention", [*QKV, Fed(i32([4, 5, 2, 1]))], HEADS),
    ("Attention", [*QKV, Fed(i32(random(2, 5, 5) > -1))], CAUSAL),
    ("Attention", [*QKV, None, None, Fed(random(1, 3, 5, 5))], HEADS),
    ("Attention", QKV, {**HEADS, "qkv_hidden_sizes": [30, 30, 12]}),
    ("QAttention", [*QUANTISED_QKV, f32(0.003), MASK, u8(120), s8(3)], HEADS),
    (
        "QAttention",
        [*QUANTISED_QKV, np.abs(random(72)) / 300, PAST_MASK, u8(120), s8(random(72) * 3), PAST],
        {**CAUSAL, "results": 2},
    ),
    ("MultiHeadAttention", [*CROSS, random(60), Fed(i32([3, 7]))], HEADS),
    ("MultiHeadAttention", [*CROSS, None, None, Fed(random(2, 1, 5, 7))], {**HEADS, "scale": 0.2}),
    ("MultiHeadAttention", [*CROSS, None, Fed(i32([3, 7, 0, 5, 10, 0, 7, 14]))], HEADS),
    ("MultiHeadAttention", [X, *PASTS, random(72)], HEADS),
    ("MultiHeadAttention", [X, OTHER, X, random(72), MASK], {**HEADS, "results": 4}),
    ("MultiHeadAttention", [X, OTHER, X, None, PAST_MASK, None, *PASTS], {**CAUSAL, "results": 3}),
    ("MultiHeadAttention", CROSS, CAUSAL),
    ("MultiHeadAttention", [Fed(random(2, 1, 24), (2, "length", 24)), *CROSS[1:]], CAUSAL),
    ("QuantizeLinear", [X, f32(0.00017), np.int16(-3)], {}),
    ("QuantizeLinear", [X, SCALES[:5], u8([1, 2, 99, 4, 5])], {}),
    ("DequantizeLinear", [Fed(random(7, 24, dtype=np.uint16)), SCALES], {"axis": -1}),
    ("QLinearMul", [*CODES, *OTHER_CODES, f32(0.0517)], {}),
    ("QLinearSigmoid", [*SIGNED, f32(0.0041), s8(-128)], {}),
    ("QLinearSigmoid", [*CODES[:2], None, f32(0.0041), None], {}),
    ("QLinearLeakyRelu", [*CODES, *RESULT], {"alpha": 0.3}),
    ("QLinearSoftmax", [*CODES, f32(1 / 256), u8(0)], {"opset": 13, "axis": 1}),
    ("QLinearSoftmax", [*CODES, f32(0.00437), u8(3)], {"opset": 11, "axis": 2}),
    ("QLinearSoftmax", [*SIGNED, f32(1 / 255), s8(-128)], {"opset": 11}),
    ("QLinearConcat", [*RESULT, *CODES, *OTHER_CODES, CODES[0], *RESULT], {"axis": -2}),
    ("QLinearWhere", [Fed(random(4, 1) > 0), *CODES, *OTHER_CODES, *RESULT], {}),
    ("QLinearGlobalAveragePool", [*CODES, f32(0.0117), u8(3)], {}),
    ("QLinearGlobalAveragePool", [*CODES, f32(0.0117), u8(3)], {"channels_last": 1}),
    *(
        (
            "QLinearAveragePool",
            [*CODES, *RESULT],
            {"kernel_shape": [3, 2], "strides": [2, 2], "pads": [1, 0, 1, 0]}
            | {"channels_last": last, "count_include_pad": counted, "ceil_mode": ceil},
        )
        for last, counted, ceil in ((0, 0, 0), (1, 1, 0), (0, 0, 1), (0, 1, 1))
    ),
    ("NhwcMaxPool", SIGNED[:1], {"kernel_shape": [2, 3], "strides": [2, 2], "ceil_mode": 1}),
    ("QLinearConv", CONV, {"channels_last": 1, "pads": [1, 0, 0, 1]}),
    ("QGemm", GEMM, {"alpha": 0.5, "transB": 1}),
    ("MatMulIntegerToFloat", [MATRIX, WEIGHTS, f32(0.1), SCALES, u8(3), ZEROS, ROW], {}),
]
LOOPING = [
    quantised_lstm(2, [], random(2, 32), direction="bidirectional"),
    quantised_lstm(1, [16], None, None, *[Fed(random(1, 5, 4))] * 2, random(1, 12), clip=0.8),
    quantised_lstm(1, [], direction="reverse", input_forget=1),
]


def microsoft_node(op_type, operands, attributes):
    """`opset` is an attribute of QLinearSoftmax, so it cannot go through `single_node`."""
    own = dict(attributes)
    opset = own.pop("opset", None)
    model, feeds = single_node(op_type, *operands, domain="com.microsoft", **own)
    if opset:
        model.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    if op_type == "MultiHeadAttention":  # ONNX Runtime cannot infer the type of its scores.
        for output in model.graph.output:
            output.type.tensor_type.elem_type = TensorProto.FLOAT
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model, feeds


def interpreted(op_type, operands, attributes):
    model, feeds = microsoft_node(op_type, operands, attributes)
    return interpret(import_model(model), feeds.values())


@pytest.mark.parametrize(("op_type", "operands", "attributes"), OTHERS)
def test_its_graph_matches_onnx_runtime(op_type, operands, attributes):
    expected = onnx_runtime(*microsoft_node(op_type, operands, attributes))
    assert_matches(interpreted(op_type, operands, attributes), expected)


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes"),
    [*EVERYDAY, *(pytest.param(*case, marks=pytest.mark.full) for case in OTHERS + LOOPING)],
)
def test_its_code_matches_onnx_runtime(target, op_type, operands, attributes):
    check(*microsoft_node(op_type, operands, attributes), target)


@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
@pytest.mark.parametrize("shapes", [((256, 256), (256,)), ((256, 1), (256,))])
def test_ties_fall_as_in_onnx_runtime(op_type, shapes):
    x, y = (Fed(random(*shape, dtype=u8)) for shape in shapes)
    step = f32(0.0371)
    result_step = 2 * step if op_type == "QLinearAdd" else 150 * step * step
    operands = [x, step, u8(77), y, 3 * step, u8(130), result_step, u8(101)]
    (ours,) = interpreted(op_type, operands, {})
    (theirs,) = onnx_runtime(*microsoft_node(op_type, operands, {}))
    # Its kernels for other processors fuse other multiplications, and so break other ties.
    assert np.abs(i32(ours) - theirs).max() <= (platform.machine() != "x86_64")


@pytest.mark.full
@pytest.mark.parametrize(("longest", "tolerance"), [(2, None), (1, 5e-2)])
def test_a_quantised_lstm_stops_each_row_at_its_length(target, longest, tolerance):
    """ONNX Runtime leaves the steps after the longest row out of X's range, and we do not."""
    lengths = Fed(i32([longest, 1, 0, longest, 1]))
    case = quantised_lstm(2, [], None, lengths, direction="bidirectional")
    check(*microsoft_node(*case), target, tolerance=tolerance)


def test_an_integer_product_can_be_float16(target):
    operands = [MATRIX, WEIGHTS, f16(0.1), f16(SCALES), u8(3), ZEROS, f16(ROW)]
    check(*microsoft_node("MatMulIntegerToFloat", operands, {}), target, tolerance=2e-3)


def standard(op_type, *operands, **attributes):
    fed = (x if isinstance(x, Fed) else Fed(x) for x in operands)
    return onnx_runtime(*single_node(op_type, *fed, **attributes))[0]


def last(image):
    return np.moveaxis(image, 1, -1)


def group_norm(image):
    return standard("GroupNormalization", image, ROW[:6], ROW[6:12], num_groups=2)


def silu(x):
    return x / (1 + np.exp(-x))


def mean_codes():
    real = standard("DequantizeLinear", *CODES)
    return standard("QuantizeLinear", real.mean((1, 3)), *RESULT)


def packed(*operands):
    return Fed(np.stack([x.array.reshape(2, 5, 3, 8) for x in operands], 3))


def attended(*operands):
    return onnx_runtime(*microsoft_node("MultiHeadAttention", operands, HEADS))[0]


SIX, SKIP, SUMMAND = random(2, 6, 4, 5), random(2, 6), random(2, 4, 4, 3)
GROUPS = ROW[:6], ROW[6:12]
WITHOUT_A_CPU_KERNEL = [
    ("BiasAdd", [X, ROW, OTHER], {}, lambda: X.array + ROW + OTHER.array),
    (
        "BiasSplitGelu",
        [X, ROW],
        {},
        lambda: (X.array + ROW)[..., :12] * standard("Gelu", (X.array + ROW)[..., 12:]),
    ),
    (
        "BiasSoftmax",
        [X, random(2, 1, 24)],
        {"axis": 2, "is_inner_broadcast": 1},
        lambda: standard("Softmax", X.array + random(2, 1, 24)),
    ),
    (
        "BiasSoftmax",
        [X, random(5, 24)],
        {"is_inner_broadcast": 0},
        lambda: standard("Softmax", X.array + random(5, 24), opset=11),
    ),
    (
        "GemmFastGelu",
        [X, random(24, 24), ROW],
        {},
        lambda: standard("Gelu", X.array @ random(24, 24) + ROW, approximate="tanh"),
    ),
    (
        "GroupNorm",
        [Fed(SIX), *GROUPS],
        {"groups": 2, "activation": 0, "channels_last": 0},
        lambda: group_norm(SIX),
    ),
    (
        "SkipGroupNorm",
        [Fed(last(SIX)), *GROUPS, SKIP, ROW[12:18]],
        {"groups": 2, "activation": 1},
        lambda: last(silu(group_norm(SIX + (SKIP + ROW[12:18])[..., None, None]))),
    ),
    (
        "NhwcConv",
        [Fed(last(IMAGE.array)), last(FILTERS), ROW[:4]],
        {"strides": [2, 1]},
        lambda: last(standard("Conv", IMAGE, FILTERS, ROW[:4], strides=[2, 1])),
    ),
    (
        "NhwcFusedConv",
        [Fed(last(IMAGE.array)), FILTERS, None, Fed(last(SUMMAND))],
        {"activation": "Tanh"},
        lambda: last(np.tanh(standard("Conv", IMAGE, FILTERS) + SUMMAND)),
    ),
    (*activated_conv("Silu"), lambda: silu(standard("Conv", IMAGE, FILTERS, ROW[:4]))),
    ("QLinearReduceMean", [*CODES, *RESULT], {"axes": [1, -1], "keepdims": 0}, mean_codes),
    ("MultiHeadAttention", [packed(X, OTHER, X)], HEADS, lambda: attended(X, OTHER, X)),
    ("MultiHeadAttention", [X, packed(OTHER, X)], HEADS, lambda: attended(X, OTHER, X)),
]


@pytest.mark.parametrize(("op_type", "operands", "attributes", "expected"), WITHOUT_A_CPU_KERNEL)
def test_it_matches_what_it_was_fused_from(op_type, operands, attributes, expected):
    assert_matches(interpreted(op_type, operands, attributes), [expected()])


@pytest.mark.parametrize(
    ("op_type", "operands", "attributes", "error", "message"),
    [
        ("Attention", QKV, {**HEADS, "do_rotary": 1}, UnsupportedError, "do_rotary"),
        ("Attention", [*QKV, None, PAST, None, i32(2)], HEADS, UnsupportedError, "past_sequence"),
        ("Attention", QKV, {"num_heads": 5}, ModelError, "24 features for 5 heads"),
        ("Attention", QKV, {}, ModelError, "'num_heads' is missing"),
        ("Attention", [X, random(24, 71)], HEADS, ModelError, "has 71 columns"),
        ("Attention", [*QKV, i32([1, 2, 3])], HEADS, ModelError, "the mask has 3 elements"),
        ("Attention", [*QKV, np.ones((2, 1, 5, 5), i32)], HEADS, ModelError, "rank 1, 2 or 3"),
        ("MultiHeadAttention", [X, X], HEADS, ModelError, "a key without a value"),
        ("MultiHeadAttention", [X, X, X, *[None] * 6, i32(0)], HEADS, UnsupportedError, "cache_"),
        ("GatedAdd", [X, X, X, random(24, 1)], {}, UnsupportedError, "gate_weight"),
        (*activated_conv("Mish"), ModelError, "activation must be one of"),
        (*activated_conv("Clip", 0.0), ModelError, "activation_params must have length 2"),
        (*activated_gemm("Elu"), ModelError, "Elu needs activation_alpha"),
        (*activated_gemm("Relu", beta=1.0), ModelError, "Relu does not take activation_beta"),
        ("QLinearConcat", [*RESULT, *CODES, *SIGNED], {"axis": 0}, ModelError, "must be uint8"),
        ("QLinearConcat", [*RESULT, *CODES[:2]], {"axis": 0}, ModelError, "then its scale"),
        (
            "BiasSoftmax",
            [X, random(5, 24)],
            {"axis": 2, "is_inner_broadcast": 1},
            ModelError,
            "fit",
        ),
        (
            "EmbedLayerNormalization",
            [IDS, None, TABLES[0], TABLES[2], None, ROW, ROW],
            {},
            ModelError,
            "5 tokens pass the 2 positions",
        ),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(op_type, operands, attributes, error, message):
    with pytest.raises(error, match=f"{op_type} 'it': .*{message}"):
        import_model(microsoft_node(op_type, operands, attributes)[0])


def test_the_schemas_have_all_of_onnx_runtimes_inputs_outputs_and_attributes():
    from onnxruntime.capi._pybind_state import get_all_operator_schema

    theirs = {(schema.domain, schema.name): schema for schema in get_all_operator_schema()}
    for domain, operators in SIGNATURES.items():
        # Some builds for Arm lack the blocked operators.
        for name in (
            name for name in operators if (domain, name) in theirs or "nchwc" not in domain
        ):
            wanted, (inputs, outputs, _) = theirs[domain, name], operators[name]
            counts = len(inputs.split()), len(outputs.split())
            assert counts == (len(wanted.inputs), len(wanted.outputs)), name
            types = {key: int(attribute.type) for key, attribute in wanted.attributes.items()}
            assert find_schema(domain, name, 1).attribute_types == types, name


@pytest.mark.parametrize("shape", [(), (6,), (2, 3)])
def test_a_scale_of_open_length_may_hold_one_element(target, shape):
    feeds = {"x": random(*shape), "scale": f32([0.013]), "zero": u8([100])}
    nodes = [
        node("QuantizeLinear", "x scale zero", "q"),
        node("DequantizeLinear", "q scale zero", "y"),
    ]
    model = make_model(nodes, feeds, "q y", shapes={"scale": ("scales",), "zero": (None,)})
    run = compile_for(model, target)
    assert_matches(run(feeds), onnx_runtime(model, feeds))
    with pytest.raises(InputError, match="QuantizeLinear"):
        run(feeds | {"scale": f32([0.013, 0.5])})

"""Files that bend the standard, and that ONNX Runtime runs: they give its answers."""

import numpy as np
import pytest
from onnx import AttributeProto, helper, numpy_helper

from tensorkiln.base.errors import InputError, ModelError
from tensorkiln.frontend.legacy_schemas import LEGACY_OPERATORS
from tensorkiln.graph.verifier import verify
from tests.support.interpreter import interpret
from tests.support.models import (
    Fed,
    assert_matches,
    import_model,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    single_node,
)

IMAGE, MATRIX, SCALAR = Fed(random(2, 3, 5, 4)), Fed(random(4, 3)), Fed(random())
THREE, TWICE = np.exp(random(3)), np.float32([1, 1, 2, 2])


def imported(model, feeds):
    graph = import_model(model)
    verify(graph)
    return interpret(graph, feeds.values())


def assert_agrees(model, feeds):
    """ONNX Runtime sees no input shapes, as its kernels accept more than its inference does."""
    results = imported(model, feeds)
    for info in model.graph.input:
        info.type.tensor_type.ClearField("shape")
    assert_matches(results, onnx_runtime(model, feeds))


LEGACY = [
    ("Affine", [MATRIX], {"alpha": 2.0, "beta": 0.5}),
    ("Crop", [IMAGE], {"border": [1, 2, 0, 1]}),
    ("Crop", [IMAGE], {"border": [1, 2, 0, 1], "scale": [1, 3]}),
    ("DynamicSlice", [IMAGE, ints(1), ints(-1), ints(2)], {}),
    ("ImageScaler", [IMAGE], {"scale": 2.0, "bias": [1.0, 2.0, 3.0]}),
    ("LayerNormalization", [IMAGE, random(5, 4), random(5, 4)], {"axis": 2, "results": 3}),
    ("MeanVarianceNormalization", [IMAGE], {}),
    ("MeanVarianceNormalization", [IMAGE], {"across_channels": 1}),
    ("MeanVarianceNormalization", [IMAGE], {"normalize_variance": 0}),
    ("MemcpyFromHost", [MATRIX], {}),
    ("MemcpyToHost", [MATRIX], {}),
    ("ParametricSoftplus", [MATRIX], {"alpha": 2.0, "beta": 0.5}),
    ("Scale", [MATRIX], {"scale": 3.0}),
    ("ScaledTanh", [MATRIX], {"alpha": 2.0, "beta": 0.5}),
    ("SimplifiedLayerNormalization", [MATRIX, THREE], {"epsilon": 0.1, "results": 2}),
    ("ThresholdedRelu", [MATRIX], {"alpha": 0.2}),
]


@pytest.mark.parametrize("opset", [1, 8])
@pytest.mark.parametrize(("op", "operands", "attributes"), LEGACY)
def test_operators_outside_the_standard(op, operands, attributes, opset):
    assert_agrees(*single_node(op, *operands, opset=opset, **attributes))


def test_every_legacy_operator_has_a_case():
    assert {op for op, _, _ in LEGACY} == set(LEGACY_OPERATORS)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("ArgMax", [SCALAR], {}),
        ("BatchNormalization", [IMAGE, *[THREE] * 4], {"opset": 9, "results": 5}),
        ("Compress", [MATRIX, np.array([1, 0, 1, 1, 1], bool)], {"axis": 0}),
        ("Compress", [MATRIX, np.array([[1, 0, 1]], bool)], {}),
        ("Concat", [Fed(random(0, 5)), MATRIX], {"axis": 0}),
        ("Constant", [], {"opset": 11, "value_int": 3}),
        ("ConstantOfShape", [ints(3, 2)[None]], {}),
        ("Conv", [IMAGE, random(2, 3, 3, 3)], {"auto_pad": ""}),
        ("DFT", [Fed(random(2, 8, 2))], {"opset": 17, "onesided": 1}),
        ("Expand", [MATRIX, ints(2, 4, 3)[None]], {}),
        ("GatherND", [MATRIX, np.zeros((2, 0), np.int64)], {}),
        ("LayerNormalization", [MATRIX, THREE], {"opset": 16}),
        ("LayerNormalization", [MATRIX, THREE], {"stash_type": 0}),
        ("MaxPool", [IMAGE], {"kernel_shape": [3, 3], "auto_pad": "VALID", "pads": [1] * 4}),
        ("MaxPool", [IMAGE], {"kernel_shape": [3, 3], "auto_pad": "SAME_UPPER", "pads": [2] * 4}),
        ("MeanVarianceNormalization", [Fed(random(2, 3, 4))], {}),
        ("Pad", [MATRIX, ints(1, 0, 0, 1)[None]], {}),
        ("PRelu", [Fed(random(4, 1)), THREE], {}),
        ("PRelu", [MATRIX, random(2, 1, 3)], {}),
        ("ReduceSum", [SCALAR, ints(-1)], {}),
        ("Relu", [MATRIX], {"__note": 1}),
        ("Reshape", [MATRIX], {"opset": 4, "shape": [0, 1, -1]}),
        ("Resize", [IMAGE, TWICE], {"opset": 10, "mode": "cubic"}),
        ("Resize", [IMAGE, None, TWICE[None]], {}),
        ("Resize", [IMAGE, None, Fed(random(0), ("n",)), ints(2, 3, 7, 7)], {}),
        ("Resize", [IMAGE, None, TWICE], {"coordinate_transformation_mode": "tf_crop_and_resize"}),
        ("RoiAlign", [IMAGE, np.float32([[0, 0, 3, 3]]), ints(1)], {"mode": "AVG"}),
        ("RMSNormalization", [MATRIX, THREE], {"opset": 23, "stash_type": 0}),
        ("SimplifiedLayerNormalization", [MATRIX, THREE], {}),
        ("Split", [MATRIX], {"opset": 18, "results": 2}),
        ("Split", [MATRIX, ints()], {"opset": 13, "results": 2}),
        ("Squeeze", [Fed(random(1, 3, 1)), ints()], {}),
        ("Squeeze", [Fed(random(1, 3, 1)), ints(0, -3)], {}),
        ("STFT", [Fed(random(2, 16)), np.int64(4), random(8)], {}),
    ],
)
def test_odd_nodes(op, operands, attributes):
    assert_agrees(*single_node(op, *operands, **attributes))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("Crop", [IMAGE], {"border": [3, 0, 2, 0]}, "the crop does not fit a dimension of 4"),
        ("Crop", [IMAGE], {"border": [0, 2, 0, 0], "scale": [4, 1]}, "the crop does not fit"),
        ("ImageScaler", [IMAGE], {"bias": [1.0]}, "bias has 1 elements for 3"),
        ("ScaledTanh", [MATRIX], {"beta": 1.0}, "attribute 'alpha' is missing"),
        ("Shrink", [Fed(ints(1))], {"bias": np.inf}, "int64 elements cannot be shifted"),
        ("Split", [MATRIX], {"results": 3}, "the parts cover 3 of a dimension of 4"),
    ],
)
def test_what_has_no_answer_is_refused(op, operands, attributes, message):
    with pytest.raises(ModelError, match=f"^{op} 'it': {message}"):
        import_model(single_node(op, *operands, **attributes)[0])


@pytest.mark.parametrize("is_fed", [False, True])
def test_center_crop_pad_takes_an_int32_shape(is_fed):
    shape = np.int32([2, 7])
    wide = single_node("CenterCropPad", IMAGE, shape.astype(np.int64), axes=[2, -1])
    narrow = single_node("CenterCropPad", IMAGE, Fed(shape) if is_fed else shape, axes=[2, -1])
    assert_matches(imported(*narrow), onnx_runtime(*wide))


def test_a_domain_without_its_import():
    assert_agrees(*single_node("Gelu", MATRIX, domain="com.microsoft"))
    model, feeds = single_node("Softmax", IMAGE)
    model.opset_import[0].CopyFrom(helper.make_opsetid("com.microsoft", 1))
    assert_agrees(model, feeds)


def test_an_empty_list_of_axes_resizes_them_all():
    model, feeds = single_node("Resize", IMAGE, None, TWICE)
    model.graph.node[0].attribute.add(name="axes", type=AttributeProto.INTS)
    assert_agrees(model, feeds)


def test_a_function_need_not_declare_its_attributes():
    leaky = node("LeakyRelu", "a", "r")
    leaky.attribute.add(name="alpha", ref_attr_name="slope", type=AttributeProto.FLOAT)
    function = helper.make_function(
        "own", "F", ["a"], ["r"], [leaky], [helper.make_opsetid("", 21)]
    )
    call, feeds = node("F", "x", "y", domain="own", slope=0.5, unused=1), {"x": MATRIX.array}
    assert_agrees(make_model([call], feeds, functions=[function]), feeds)


def test_the_last_initialiser_of_a_name_counts():
    model, feeds = single_node("Add", MATRIX, THREE)
    model.graph.initializer.append(numpy_helper.from_array(-THREE, "x1"))
    assert_agrees(model, feeds)


def reshaped(size_nodes, rest, shape, **others):
    """`x` takes a shape that starts with the computed `size`."""
    nodes = [*size_nodes, node("Concat", "size rest", "shape", axis=0)]
    nodes.append(node("Reshape", "x shape", "y"))
    constants = {"rest": ints(*rest), "four": ints(4)}
    shapes = {"x": shape} | dict.fromkeys(others, ("m",))
    return make_model(nodes, {"x": random(1), **others}, "y", constants, shapes)


@pytest.mark.parametrize("rest", [[4], [-1]])
def test_another_tensor_s_size_of_zero_copies_a_dimension(rest):
    model = reshaped([node("Shape", "z", "size")], rest, ("n", 4), z=random(1))
    for length in (0, 3):
        assert_agrees_at(model, x=random(3, 4), z=random(length))


@pytest.mark.parametrize(("rest", "rows"), [([6], 2), ([-1], 2), ([-1], 8)])
def test_a_quotient_of_zero_copies_a_dimension(rest, rows):
    nodes = [node("Shape", "x", "n", end=1), node("Div", "n four", "size")]
    assert_agrees_at(reshaped(nodes, rest, ("n", 6)), x=random(rows, 6))


@pytest.mark.parametrize("threshold", [0, 9])
def test_a_count_of_zero_copies_a_dimension(threshold):
    nodes = [node("NonZero", "x", "found"), node("Shape", "found", "n", start=1)]
    nodes += [node("Concat", "n open", "shape", axis=0), node("Reshape", "found shape", "y")]
    x = random(4, 3) > threshold
    assert_agrees_at(make_model(nodes, {"x": x}, "y", {"open": ints(-1)}), x=x)


def assert_agrees_at(model, **feeds):
    assert_matches(imported(model, feeds), onnx_runtime(model, feeds))


def test_regrouped_dimensions_stay_plain_and_are_checked():
    model = reshaped([node("Shape", "x", "size", start=1, end=2)], [-1], (1, "s", 6))
    assert str(import_model(model).outputs[0].type) == "float32[s, 6]"
    with pytest.raises(InputError, match="cannot stand for"):
        imported(model, {"x": random(1, 0, 6)})


def test_a_dimension_cut_into_blocks_stays_plain():
    nodes = [node("Shape", "x", "n", end=1), node("Div", "n four", "size")]
    graph = import_model(reshaped(nodes, [4, 6], ("n", 6)))
    assert str(graph.outputs[0].type) == "float32[n // 4, 4, 6]"

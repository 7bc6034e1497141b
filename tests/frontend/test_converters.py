"""What single nodes become, and how they are refused."""

import numpy as np
import pytest

from tensorkiln.base.errors import ModelError, UnsupportedError
from tensorkiln.frontend.limits import OLDEST_OPSET
from tensorkiln.frontend.registry import converters, find_converter
from tensorkiln.frontend.schemas import NEWEST_OPSET, find_schema
from tensorkiln.graph.verifier import verify
from tests.support.interpreter import interpret
from tests.support.models import (
    Fed,
    assert_matches,
    import_model,
    ints,
    onnx_runtime,
    random,
    single_node,
)

IMAGE, MATRIX, CHANNELS = Fed(random(1, 3, 5, 5)), Fed(random(4, 3)), np.exp(random(3))


@pytest.mark.gate
def test_converters_know_every_attribute_of_every_opset():
    unknown = {
        (op_type, name)
        for domain, op_type, _ in converters()
        for opset in range(OLDEST_OPSET, NEWEST_OPSET + 1)
        if (schema := find_schema(domain, op_type, opset))
        for name in schema.attribute_types.keys()
        - find_converter(domain, op_type, opset).attributes
    }
    assert unknown == {("Constant", "value_string"), ("Constant", "value_strings")}


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "operators"),
    [
        ("Conv", [IMAGE, random(4, 3, 3, 3), random(4)], {}, "conv add"),
        ("BatchNormalization", [IMAGE, *[CHANNELS] * 4], {}, "mul add"),
        ("Gemm", [MATRIX, random(5, 3), random(5)], {"transB": 1}, "matmul add"),
        ("Clip", [MATRIX, np.float32(0), np.float32(6)], {}, "max min"),
        ("ReduceMean", [MATRIX, ints(1)], {}, "reduce div"),
        ("AveragePool", [IMAGE], {"kernel_shape": [3, 3], "pads": [1] * 4}, "pool div"),
        ("Pow", [MATRIX, np.float32(2)], {}, "mul"),
        ("Gather", [MATRIX, np.int64(0)], {}, "slice reshape"),
        ("Einsum", [MATRIX, random(3, 2)], {"equation": "ij,jk"}, "matmul"),
        ("Dropout", [MATRIX], {}, ""),
    ],
)
def test_the_forms_that_passes_rely_on(op, operands, attributes, operators):
    graph = import_model(single_node(op, *operands, **attributes)[0])
    assert [node.op.name for node in graph.nodes] == operators.split()
    assert all(node.sources == (f"{op} 'it'",) for node in graph.nodes)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Clip", [MATRIX], {"opset": 7, "min": -0.5}),
        ("Slice", [MATRIX], {"opset": 9, "starts": [-3], "ends": [99], "axes": [0]}),
        ("Pad", [MATRIX], {"opset": 10, "pads": [1, 0, 0, 2], "value": 3.0}),
        ("Split", [MATRIX], {"opset": 11, "split": [1, 3], "results": 2}),
        ("Squeeze", [IMAGE], {"opset": 11}),
        ("Unsqueeze", [MATRIX], {"opset": 11, "axes": [-1, 0]}),
        ("ReduceSum", [IMAGE], {"opset": 11, "axes": [-1, 1]}),
        ("ReduceL2", [IMAGE], {"opset": 17, "axes": [2], "keepdims": 0}),
        ("LogSoftmax", [IMAGE], {"opset": 11}),
        ("Shrink", [MATRIX], {"opset": 9, "bias": 0.25}),
        ("BatchNormalization", [IMAGE, *[np.exp(random(3, 5, 5))] * 4], {"opset": 7, "spatial": 0}),
    ],
)
def test_older_opsets(op, operands, attributes):
    model, feeds = single_node(op, *operands, **attributes)
    graph = import_model(model)
    verify(graph)
    assert_matches(interpret(graph, feeds.values()), onnx_runtime(model, feeds))


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        (
            "Conv",
            [IMAGE, random(8, 4, 3, 3)],
            {},
            r"input has 3 channels but weight \[8, 4, 3, 3\]",
        ),
        ("Conv", [IMAGE, random(8, 3, 3, 3), random(7)], {}, "the bias has 7 elements for 8"),
        ("Conv", [IMAGE, random(8, 3, 3, 3)], {"strides": [0, 1]}, "strides must be at least 1"),
        ("Conv", [IMAGE, random(8, 3, 3, 3)], {"stride": [1, 1]}, ".* Did you mean 'strides'"),
        (
            "Conv",
            [IMAGE, random(8, 3, 3, 3)],
            {"group": 1.0},
            ".* must be of type int, but is float",
        ),
        ("Conv", [IMAGE], {}, "it has 1 input, but must have at least 2"),
        ("Conv", [IMAGE, None, CHANNELS], {}, "input W is missing"),
        ("MaxPool", [IMAGE], {}, "attribute 'kernel_shape' is missing"),
        ("MaxPool", [IMAGE], {"kernel_shape": [9, 9]}, "the window is larger"),
        ("MaxPool", [IMAGE], {"kernel_shape": [1, 1], "strides": [1, 1 << 62]}, ".* the limit"),
        ("SoftmaxCrossEntropyLoss", [MATRIX, ints(0, 0, 0, 0)], {"reduction": "max"}, "reduction"),
        ("Relu", [MATRIX], {"results": 2}, "it has 2 outputs, but must have 1"),
        ("Sqrt", [Fed(ints(1))], {}, "input X is int64, but Sqrt-13 takes float32"),
        ("Add", [MATRIX, ints(1)], {}, "input B is int64, but must have the type"),
        ("Add", [MATRIX, random(4)], {}, r"shapes \[4, 3\] and \[4\] cannot be broadcast"),
        ("MatMul", [MATRIX, MATRIX], {}, "the left has 3 columns but the right has 4 rows"),
        ("PRelu", [MATRIX, random(4)], {}, "slope .* cannot be broadcast"),
        ("Reshape", [MATRIX, ints(5, -1)], {}, "cannot reshape 12 elements"),
        ("Reshape", [MATRIX, ints(-1, -1)], {}, ".* more than once"),
        ("Squeeze", [MATRIX, ints(0)], {}, "axis 0 has size 4"),
        ("Slice", [MATRIX, ints(0), ints(1), ints(0), ints(0)], {}, "a step cannot be 0"),
        ("Split", [MATRIX], {"opset": 13, "results": 3}, "the parts cover 3 of a dimension of 4"),
        ("Gather", [MATRIX, np.int64(4)], {}, "index 4 is out of range"),
        ("Pad", [MATRIX, ints(0, 0, 0, 0)], {"mode": "mirror"}, "mode must be one of"),
        ("Einsum", [MATRIX], {"equation": "ijk"}, "'ijk' does not label"),
        ("ConstantOfShape", [ints(1 << 30, 1 << 30)], {}, ".* past the limit"),
    ],
)
def test_bad_nodes_are_named(op, operands, attributes, message):
    with pytest.raises(ModelError, match=f"^{op} 'it': {message}"):
        import_model(single_node(op, *operands, **attributes)[0])


def test_an_attribute_that_no_converter_knows_is_refused():
    with pytest.raises(UnsupportedError, match="attribute 'value_string' is not supported"):
        import_model(single_node("Constant", value_string="text")[0])

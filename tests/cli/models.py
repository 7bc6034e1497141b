"""Small ONNX models for the tests of the commands and the API."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

INPUT, OUTPUT = "my input:0", "/dense/[bold]出力"
WEIGHT = np.linspace(-1, 1, 32, dtype=np.float32).reshape(4, 8)


def dense_model():
    """relu(x @ WEIGHT), with an open batch size and awkward names."""
    return _model(
        [
            helper.make_node("MatMul", [INPUT, "weight"], ["product"], name="/dense/MatMul"),
            helper.make_node("Relu", ["product"], [OUTPUT], name="/dense/Relu"),
        ],
        helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, ["batch", 4]),
        helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, ["batch", 8]),
    )


def embedding_model():
    return _model(
        [helper.make_node("Gather", ["weight", "ids"], ["rows"], name="embed")],
        helper.make_tensor_value_info("ids", TensorProto.INT64, [20]),
        helper.make_tensor_value_info("rows", TensorProto.FLOAT, [20, 8]),
    )


def _model(nodes, graph_input, graph_output):
    weights = [numpy_helper.from_array(WEIGHT, "weight")]
    graph = helper.make_graph(nodes, "test", [graph_input], [graph_output], weights)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])

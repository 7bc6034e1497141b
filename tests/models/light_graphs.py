"""The real convolutional networks that ship in the `onnx` package, given weights worth testing.

As shipped, each weight is one constant, so every class gets the same score.
"""

from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

FOLDER = Path(onnx.__file__).parent / "backend/test/data/light"


def light_graph(name):
    """The network up to its softmax, which would hide errors in all but the top score."""
    model = onnx.load(FOLDER / f"light_{name}.onnx")
    graph, rng = model.graph, np.random.default_rng(0)
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    inputs = [value for value in graph.input if value.name not in stored]
    nodes = [node for node in graph.node if node.op_type != "ConstantOfShape"]
    factors = _factors(nodes)
    for node in graph.node:
        if node.op_type == "ConstantOfShape":
            (name,), shape = node.output, tuple(stored[node.input[0]])
            stored[name] = _weight(rng, shape, name in factors).astype(np.float32)
    output = nodes.pop().input[0] if nodes[-1].op_type == "Softmax" else graph.output[0].name
    read = {name for node in nodes for name in node.input}
    weights = [numpy_helper.from_array(x, name) for name, x in stored.items() if name in read]
    graph = onnx.helper.make_graph(nodes, "light", inputs, [onnx.ValueInfoProto(name=output)])
    graph.initializer.extend(weights)
    return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=7)


def _factors(nodes):
    """The names of scales and variances, which have to be near one."""
    names = set()
    for node in reversed(nodes):
        if node.op_type == "BatchNormalization":
            names |= {node.input[1], node.input[4]}
        elif node.op_type == "Mul" or (node.op_type == "Unsqueeze" and node.output[0] in names):
            names |= set(node.input)
    return names


def _weight(rng, shape, is_factor):
    if is_factor:
        return rng.uniform(0.7, 1.1, shape)
    extents = [extent for extent in shape if extent > 1]
    deviation = np.sqrt(2 / np.prod(extents[1:])) if len(extents) > 1 else 0.05
    return rng.standard_normal(shape, np.float32) * np.float32(deviation)

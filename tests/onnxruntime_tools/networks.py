"""A BERT, a CNN and an LSTM with seeded weights, spelled as PyTorch's exporter spells them."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

FLOAT, INT64 = TensorProto.FLOAT, TensorProto.INT64


class Draft:
    """Collects nodes and weights. Each method returns the name of its result."""

    def __init__(self):
        self.nodes, self.stored, self.rng = [], [], np.random.default_rng(0)

    def constant(self, value, dtype=np.float32):
        self.stored.append(
            numpy_helper.from_array(np.asarray(value, dtype), f"w{len(self.stored)}")
        )
        return self.stored[-1].name

    def ints(self, value):
        return self.constant(value, np.int64)

    def normal(self, deviation, *shape, mean=0):
        return self.constant(mean + deviation * self.rng.standard_normal(shape))

    def add(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [f"{name}_out"], name=name, **attributes))
        return f"{name}_out"

    def dense(self, x, inward, outward):
        product = self.add("MatMul", x, self.normal(inward**-0.5, inward, outward))
        return self.add("Add", product, self.normal(0.1, outward))

    def conv(self, x, inward, outward, size=1, stride=1, group=1):
        depth = inward // group
        w = self.normal((1.5 / depth) ** 0.5 / size, outward, depth, size, size)
        window = {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.add("Conv", x, w, self.normal(0.1, outward), group=group, **window)

    def layer_norm(self, x, width):
        scale, shift = self.normal(0.1, width, mean=1), self.normal(0.1, width)
        return self.add("LayerNormalization", x, scale, shift, axis=-1, epsilon=1e-12)

    def finish(self, inputs, outputs):
        declared = (
            [helper.make_tensor_value_info(name, *kind) for name, kind in each.items()]
            for each in (inputs, outputs)
        )
        graph = helper.make_graph(self.nodes, "network", *declared, self.stored)
        domains = {node.domain: 1 for node in self.nodes} | {"": 17}
        imports = [helper.make_opsetid(*entry) for entry in domains.items()]
        model = helper.make_model(graph, opset_imports=imports, ir_version=9)
        return onnx.shape_inference.infer_shapes(model)


def bert(layers=1, width=32, heads=4):
    d, tokens = Draft(), ("batch", "length")
    length = d.add("Gather", d.add("Shape", "input_ids"), d.ints(1), axis=0)
    ends = d.add("Unsqueeze", length, d.ints([0]))
    places = d.add("Slice", d.ints([range(64)]), d.ints([0]), ends, d.ints([1]), d.ints([1]))
    words = d.add("Gather", d.normal(1, 150, width), "input_ids")
    x = d.add("Add", words, d.add("Gather", d.normal(1, 2, width), "token_type_ids"))
    x = d.layer_norm(d.add("Add", x, d.add("Gather", d.normal(1, 64, width), places)), width)
    mask = d.add("Unsqueeze", d.add("Unsqueeze", "attention_mask", d.ints([1])), d.ints([2]))
    mask = d.add("Sub", d.constant(1), d.add("Cast", mask, to=FLOAT))
    mask = d.add("Mul", mask, d.constant(-10000))

    def by_head(x, order):
        split = d.add("Reshape", d.dense(x, width, width), d.ints([0, 0, heads, width // heads]))
        return d.add("Transpose", split, perm=order)

    for _ in range(layers):
        q, k, v = (by_head(x, order) for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]))
        scores = d.add("Div", d.add("MatMul", q, k), d.constant((width // heads) ** 0.5))
        mixed = d.add("MatMul", d.add("Softmax", d.add("Add", scores, mask), axis=3), v)
        mixed = d.add("Transpose", mixed, perm=[0, 2, 1, 3])
        mixed = d.dense(d.add("Reshape", mixed, d.ints([0, 0, width])), width, width)
        x = d.layer_norm(d.add("Add", mixed, x), width)
        wide = d.dense(x, width, 4 * width)
        gate = d.add("Add", d.add("Erf", d.add("Div", wide, d.constant(2**0.5))), d.constant(1))
        wide = d.add("Mul", d.add("Mul", wide, gate), d.constant(0.5))
        x = d.layer_norm(d.add("Add", d.dense(wide, 4 * width, width), x), width)
    inputs = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), (INT64, tokens))
    return d.finish(inputs, {x: (FLOAT, (*tokens, width))})


def bert_feeds(seed, batch=2, length=13):
    """The last row is padded on the right."""
    rng, mask = np.random.default_rng(seed), np.ones((batch, length), np.int64)
    mask[-1, length - length // 3 :] = 0
    ids, types = (rng.integers(0, most, mask.shape) for most in (150, 2))
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types}


def cnn(side=16):
    """It has a stem, a residual block, two branches, a gate and a head. 24 channels get padded."""
    d = Draft()
    x = d.add("Relu", d.conv("image", 3, 32, 3))
    x = d.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = d.add("LeakyRelu", d.conv(x, 32, 24, 3), alpha=0.1)
    x = d.add("Relu", d.add("Add", d.conv(y, 24, 32), x))
    left = d.add("Clip", d.conv(x, 32, 32, 3, group=32), d.constant(0), d.constant(6))
    right = d.add("AveragePool", d.conv(x, 32, 16), kernel_shape=[3, 3], pads=[1] * 4)
    x = d.add("Concat", left, d.add("Sigmoid", right), axis=1)
    gate = d.add("Sigmoid", d.conv(d.add("GlobalAveragePool", x), 48, 48))
    features = d.conv(d.add("Mul", x, gate), 48, 20)
    x = d.add("Flatten", d.add("GlobalAveragePool", features))
    x = d.add("Relu", d.add("Gemm", x, d.normal(0.3, 16, 20), d.normal(0.1, 16), transB=1))
    classes = d.add("Softmax", d.add("Gemm", x, d.normal(0.3, 16, 10), d.normal(0.1, 10)))
    half = side and side // 2
    outputs = {features: (FLOAT, (2, 20, half, half)), classes: (FLOAT, (2, 10))}
    return d.finish({"image": (FLOAT, (2, 3, side, side))}, outputs)


def cnn_feeds(seed, side=16):
    return {"image": np.random.default_rng(seed).standard_normal((2, 3, side, side), np.float32)}


def lstm(width=24, hidden=32):
    """It has a bidirectional layer, a forward one and a head."""
    d, x = Draft(), "frames"
    for inward, ways in ((width, 2), (2 * hidden, 1)):
        w, r = (d.normal(n**-0.5, ways, 4 * hidden, n) for n in (inward, hidden))
        attributes = {"hidden_size": hidden, "direction": ("forward", "bidirectional")[ways - 1]}
        x = d.add("LSTM", x, w, r, d.normal(0.1, ways, 8 * hidden), **attributes)
        x = d.add("Transpose", x, perm=[0, 2, 1, 3])
        x = d.add("Reshape", x, d.ints([0, 0, ways * hidden]))
    leading = "steps", "batch"
    outputs = {d.dense(x, hidden, 10): (FLOAT, (*leading, 10))}
    return d.finish({"frames": (FLOAT, (*leading, width))}, outputs)


def lstm_feeds(seed, steps=9, batch=2, width=24):
    return {
        "frames": np.random.default_rng(seed).standard_normal((steps, batch, width), np.float32)
    }

"""Small models for cuDNN and cuBLAS. Each function gives a model and its feeds."""

import numpy as np
from onnx import helper, numpy_helper

from tests.support.models import ints, make_model, node, random

HOPPER = "cuda -arch=sm_90 -libs=cudnn,cublas"


def _weights(*shape, terms, seed=0):
    return random(*shape, seed=seed) / np.float32(np.sqrt(terms))


def _with_tail(nodes, feeds, constants, tail, result_shape):
    """Adds a node for each word of `tail` after the value `t0`."""
    constants |= {"zero": np.float32(0), "six": np.float32(0.75), "three": np.float32(3)}
    for number, word in enumerate(tail.split()):
        if word == "residual":
            feeds["z"] = random(*result_shape, seed=5)
        operator, *more = {
            "bias": ("Add", "b"),
            "residual": ("Add", "z"),
            "clip": ("Clip", "zero", "six"),
            "scale": ("Div", "three"),
        }.get(word, (word.capitalize(),))
        nodes.append(node(operator, [f"t{number}", *more], f"t{number + 1}"))
    return make_model(nodes, feeds, nodes[-1].output, constants), feeds


def conv(image=(2, 6, 9, 8), filters=4, size=3, tail="", fed_filters=False, **attributes):
    axes, depth = len(image) - 2, image[1] // attributes.get("group", 1)
    feeds, constants = {"x": random(*image)}, {"b": random(filters, *[1] * axes)}
    shape = filters, depth, *[size] * axes
    (feeds if fed_filters else constants)["w"] = _weights(*shape, terms=depth * size**axes)
    attributes.setdefault("pads", [size // 2] * 2 * axes)
    nodes = [node("Conv", "x w", "t0", **attributes)]
    return _with_tail(nodes, feeds, constants, tail, (image[0], filters, *image[2:]))


def product(left=(5, 12), right=(12, 7), tail="", fed_right=False, orders=(None, None)):
    """`orders` transposes each operand first."""
    operands = {"x": random(*left), "w": _weights(*right, terms=max(right), seed=1)}
    nodes, names, seen = [], [], []
    for (name, array), order in zip(operands.items(), orders, strict=True):
        nodes += [node("Transpose", name, f"{name}t", perm=order)] if order else []
        names.append(f"{name}t" if order else name)
        seen.append(array.transpose(order) if order else array)
    shape = np.matmul(*seen).shape
    constants = {"b": random(shape[-1])} | ({} if fed_right else {"w": operands.pop("w")})
    return _with_tail([*nodes, node("MatMul", names, "t0")], operands, constants, tail, shape)


def residual_network(width=48):
    """A stem, two residual blocks, a pool and a head. It is wide enough to count as 16-bit."""
    feeds, nodes, constants = {"x": random(1, 3, 6, 6)}, [], {}

    def layer(source, result, channels, size, stride=1):
        shape, seed = (width, channels, size, size), len(nodes)
        constants[f"{result}.w"] = _weights(*shape, terms=channels * size**2, seed=seed)
        constants[f"{result}.b"] = random(width, seed=seed)
        window = {"pads": [size // 2] * 4, "strides": [stride] * 2}
        nodes.append(node("Conv", [source, f"{result}.w", f"{result}.b"], result, **window))

    layer("x", "stem", 3, 3)
    nodes.append(node("Relu", "stem", "a"))
    layer("a", "inner", width, 3)
    nodes += [node("Add", "inner a", "sum"), node("Relu", "sum", "b")]
    layer("b", "main", width, 3, 2)
    layer("b", "shortcut", width, 1, 2)
    nodes += [node("Add", "main shortcut", "joined"), node("Relu", "joined", "c")]
    nodes += [node("GlobalAveragePool", "c", "pooled"), node("Flatten", "pooled", "flat")]
    nodes.append(node("Gemm", "flat head head.b", "y", transB=1))
    constants |= {"head": _weights(10, width, terms=width), "head.b": random(10)}
    return make_model(nodes, feeds, "y", constants), feeds


def encoder(batch=1, length=6, width=128, heads=4):
    """One layer of a transformer."""
    feeds, nodes = {"x": random(batch, length, width)}, []
    constants = {"split": ints(batch, length, heads, -1), "join": ints(batch, length, width)}
    constants |= {"root": np.float32(4), "gain": random(width, seed=3)}

    def dense(source, result):
        constants[f"{result}.w"] = _weights(width, width, terms=width, seed=len(nodes))
        constants[f"{result}.b"] = random(width, seed=len(nodes))
        nodes.append(node("MatMul", [source, f"{result}.w"], f"{result}.p"))
        nodes.append(node("Add", [f"{result}.p", f"{result}.b"], result))

    nodes.append(node("LayerNormalization", "x gain", "normal"))
    for name, order in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3])):
        dense("normal", name)
        nodes.append(node("Reshape", [name, "split"], f"{name}.split"))
        nodes.append(node("Transpose", f"{name}.split", f"{name}.heads", perm=order))
    nodes += [node("MatMul", "q.heads k.heads", "scores"), node("Div", "scores root", "scaled")]
    nodes += [node("Softmax", "scaled", "shares"), node("MatMul", "shares v.heads", "mixed")]
    nodes.append(node("Transpose", "mixed", "rows", perm=[0, 2, 1, 3]))
    nodes.append(node("Reshape", "rows join", "context"))
    dense("context", "attended")
    nodes.append(node("Add", "attended x", "middle"))
    dense("middle", "up")
    nodes.append(node("Gelu", "up", "active"))
    dense("active", "y")
    return make_model(nodes, feeds, "y", constants), feeds


def as_type(model, feeds, dtype):
    """The model and feeds with their floats in another type."""
    code, copy = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), type(model)()
    copy.CopyFrom(model)
    copy.opset_import[0].version = 22  # The first with bfloat16 convolution.
    for stored in copy.graph.initializer:
        if (array := numpy_helper.to_array(stored)).dtype != np.int64:
            stored.CopyFrom(numpy_helper.from_array(array.astype(dtype), stored.name))
    for declared in copy.graph.input:
        declared.type.tensor_type.elem_type = code
    return copy, {name: x.astype(dtype) for name, x in feeds.items()}

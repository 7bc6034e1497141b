"""Graphs of any length or width, each with its feeds and the result that NumPy gives."""

import numpy as np

from tests.support.models import ints, make_model, node, random


def _chain(steps, length, x, constants, shapes=None):
    """Each step is an operator, its other operands, and the same as a function.

    The operand `back` is the previous step's input.
    """
    nodes, before, y = [], x, x
    for number in range(length):
        op_type, others, function = steps[number % len(steps)]
        inputs = [f"v{number}", *(name.replace("back", f"v{number - 1}") for name in others)]
        nodes.append(node(op_type, inputs, [f"v{number + 1}"]))
        before, y = y, function(y, before) if "back" in others else function(y)
    return make_model(nodes, {"v0": x}, [f"v{length}"], constants, shapes), {"v0": x}, y


def elementwise_chain(length):
    """In integers, which wrap but never round, so that every node shows in the result."""
    x, c = random(4, 8, dtype=np.int64), random(8, dtype=np.int64) | 1
    steps = [
        ("Mul", ["c"], lambda y: y * c),
        ("Add", ["v0"], lambda y: y + x),
        ("Neg", [], np.negative),
        ("BitwiseXor", ["c"], lambda y: y ^ c),
    ]
    return _chain(steps, length, x, {"c": c})


def mixed_chain(length, shapes=None):
    x, w = random(4, 8, dtype=np.int64), random(8, 8, dtype=np.int64)
    steps = [
        ("MatMul", ["w"], lambda y: y @ w),
        ("BitwiseXor", ["v0"], lambda y: y ^ x),
        ("ReduceMax", ["last"], lambda y: y.max(-1, keepdims=True)),
        ("Sub", ["back"], np.subtract),
        ("Reshape", ["folded"], lambda y: y.reshape(-1, 2, 4)),
        ("Transpose", [], np.transpose),
        ("Reshape", ["flat"], lambda y: y.reshape(-1, 8)),
        ("Add", ["v0"], lambda y: y + x),
    ]
    constants = {"w": w, "last": ints(-1), "folded": ints(-1, 2, 4), "flat": ints(-1, 8)}
    return _chain(steps, length, x, constants, shapes)


def symbolic_chain(length):
    return mixed_chain(length, {"v0": ("n", 8)})


def _wide(op_type, width, combine, **attributes):
    feeds = {f"x{j}": random(2, 3, seed=j).round() for j in range(width)}
    nodes = [node("Abs", [name], [f"{name}'"]) for name in feeds]
    nodes.append(node(op_type, [f"{name}'" for name in feeds], "y", **attributes))
    return make_model(nodes, feeds), feeds, combine(list(map(np.abs, feeds.values())))


def wide_concat(width):
    return _wide("Concat", width, lambda parts: np.concatenate(parts, 1), axis=1)


def wide_sum(width):
    return _wide("Sum", width, sum)


def wide_split(width):
    x, parts = random(3, 2 * width), [f"part{j}" for j in range(width)]
    nodes = [
        node("Split", "x", parts, axis=1, num_outputs=width),
        node("Max", parts, "y"),
    ]
    return make_model(nodes, {"x": x}), {"x": x}, x.reshape(3, width, 2).max(1)


def wide_fan_out(width):
    """One product with many readers, whose results all stay alive until the end."""
    x, w = random(4, 8, dtype=np.int64), random(8, 8, dtype=np.int64)
    constants = {f"w{j}": random(8, 1 + j % 3, dtype=np.int64, seed=j) for j in range(width)}
    nodes = [node("MatMul", "x w", "shared")]
    nodes += [node("MatMul", ["shared", name], [f"{name}'"]) for name in constants]
    nodes.append(node("Concat", [f"{name}'" for name in constants], "y", axis=1))
    y = x @ w @ np.concatenate(list(constants.values()), 1)
    return make_model(nodes, {"x": x}, "y", {"w": w, **constants}), {"x": x}, y

"""Runs a graph with the compile-time evaluator: what its operators mean, with no code generated."""

import numpy as np

from tensorkiln.base.errors import InputError
from tensorkiln.graph.inference import infer
from tensorkiln.ir.evaluate import evaluate, evaluate_index
from tensorkiln.ir.index import LIMIT, Symbol


def interpret(graph, arrays):
    values = dict(zip(graph.inputs, arrays, strict=True))
    symbols = {
        dim: size
        for value, array in values.items()
        for dim, size in zip(value.shape, array.shape, strict=True)
        if isinstance(dim, Symbol)
    }

    def read(value):
        return values[value] if value.data is None else value.data

    for node in graph.nodes:
        operands, attributes = [read(value) for value in node.inputs], node.attributes
        if node.op.name == "require":
            if any(evaluate_index(margin, symbols) < 0 for margin in attributes["margins"]):
                raise InputError(str(attributes["message"]))
        elif node.op.name == "define":
            symbols[attributes["defines"][0]] = evaluate_index(attributes["value"], symbols)
        elif node.op.name == "bind":
            sizes = np.clip(operands[0], -LIMIT, LIMIT).ravel().tolist()
            symbols.update(zip(attributes["defines"], sizes, strict=True))
            if any(symbols[bound] < bound.low for bound in attributes["defines"]):
                raise InputError(f"sizes cannot be {sizes}")
        else:
            inferred = infer(node.op, [value.type for value in node.inputs], attributes)
            known = dict(zip(inferred.operands, operands, strict=True))
            values.update(
                zip(node.outputs, evaluate(inferred.results, known, symbols), strict=True)
            )
    return [read(value) for value in graph.outputs]

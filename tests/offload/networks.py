"""Seeded random networks of convolutions and pools, with odd channels, branches and residuals."""

import numpy as np

from tests.support.models import make_model, node, random


def random_network(seed):
    rng, nodes, constants = np.random.default_rng(seed), [], {}
    channels = {"x": int(rng.choice([3, 8, 13]))}
    constants |= {"zero": np.float32(0), "six": np.float32(6), "two": np.float32(2)}

    def add(operator, operands, width, **attributes):
        nodes.append(node(operator, operands, name := f"t{len(nodes)}", **attributes))
        channels[name] = width
        return name

    for number in range(rng.integers(4, 10)):
        source = list(channels)[-min(rng.geometric(0.4), len(channels))]
        width, size = channels[source], int(rng.choice([1, 3]))
        window = {"kernel_shape": [size] * 2, "pads": [size // 2] * 4}
        kind = str(rng.choice(["Conv", "Conv", "depthwise", "MaxPool", "AveragePool", "MatMul"]))
        if kind in ("Conv", "depthwise"):
            filters = int(rng.choice([5, 13, 16, 24])) if kind == "Conv" else width
            groups = 1 if kind == "Conv" else width
            weights = random(filters, width // groups, size, size, seed=number)
            constants[f"w{number}"] = weights / np.float32(np.sqrt(weights[0].size))
            constants[f"b{number}"] = random(filters, seed=number)
            operands, width = [source, f"w{number}", f"b{number}"], filters
            last = add("Conv", operands, width, group=groups, **window)
        elif kind == "MatMul":
            constants[f"w{number}"] = random(7, 7, seed=number) / 3
            last = add(kind, [source, f"w{number}"], width)
        else:
            last = add(kind, [source], width, **window)
        for _ in range(rng.integers(3)):
            other = str(rng.choice([name for name, n in channels.items() if n == width]))
            tails = [("Relu",), ("Clip", "zero", "six"), ("Add", "two"), ("Tanh",)]
            # Products of activations would grow until rounding alone broke the comparison.
            constants[scales := f"scales{len(nodes)}"] = random(width, 1, 1, seed=number)
            operator, *more = [*tails, ("Add", other), ("Mul", scales)][rng.integers(6)]
            last = add(operator, [last, *more], width)
    read = {name for each in nodes for name in each.input}
    outputs = [x for x in list(channels)[1:] if x not in read or rng.random() < 0.1]
    feeds = {"x": random(int(rng.integers(1, 3)), channels["x"], 6, 7)}
    return make_model(nodes, feeds, outputs, constants), feeds

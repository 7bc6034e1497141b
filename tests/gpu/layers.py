"""Small layers with ragged edges, which between them take every path of the GPU's schedules."""

import numpy as np

from tensorkiln.targets.kind import algorithms_of
from tests.support.models import Fed, make_model, node, random, single_node
from tests.tuning.models import choices_of

OPEN_SIZE = 19


def _attention(keys):
    feeds = {"q": random(2, 19, 8), "k": random(2, 8, 19), "v": random(2, 19, 12)}
    shapes = {"q": (2, keys, 8), "k": (2, 8, keys), "v": (2, keys, 12)}
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    return make_model(nodes, feeds, shapes=shapes), feeds


def _conv(x, w, **attributes):
    return single_node("Conv", Fed(random(*x)), random(*w), **attributes)


LAYERS = {
    "matmul": lambda: single_node("MatMul", Fed(random(37, 40)), random(40, 20)),
    "deep matmul": lambda: single_node("MatMul", Fed(random(3, 1024)), random(1024, 9)),
    "open matmul": lambda: single_node(
        "MatMul", Fed(random(2, 19, 19), (2, "n", "n")), Fed(random(2, 19, 5), (2, "n", 5))
    ),
    "conv": lambda: _conv((2, 5, 7, 6), (12, 5, 3, 3), pads=[1] * 4, strides=[1, 2]),
    "grouped conv": lambda: _conv((1, 8, 6, 6), (24, 4, 1, 3), group=2),
    "depthwise": lambda: _conv((1, 6, 9, 7), (6, 1, 3, 3), group=6, pads=[1] * 4),
    "softmax": lambda: single_node("Softmax", Fed(random(3, 150))),
    "normalisation": lambda: single_node(
        "LayerNormalization", Fed(random(19, 70), ("n", 70)), random(70), random(70, seed=1)
    ),
    "argmax": lambda: single_node("ArgMax", Fed(random(3, 90, dtype=np.int8)), axis=1),
    "attention": lambda: _attention(19),
    "open attention": lambda: _attention("n"),
}


def scheduled(name, target, decide=lambda problem, algorithm: {}):
    """The layer's one schedule, and the sizes to run it at."""
    ((problem, algorithm),) = choices_of(LAYERS[name]()[0], target)[1].values()
    schedule = algorithms_of(problem.target)[algorithm].scheduled(
        problem, decide(problem, algorithm)
    )
    return schedule, dict.fromkeys(problem.workload.symbols, OPEN_SIZE)

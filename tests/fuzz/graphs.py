"""A random valid ONNX graph for each seed, with the outputs that both oracles give for it."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.fuzz.draft import RUNS, Draft, is_fixed
from tests.fuzz.moves import MOVES, TYPES
from tests.fuzz.operands import data, dim
from tests.support.models import make_model

_ATTEMPTS = 80


@dataclass
class RandomGraph:
    model: onnx.ModelProto
    feeds: list[dict[str, np.ndarray]]
    expected: list[list[np.ndarray]]
    """For each of `feeds`."""
    closed: onnx.ModelProto
    """The model with the first feeds as initialisers."""


def random_graph(seed, weighted_moves=MOVES, is_fast=False):
    g = Draft(seed, is_fast)
    while not (newest := g.attempt(_first_input)):
        pass
    moves, weights = list(weighted_moves), np.array(list(weighted_moves.values()))
    ends, wanted = [], g.between(2, 14)
    for _ in range(_ATTEMPTS):
        x = newest if g.chance(0.8) else g.choose(g.inputs[0], *g.results)
        if result := g.attempt(moves[g.rng.choice(len(moves), p=weights / weights.sum())], x):
            ends, newest, wanted = [*ends, result], result, wanted - 1
        if not wanted:
            break
    read = {name for node in g.nodes for name in node.input}
    outputs = [x for x in ends if x.name not in read or g.chance(0.1)] or [newest]
    return _finished(g, outputs)


def _first_input(g):
    symbolic, empty = g.choose(0, 0, 0.5), g.choose(0, 0, 0, 0.15)
    style = g.choose("image", "image", "tokens", "small", "small", "features")
    style = g.choose("tokens", "features") if g.is_fast else style
    if style == "features":
        pixels = [tuple(n + 6 for n in dim(g, g.chance(0.3), symbolic)) for _ in range(2)]
        dims = (g.choose((1,) * RUNS, dim(g, False, symbolic, empty)), dim(g, True), *pixels)
    elif style == "image":
        is_large = g.chance(0.4)
        pixels = [dim(g, is_large, symbolic) for _ in range(g.choose(2, 2, 2, 1))]
        batch = g.choose((1,) * RUNS, dim(g, False, symbolic, empty))
        dims = (batch, dim(g, g.chance(0.6)), *pixels)
    elif style == "tokens":
        batch = [dim(g, False, symbolic, empty) for _ in range(g.between(0, 2))]
        dims = (*batch, dim(g, True, symbolic, empty), dim(g, True, symbolic / 3))
    else:
        dims = [dim(g, g.chance(0.15), symbolic, empty) for _ in range(g.between(0, 5))]
    dtype = g.choose(*TYPES, "int64") if g.chance(0.6 if style == "small" else 0.1) else "float32"
    return data(g, dims, dtype, fed=True, special=0.15)


def _finished(g, outputs):
    names, constants = [x.name for x in outputs], {x.name: x.arrays[0] for x in g.constants}
    feeds = [{x.name: x.arrays[run] for x in g.inputs} for run in range(RUNS)]
    shapes = {
        x.name: [each[0] if is_fixed(each) else "n" + "_".join(map(str, each)) for each in x.dims]
        for x in g.inputs
    }
    return RandomGraph(
        make_model(g.nodes, feeds[0], names, constants, shapes),
        feeds,
        [[x.arrays[run] for x in outputs] for run in range(RUNS)],
        make_model(g.nodes, {}, names, constants | feeds[0]),
    )

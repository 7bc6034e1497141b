"""Optimisations never change a result. `--seeds 0:1000` runs more graphs than the everyday few."""

import onnx
import pytest

import tensorkiln as tk
from tests.fuzz.draft import assert_close
from tests.fuzz.fast_moves import FAST_MOVES
from tests.fuzz.graphs import random_graph
from tests.fuzz.sharing_moves import SHARING_MOVES
from tests.support.models import run_anywhere

SLOW_SEEDS = {3, 4, 7, 10, 13}
"""These graphs take three quarters of the time of the first sixteen."""
USUAL_SEEDS = [pytest.param(n, marks=[pytest.mark.gate] * (n in SLOW_SEEDS)) for n in range(16)]
FULL_SEEDS = range(200)


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        usual = FULL_SEEDS if metafunc.config.getoption("full") else USUAL_SEEDS
        metafunc.parametrize("seed", metafunc.config.getoption("seeds") or usual)
    for name in {"sharing_seed", "fast_seed"}.intersection(metafunc.fixturenames):
        usual = range(60 if metafunc.config.getoption("full") else 3)
        metafunc.parametrize(name, metafunc.config.getoption("seeds") or usual)


def test_a_random_graph_matches_both_oracles_compiled_and_folded(seed, target):
    graph = random_graph(seed)
    _check_compiled(graph, target)
    assert_close(run_anywhere(tk.compile(graph.closed, target), {}), graph.expected[0])


def test_a_graph_whose_values_share_buffers_matches_both_oracles(sharing_seed, target):
    _check_compiled(random_graph(sharing_seed, SHARING_MOVES), target)


@pytest.mark.cpu
def test_a_graph_with_fast_precision_keeps_its_tolerance(fast_seed, target):
    graph = random_graph(fast_seed, FAST_MOVES, is_fast=True)
    _check_compiled(graph, tk.Target({**target.to_json(), "precision": "fast"}))


def _check_compiled(graph, target):
    print(onnx.printer.to_text(_without_weights(graph.model)))
    compiled = tk.compile(graph.model, target)
    for feeds, expected in zip(graph.feeds, graph.expected, strict=True):
        assert_close(run_anywhere(compiled, feeds), expected, is_fast=target.is_fast)


def test_a_seed_always_gives_the_same_graph():
    assert random_graph(3).model == random_graph(3).model != random_graph(4).model


def _without_weights(model):
    outline = onnx.GraphProto()
    outline.CopyFrom(model.graph)
    for tensor in outline.initializer:
        if len(tensor.raw_data) > 80:
            tensor.ClearField("raw_data")
    return outline

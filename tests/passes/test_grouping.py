"""Fusion follows the chains that it is offered, and never joins nodes of two places."""

import pytest

from tensorkiln.graph.chain import Chain
from tensorkiln.graph.place import ON_DEVICE, Site
from tensorkiln.graph.workload import Workload
from tensorkiln.passes.fuse import fuse
from tests.support.models import import_model, make_model, node, random

TWO_LAYERS = Chain({"up": "matmul", "down": "matmul"}, lambda parts: True)


def perceptron():
    nodes = [
        node("Neg", "x", "n"),
        node("MatMul", "n a", "h"),
        node("Abs", "h", "r"),
        node("MatMul", "r b", "y"),
    ]
    weights = {"a": random(8, 16), "b": random(16, 4)}
    return import_model(make_model(nodes, {"x": random(2, 8)}, constants=weights))


def kernels(graph, *chains):
    fused = fuse(graph, {Site.HOST: chains})
    return [" ".join(x.op.name for x in kernel.subgraphs[0].nodes) for kernel in fused.nodes]


def test_a_chain_joins_anchor_operators_only_where_it_holds():
    assert kernels(perceptron(), TWO_LAYERS) == ["neg matmul abs matmul"]
    never = TWO_LAYERS.where(lambda parts: parts["up"].outputs[0].shape[1] > 16)
    assert kernels(perceptron(), never) == ["neg matmul abs", "matmul"]


def test_a_chain_gives_back_its_parts_by_name():
    (kernel,) = fuse(perceptron(), {Site.HOST: [TWO_LAYERS]}).nodes
    parts = TWO_LAYERS.parts_of(Workload.of(kernel)[0])
    assert {name: x.results[0].shape for name, x in parts.items()} == {
        "up": (2, 16),
        "down": (2, 4),
    }
    assert TWO_LAYERS.parts_of(Workload.of(fuse(perceptron(), {}).nodes[0])[0]) == {}


@pytest.mark.parametrize(
    ("moved", "expected"),
    [
        (0, ["neg", "matmul abs matmul"]),
        (2, ["neg matmul", "abs", "matmul"]),
        (3, ["neg matmul abs", "matmul"]),
    ],
)
def test_a_node_on_the_device_shares_no_kernel_with_the_host(moved, expected):
    graph = perceptron()
    graph.nodes[moved].place = ON_DEVICE
    assert kernels(graph, TWO_LAYERS) == expected

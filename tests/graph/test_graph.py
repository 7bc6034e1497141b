import numpy as np
import pytest

from tensorkiln import pipeline
from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.errors import InternalError
from tensorkiln.graph.builder import Builder
from tensorkiln.graph.ir import Graph, TensorType
from tensorkiln.graph.pattern import anything, matches, number, op
from tensorkiln.graph.printer import format_graph
from tensorkiln.graph.verifier import verify
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import symbol
from tensorkiln.passes.fuse import fuse


def small_graph(rows="rows", factor=2.0):
    b = Builder()
    x = b.input("the input", TensorType(FLOAT32, (symbol(rows), 6)))
    b.sources = ("Mul 'twice'",)
    scaled = b.apply("mul", factor, x)
    b.sources = ()
    return b.finish([b.apply("matmul", scaled, b.constant(np.ones((6, 2), np.float32)))])


def test_printing():
    assert format_graph(small_graph()) == (
        "graph(%'the input': float32[rows, 6]):\n"
        "  %0: float32[rows, 6] = mul(float32(2.0), %'the input')  # Mul 'twice'\n"
        "  %1: float32[rows, 2] = matmul(%0, const float32[6, 2])\n"
        "  return %1\n"
    )


def test_the_verifier_finds_a_wrong_order_a_wrong_type_and_an_unbound_symbol():
    verify(graph := small_graph())
    graph.nodes = graph.nodes[::-1]
    with pytest.raises(InternalError, match="nothing before it defines"):
        verify(graph)
    for shape, message in (((symbol("rows"), 3), "operator gives"), ((symbol("n"), 2), "bound")):
        graph = small_graph()
        graph.outputs[0].type = TensorType(FLOAT32, shape)
        with pytest.raises(InternalError, match=message):
            verify(graph)


def test_the_verifier_finds_a_result_that_no_node_computes():
    graph = small_graph()
    graph.nodes = graph.nodes[:-1]
    with pytest.raises(InternalError, match=r"the graph's result reads .* nothing before it"):
        verify(graph)


def test_the_verifier_finds_a_value_that_is_defined_twice():
    graph = small_graph()
    graph.nodes = [graph.nodes[0], *graph.nodes]
    with pytest.raises(InternalError, match="does not own its results"):
        verify(graph)


@pytest.mark.parametrize("data", [np.ones((6, 3), np.float32), np.ones((6, 2), np.float64)])
def test_the_verifier_finds_a_constant_whose_data_has_another_type(data):
    graph = small_graph()
    graph.nodes[-1].inputs[1].data = data
    with pytest.raises(InternalError, match="whose data has another type"):
        verify(graph)


def test_the_verifier_looks_inside_kernels():
    verify(fused := fuse(small_graph(), {}))
    (body,) = fused.nodes[-1].subgraphs
    body.nodes = body.nodes[:-1]
    with pytest.raises(InternalError, match="nothing before it defines"):
        verify(fused)


def test_patterns_know_which_operators_commute():
    graph = small_graph()
    scaled, x = graph.nodes[0].outputs[0], anything("x")
    assert list(matches(x * number(2), scaled)) == [{"x": graph.inputs[0]}]
    assert not list(matches(x * number(3) | x * x, scaled))
    assert not list(matches(op("matmul", anything(), x * number(2)), graph.outputs[0]))


def test_a_workload_ignores_names_but_not_scalars():
    def workload(*arguments):
        return Workload.of(fuse(small_graph(*arguments), {}).nodes[0])[0]

    assert workload("a") == workload("b") != workload("a", 3.0)
    assert workload("a", 0.0) != workload("a", -0.0)


def test_the_pass_that_breaks_a_graph_is_named(monkeypatch):
    def drop_a_node(graph):
        return Graph(graph.inputs, graph.nodes[1:], graph.outputs)

    monkeypatch.setattr(pipeline, "PASSES", (drop_a_node,))
    with pytest.raises(InternalError, match=r"after `drop_a_node`, .* nothing before it defines"):
        pipeline.optimise(small_graph())

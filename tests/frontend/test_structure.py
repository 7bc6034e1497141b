"""Graphs as a whole: their order, names, inputs and functions."""

import numpy as np
import pytest
from onnx import AttributeProto, TensorProto, helper

from tensorkiln.base.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend import NeedsSpecialisingError
from tensorkiln.frontend.limits import MAX_NESTING
from tensorkiln.graph.verifier import verify
from tests.support.interpreter import interpret
from tests.support.models import import_model, make_model, node, random

X = {"x": np.float32([1, -2])}


def result(model):
    graph = import_model(model)
    verify(graph)
    return interpret(graph, [X["x"]])[0].tolist()


@pytest.mark.gate
def test_a_long_chain_in_reverse_order():
    nodes = [node("Neg", f"v{j}", f"v{j + 1}") for j in reversed(range(20_000))]
    graph = import_model(make_model(nodes, {"v0": X["x"]}, "v20000"))
    verify(graph)
    assert len(graph.nodes) == 20_000


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Neg", "z", "y", name="n")], "Neg 'n': nothing defines its input 'z'"),
        ([node("Neg", "x", "z")], "nothing defines the output 'y'"),
        ([node("Neg", "x", "y"), node("Abs", "x", "y")], "Abs for 'y': .* already defined"),
        ([node("Neg", "x", "x")], "'x' is already defined"),
        ([node("Add", "x z", "y"), node("Neg", "y", "z")], "part of a cycle"),
        ([node("Neg", "y", "y")], "part of a cycle"),
    ],
)
def test_bad_names(nodes, message):
    with pytest.raises(ModelError, match=message):
        import_model(make_model(nodes, X))


def test_unsupported_operators_are_listed_together():
    nodes = [node("Odd", "x", f"v{j}", name=f"odd{j}") for j in range(5)]
    nodes += [node("Fused", "x", "y", name="f", domain="acme"), node("RegexFullMatch", "x", "z")]
    model = make_model(nodes, X)
    model.opset_import.add(domain="acme", version=1)
    with pytest.raises(UnsupportedError) as caught:
        import_model(model)
    assert str(caught.value).splitlines() == [
        "these operators are not supported:",
        "  Odd (not in opset 21): 'odd0', 'odd1', 'odd2' and 2 more",
        "  RegexFullMatch: for 'z'",
        "  acme.Fused: 'f'",
    ]


def test_opsets_out_of_range():
    assert result(make_model([node("Neg", "x", "y")], X, opset=6)) == [-1, 2]
    with pytest.raises(UnsupportedError, match="before opset 7"):
        import_model(make_model([node("Add", "x x", "y")], X, opset=6))
    with pytest.raises(UnsupportedError, match="uses opset 1000"):
        import_model(make_model([node("Neg", "x", "y")], X, opset=1000))


def test_the_model_is_neither_changed_nor_believed():
    model = make_model([node("Neg", "x", "z"), node("Abs", "z", "y")], X, "y x")
    model.graph.value_info.append(helper.make_tensor_value_info("z", TensorProto.INT8, [9]))
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", TensorProto.INT8, [7, 7]))
    before = model.SerializeToString()
    graph = import_model(model, {"x": [2]})
    assert model.SerializeToString() == before
    assert [str(value.type) for value in graph.outputs] == ["float32[2]"] * 2
    assert graph.output_names == ("y", "x")


def test_an_initialiser_listed_as_an_input_is_a_constant():
    weights = {"w": np.float32([10, 20])}
    assert result(make_model([node("Add", "x w", "y")], X | weights, "y", weights)) == [11, 18]


def two_inputs(a=("n", None, 3), b=("n", -1, "a_1")):
    inputs = {"a": random(1), "b": random(1)}
    return make_model([], inputs, "a b", shapes={"a": a, "b": b})


def test_dimensions_that_never_meet_have_symbols_of_their_own():
    a, b = (value.shape for value in import_model(two_inputs()).inputs)
    assert len({*a, *b}) == 6


def test_a_given_shape_fixes_its_names_everywhere():
    a, b = (value.shape for value in import_model(two_inputs(), {"a": (np.int64(4), 0, 3)}).inputs)
    assert (a, b[0]) == ((4, 0, 3), 4)
    assert not isinstance(b[1], int)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"c": (1,)}, "the model's inputs are 'a', 'b'"),
        ({"a": (1, 2)}, r"has shape \[n, \?, 3\], but \[1, 2\] is given"),
        ({"a": (1, 2, 4)}, r"but \[1, 2, 4\] is given"),
        ({"a": (1, -2, 3)}, "whole numbers"),
        ({"a": (1, 2.5, 3)}, "whole numbers"),
        ({"a": 3}, "whole numbers"),
    ],
)
def test_bad_input_shapes(shapes, message):
    with pytest.raises(InputError, match=message):
        import_model(two_inputs(), shapes)


def test_an_input_without_a_rank_needs_a_shape():
    with pytest.raises(NeedsSpecialisingError, match="the shape of 'a'"):
        import_model(two_inputs(a=None))
    assert import_model(two_inputs(a=None), {"a": (5,)}).inputs[0].shape == (5,)


def function(name, nodes, inputs=("a",), opset=21, **fields):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("local", 1)]
    return helper.make_function("local", name, inputs, ["r"], nodes, imports, **fields)


def call(name, inputs="x", outputs="y", **attributes):
    return node(name, inputs, outputs, domain="local", **attributes)


def referring(caller, name, reference):
    caller.attribute.add(name=name, ref_attr_name=reference, type=AttributeProto.FLOAT)
    return caller


@pytest.mark.parametrize(("given", "slope"), [({}, 0.25), ({"outer": 3.0}, 3)])
def test_attribute_references_and_defaults(given, slope):
    leaky = referring(node("LeakyRelu", "a", "r"), "alpha", "inner")
    functions = [
        function("Inner", [leaky], attribute_protos=[helper.make_attribute("inner", 0.25)]),
        function(
            "Outer", [referring(call("Inner", "a", "r"), "inner", "outer")], attributes=["outer"]
        ),
    ]
    assert result(make_model([call("Outer", **given)], X, functions=functions)) == [1, -2 * slope]


def test_overloads():
    functions = [function("F", [node(op, "a", "r")], overload=op) for op in ("Neg", "Abs")]
    assert result(make_model([call("F", overload="Abs")], X, functions=functions)) == [1, 2]


def test_a_function_has_its_own_opset():
    old = function("F", [node("Clip", "a", "r", min=0.0)], opset=10)
    assert result(make_model([call("F")], X, functions=[old])) == [1, 0]


def test_an_input_left_out_of_a_call():
    clip = function("F", [node("Clip", "a least most", "r")], ["a", "least", "most"])
    model = make_model([call("F", ["x", "", "m"])], X, "y", {"m": np.float32(0)}, functions=[clip])
    assert result(model) == [0, -2]


def test_errors_name_the_call_and_the_node_inside():
    model = make_model(
        [call("F")], X, functions=[function("F", [node("Softmax", "a", "r", name="s", axis=4)])]
    )
    with pytest.raises(ModelError, match=r"local\.F for 'y': Softmax 's': axis 4"):
        import_model(model)


def test_recursion_is_refused():
    functions = [function(a, [call(b, "a", "r")]) for a, b in ("FG", "GF")]
    with pytest.raises(ModelError, match="recursive"):
        import_model(make_model([call("F")], X, functions=functions))


def nested(depth, calls=1):
    names = ["a", *(f"t{j}" for j in range(calls - 1)), "r"]
    functions = [function("F1", [node("Neg", "a", "r")])] + [
        function(f"F{level + 1}", [call(f"F{level}", *names[j : j + 2]) for j in range(calls)])
        for level in range(1, depth)
    ]
    return make_model([call(f"F{depth}")], X, functions=functions)


def test_nesting_and_expansion_are_limited():
    assert result(nested(MAX_NESTING)) == [-1, 2]
    for depth in (MAX_NESTING + 1, 2000):
        with pytest.raises(UnsupportedError, match="nest past the limit"):
            import_model(nested(depth))
    with pytest.raises(UnsupportedError, match="expand past the limit"):
        import_model(nested(40, calls=2))

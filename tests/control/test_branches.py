import numpy as np
import pytest
from onnx import helper

import tensorkiln as tk
from tensorkiln.base.errors import InputError, ModelError, UnsupportedError
from tensorkiln.frontend.limits import MAX_SUBGRAPH_NESTING
from tensorkiln.runtime.model import executable_of, package_of
from tests.support.models import check, compile_for, import_model, ints, make_model, node, random
from tests.support.subgraphs import branch, subgraph

YES, NO = np.array(True), np.array(False)
X = random(4, 3)


def both(**feeds):
    return [{"c": YES, **feeds}, {"c": NO, **feeds}]


def only(op, inputs, output, **constants):
    return subgraph([node(op, inputs, output)], "", output, **constants)


def test_branches_of_different_shapes_in_the_middle_of_a_model(target):
    then = subgraph([node("Concat", "r r", "a", axis=0), node("Neg", "x", "a2")], "", "a a2")
    otherwise = subgraph(
        [node("MatMul", "r w", "b"), node("Identity", "x", "b2")], "", "b b2", w=random(3, 20)
    )
    nodes = [node("Relu", "x", "r"), branch("c", "p q", then, otherwise)]
    nodes += [node("Tanh", "p", "y"), node("Add", "q r", "z")]
    model = make_model(nodes, both(x=X)[0], "y z", shapes={"x": ("n", 3)})
    check(model, [f for n in (4, 0, 50) for f in both(x=random(n, 3))], target)


def test_only_the_kernels_of_the_taken_branch_are_launched():
    nodes = [node("MatMul", "x w", "m"), node("MatMul", "m w", "b")]
    otherwise = subgraph(nodes, "", "b", w=random(3, 3))
    model = make_model([branch("c", "y", only("Neg", "x", "a"), otherwise)], both(x=X)[0])
    compiled, counts = tk.compile(model), []
    for feeds in both(x=X):
        before = executable_of(compiled).launches
        compiled.run(feeds)
        counts.append(executable_of(compiled).launches - before)
    assert counts[1] == counts[0] + 1 < len(package_of(compiled).manifest.calls)


def test_a_constant_condition_imports_one_branch():
    rank_one = only("Reshape", "x flat", "a", flat=ints(-1))
    model = make_model(
        [branch("c", "y", rank_one, only("Neg", "x", "b"))], {"x": X}, "y", {"c": YES}
    )
    graph = import_model(model)
    assert [each.op.name for each in graph.nodes] == ["reshape"]


@pytest.mark.parametrize("declared", [("n", 3), (4, 3)])
def test_a_size_check_runs_only_if_its_branch_does(declared, target):
    then = only("Reshape", "x five", "a", five=ints(5, 3))
    nodes = [branch("c", "y", then, only("Neg", "x", "b"))]
    run = compile_for(make_model(nodes, both(x=X)[0], shapes={"x": declared}), target)
    with pytest.raises(InputError, match="Reshape for 'a': cannot reshape 12 elements"):
        run({"c": YES, "x": X})
    np.testing.assert_array_equal(run({"c": NO, "x": X})[0], -X)


def test_branches_of_different_rank_specialise_on_the_shape(target):
    nodes = [node("Shape", "x", "n", end=1), node("Equal", "n one", "c")]
    nodes.append(branch("c", "y", only("Squeeze", "x zero", "a"), only("Neg", "x", "b")))
    model = make_model(nodes, {"x": X}, "y", {"one": ints(1), "zero": ints(0)}, {"x": ("n", 3)})
    check(model, [{"x": random(1, 3)}, {"x": X}], target)


def nested(depth):
    graph = only("Neg", "x", "v0")
    for level in range(1, depth):
        inner = branch("c", f"v{level}", graph, only("Abs", "x", f"w{level}"))
        graph = subgraph([inner], "", f"v{level}")
    return make_model([branch("c", "y", graph, only("Abs", "x", "w"))], both(x=X)[0])


def test_nesting_has_a_limit(target):
    run = compile_for(nested(MAX_SUBGRAPH_NESTING), target)
    np.testing.assert_array_equal(run({"c": YES, "x": X})[0], -X)
    with pytest.raises(UnsupportedError, match="subgraphs nest past the limit"):
        import_model(nested(MAX_SUBGRAPH_NESTING + 1))


def test_a_captured_value_may_be_defined_later_in_the_file(target):
    nodes = [branch("c", "y", only("Neg", "r", "a"), only("Exp", "r", "b")), node("Relu", "x", "r")]
    check(make_model(nodes, both(x=X)[0]), both(x=X), target)


def test_a_branch_in_a_function_sees_its_attributes(target):
    leaky = node("LeakyRelu", "v", "a")
    leaky.attribute.append(helper.make_attribute_ref("alpha", 1))
    body = [branch("k", "u", subgraph([leaky], "", "a"), only("Neg", "v", "b"))]
    imports = [helper.make_opsetid("", 21)]
    function = helper.make_function("own", "F", ["k", "v"], ["u"], body, imports, ["alpha"])
    call = node("F", "c x", "y", domain="own", alpha=0.5)
    model = make_model([call], both(x=X)[0], functions=[function])
    check(model, {"c": YES, "x": X}, target, expected=[np.where(X < 0, X / 2, X)])


@pytest.mark.parametrize(
    ("otherwise", "message"),
    [
        (only("Neg", "nowhere", "b"), "nothing defines its input 'nowhere'"),
        (only("Neg", "y", "b"), "part of a cycle"),
        (only("Unheard", "x", "b"), "not supported:\n  Unheard"),
        (only("Not", "c", "b"), "one branch gives a float32 tensor"),
        (subgraph([], "", "x x"), "else_branch must have 0 input"),
    ],
)
def test_a_bad_branch_is_refused(otherwise, message):
    with pytest.raises(ModelError, match=message):
        tk.compile(make_model([branch("c", "y", only("Neg", "x", "a"), otherwise)], both(x=X)[0]))

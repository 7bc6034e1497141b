"""The passes that move work: before upsampling, before views, and out of loops."""

import numpy as np
import pytest

from tensorkiln.base.errors import InputError
from tensorkiln.passes.fuse import fuse
from tensorkiln.pipeline import optimise
from tests.support.models import check, compile_for, import_model, ints, make_model, node, random
from tests.support.subgraphs import loop, subgraph

gate = pytest.mark.gate


def names(graph):
    return [each.op.name for each in graph.nodes if each.op.name not in ("require", "define")]


def kernels(model):
    fused = fuse(optimise(import_model(model)), {})
    return [names(each.subgraphs[0]) for each in fused.nodes if each.op.name == "kernel"]


def decoder_head(parts, mode="linear", shapes=None, outputs="y", **attributes):
    """Parts `a` and `b` are upsampled, and `x` is not."""
    feeds = {"x": random(2, 8, 8, 12), "p": random(2, 8, 4, 6), "q": random(2, 8, 2, 3)}
    nodes = [
        node("Resize", ["p", "", "twice"], "a", mode=mode),
        node("Resize", ["q", "", "fourfold"], "b", mode=mode),
        node("Concat", parts, "joined", axis=1),
        node("Conv", "joined w bias", "mixed", **attributes),
        node("Relu", "mixed", "y"),
    ]
    constants = {"twice": np.float32([1, 1, 2, 2]), "fourfold": np.float32([1, 1, 4, 4])}
    width = 8 * len(parts.split()) // attributes.get("group", 1)
    constants |= {"w": random(6, width, 1, 1), "bias": random(6)}
    return make_model(nodes, feeds, outputs, constants, shapes), feeds


def convolved_sizes(model):
    graph = optimise(import_model(model))
    return [x.inputs[0].shape[1:] for x in graph.nodes if x.op.name == "conv"]


def test_upsampled_parts_are_convolved_while_small_and_summed_in_one_kernel():
    model, _ = decoder_head("b x a")
    assert convolved_sizes(model) == [(8, 2, 3), (8, 4, 6), (8, 8, 12)]
    assert kernels(model)[2:] == [["resample"] * 4 + ["add"], ["conv", "add", "add", "full", "max"]]


@gate
def test_a_concatenation_of_an_upsampled_part_keeps_its_result(target):
    check(*decoder_head("x a"), target)


@gate
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("parts", ["a", "a b", "x a x", "b x a", "a x a"])
@pytest.mark.parametrize("is_open", [False, True])
def test_any_upsampling_commutes(parts, mode, is_open, target):
    shapes = {name: ("n", 8, f"{name}h", f"{name}w") for name in "xpq"} if is_open else None
    model, feeds = decoder_head(parts, mode, shapes)
    assert len(convolved_sizes(model)) > 1 or parts in ("a", "a x a")
    check(model, feeds, target)


@gate
def test_parts_that_do_not_fit_are_still_an_error(target):
    model, feeds = decoder_head("a x", shapes={"x": (2, 8, "h", "w")})
    with pytest.raises(InputError):
        compile_for(model, target)(feeds | {"x": random(2, 8, 7, 12)})


@pytest.mark.parametrize(
    "change", [{"group": 2}, {"strides": [2, 2]}, {"pads": [1] * 4}, {"outputs": "y joined"}]
)
def test_other_convolutions_stay_after_the_upsampling(change):
    assert convolved_sizes(decoder_head("a x", **change)[0]) == [(16, 8, 12)]


def projected_tokens(inputs, middle, outputs="y", shapes=None):
    nodes = [
        node("MatMul", "x first", "p"),
        node("Add", "p bias", "rows"),
        node("Transpose", "rows", "turned", perm=[0, 2, 1]),
        node("Reshape", "turned grid", "image"),
        node("Conv", "image second", "y"),
    ]
    constants = {"first": random(inputs, middle), "bias": random(middle)}
    constants |= {"second": random(12, middle, 1, 1), "grid": ints(0, middle, -1, 3)}
    feeds = {"x": random(2, 6, inputs)}
    return make_model(nodes, feeds, outputs, constants, shapes), feeds


@pytest.mark.parametrize("shapes", [None, pytest.param({"x": ("n", "length", 5)}, marks=gate)])
def test_a_dense_layer_merges_into_the_convolution_of_its_tokens(shapes, target):
    model, feeds = projected_tokens(5, 16, shapes=shapes)
    assert kernels(model) == [["transpose", "reshape", "conv", "add"]]
    check(model, feeds, target)


@pytest.mark.parametrize("arguments", [(40, 2), (5, 16, "y rows"), (5, 16, "y image")])
def test_a_bottleneck_or_a_layer_with_other_readers_stays(arguments):
    assert "matmul" in names(optimise(import_model(projected_tokens(*arguments)[0])))


GELU = [node("Erf", "v", "e"), node("Add", "e one", "f"), node("Mul", "v f", "y")]
TOKENS = [node("Reshape", "c rows", "r"), node("Transpose", "r", "v", perm=[0, 2, 1])]


def behind_views(nodes, outputs="y", shapes=None):
    feeds = {"x": random(2, 4, 4, 4), "other": random(2, 4, 4, 4, seed=1)}
    constants = {"w": random(4, 4, 1, 1), "m": random(4, 4), "gain": random(4, 1)}
    constants |= {"rows": ints(0, 4, -1), "one": np.float32([[1]])}
    return make_model(nodes, feeds, outputs, constants, shapes), feeds


@pytest.mark.parametrize("shapes", [None, pytest.param({"x": ("n", 4, "h", "w")}, marks=gate)])
def test_an_activation_behind_views_joins_the_convolution(shapes, target):
    model, feeds = behind_views([node("Conv", "x w", "c"), *TOKENS, *GELU], shapes=shapes)
    assert kernels(model) == [["conv", "erf", "full", "add", "mul"], ["reshape", "transpose"]]
    check(model, feeds, target)


def test_a_residual_behind_a_transpose_joins_the_product(target):
    nodes = [node("MatMul", "x m", "p"), node("Transpose", "p", "v", perm=[0, 3, 1, 2])]
    model, feeds = behind_views([*nodes, node("Mul", "v gain", "s"), node("Add", "s other", "y")])
    assert kernels(model) == [["matmul", "mul", "transpose", "add"], ["transpose"]]
    check(model, feeds, target)


@pytest.mark.parametrize("also", ["c", "v"])
def test_a_value_that_is_stored_anyway_keeps_its_readers(also):
    model, _ = behind_views([node("Conv", "x w", "c"), *TOKENS, *GELU], f"y {also}")
    assert kernels(model)[0] == ["conv"]


X = random(2, 3)
PROJECTION = [node("MatMul", "x w", "p"), node("Tanh", "p", "t")]


def looping(body, trips="m", shapes=None, results="s", **others):
    """A loop that adds the body's `t` to what it carries."""
    feeds = {"m": np.array(3), "x": X, **others}
    body = [*body, node("Add", "a t", "s")]
    outputs = " ".join(["y", "rows"][: len(results.split())])
    nodes = [loop([trips, "", "x"], outputs, body, "a", results, w=random(3, 3))]
    return make_model(nodes, feeds, outputs, {"three": np.array(3)}, shapes), feeds


def in_body(model):
    (found,) = (x for x in optimise(import_model(model)).nodes if x.op.name == "loop")
    return names(found.subgraphs[0])


@pytest.mark.parametrize("shapes", [None, pytest.param({"x": ("n", 3)}, marks=gate)])
def test_invariant_work_leaves_a_loop_that_may_not_run(shapes, target):
    model, feeds = looping(PROJECTION, shapes=shapes, results="s t")
    assert in_body(model) == ["add"]
    check(model, feeds, target)
    empty = np.zeros((0, 2, 3), np.float32)
    check(model, feeds | {"m": np.array(0)}, target, expected=[X, empty])


def test_work_that_can_fail_leaves_only_a_loop_that_is_sure_to_run(target):
    body = [node("Gather", "x at", "g"), node("Exp", "g", "t")]
    assert in_body(looping(body, "three", at=ints(1, 0))[0]) == ["add"]
    model, feeds = looping(body, at=ints(1, 7))
    run = compile_for(model, target)
    np.testing.assert_array_equal(run(feeds | {"m": np.array(0)})[0], X)
    with pytest.raises(InputError):
        run(feeds)


@gate
def test_sizes_that_do_not_fit_fail_only_a_loop_that_runs(target):
    body = [node("MatMul", "x z", "t")]
    model, feeds = looping(body, shapes={"z": ("k", 3)}, z=random(3, 3))
    check(model, feeds, target)
    run, misfit = compile_for(model, target), feeds | {"z": random(1, 3)}
    np.testing.assert_array_equal(run(misfit | {"m": np.array(0)})[0], X)
    with pytest.raises(InputError):
        run(misfit)
    model, feeds = looping(body, "three", {"z": ("k", 3)}, z=random(3, 3))
    assert in_body(model) == ["add"]
    check(model, feeds, target)


def test_stored_weights_stay_with_the_product_that_decodes_them():
    body = [node("DequantizeLinear", "codes step", "d"), node("Neg", "d", "n")]
    body.append(node("MatMul", "a n", "s"))
    stored = {"codes": random(128, 128, dtype=np.int8), "step": np.float32(0.1)}
    feeds = {"m": np.array(2), "x": random(2, 128)}
    model = make_model([loop(["m", "", "x"], "y", body, "a", "s", **stored)], feeds)
    assert in_body(model) == ["decode", "decode", "matmul"]


def test_what_is_random_or_counts_stays_in_the_loop():
    random_body = [node("RandomUniformLike", "x", "r"), node("Exp", "r", "t")]
    counting = [node("Cast", "i", "f", to=1), node("Mul", "x f", "r"), node("Exp", "r", "t")]
    for body in (random_body, counting):
        assert "exp" in in_body(looping(body, "three")[0])


@gate
def test_work_leaves_nested_loops_and_scans(target):
    step = subgraph([*PROJECTION, node("Mul", "row t", "u"), node("Add", "b u", "c")], "b row", "c")
    scan = node("Scan", "a steps", "inner", body=step, num_scan_inputs=1)
    body = [scan, node("Identity", "inner", "s")]
    feeds = {"m": np.array(2), "x": X, "steps": random(4, 2, 3)}
    nodes = [loop(["m", "", "x"], "y", body, "a", "s")]
    model = make_model(nodes, feeds, constants={"w": random(3, 3)})

    assert "matmul" in names(optimise(import_model(model)))
    added = feeds["steps"].sum(axis=0) * np.tanh(X @ random(3, 3))
    check(model, feeds, target, expected=[X + 2 * added])

"""Running totals, scatters, sorting, determinants, and sizes that depend on data."""

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.models import (
    Fed,
    assert_matches,
    check,
    compile_for,
    import_model,
    ints,
    make_model,
    node,
    onnx_runtime,
    random,
    reference,
    run_anywhere,
    single_node,
)

NAN = np.nan


def floats(*values):
    return np.array(values, np.float32)


def tied(*shape):
    """Few distinct values."""
    return np.round(random(*shape) * 2) + np.float32(0)


def boxes(batches, count):
    corners = random(batches, count, 2)
    return np.concatenate([corners, corners + 2 * random(batches, count, 2, seed=1)], -1)


@pytest.mark.parametrize(("axis", "exclusive", "reverse"), [(0, 0, 0), (1, 1, 0), (-1, 1, 1)])
def test_running_sums_of_any_size(target, axis, exclusive, reverse):
    x = Fed(random(2, 3, 4), ("a", "b", "c"))
    model, _ = single_node("CumSum", x, np.int64(axis), exclusive=exclusive, reverse=reverse)
    shapes = [(2, 3, 19), (1, 1, 1), (40, 30, 20), (2, 0, 3)]
    check(model, [{"x0": random(*shape)} for shape in shapes], target)


def test_running_log_sums_keep_infinities(target):
    x = floats(-np.inf, -np.inf, 1000, 1000, np.inf, np.inf, 1, NAN, 1)
    expected = floats(-np.inf, -np.inf, 1000, 1000 + np.log(2), np.inf, np.inf, np.inf, NAN, NAN)
    check(*single_node("LogCumSumExp", Fed(x), opset=29), target, expected=[expected])


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_scattered_slices_with_negative_and_repeated_indices(target, reduction):
    indices = ints(-1, 0, 2, -3, 1, 1, *([0, 2] if reduction == "none" else [3, 0])).reshape(4, 2)
    operands = Fed(random(4, 3, 11), ("a", "b", "c")), Fed(indices), Fed(random(4, 11))
    check(*single_node("ScatterND", *operands, reduction=reduction), target, oracle=reference)


@pytest.mark.parametrize("dtype", [np.int8, np.int64, np.uint64])
def test_the_mean_of_scattered_integers_is_exact(target, dtype):
    x, updates, indices = random(3, dtype=dtype), random(7, dtype=dtype), ints(0, 1, 0, 0, 1, 0, 0)
    groups = [[int(x[i]), *map(int, updates[indices == i])] for i in range(3)]
    expected = np.array([sum(group) // len(group) for group in groups], dtype)
    case = single_node("ScatterElements", Fed(x), indices, Fed(updates), reduction="mean", opset=29)
    check(*case, target, expected=[expected])


@pytest.mark.parametrize("bad", [3, -4, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize(("op", "shape"), [("ScatterElements", (1,)), ("ScatterND", (1, 1))])
def test_a_scatter_out_of_range_is_an_error(target, op, shape, bad):
    model, feeds = single_node(op, Fed(random(3)), Fed(ints(bad).reshape(shape)), Fed(random(1)))
    with pytest.raises(tk.TensorkilnError, match=f"{op} 'it'.*index {bad} is out of range"):
        compile_for(model, target)(feeds)


def test_an_update_past_the_end_of_a_cache_is_an_error(target):
    operands = Fed(random(2, 4, 3)), Fed(random(2, 2, 3)), Fed(ints(0, 3))
    model, feeds = single_node("TensorScatter", *operands, opset=24)
    with pytest.raises(tk.TensorkilnError, match="an update at 3 does not fit"):
        compile_for(model, target)(feeds)


def test_unpooling_undoes_pooling(target):
    window = {"kernel_shape": [2, 2], "strides": [2, 2]}
    nodes = [node("MaxPool", "x", "p i", **window), node("MaxUnpool", "p i", "y", **window)]
    feeds = {"x": random(2, 3, 4, 6)}
    check(make_model(nodes, feeds, shapes={"x": ("n", 3, "h", "w")}), feeds, target)


@pytest.mark.parametrize("largest", [0, 1])
def test_top_k_with_ties_nan_and_k_from_data(target, largest):
    x = tied(3, 70, 2)
    x[1, ::9] = NAN
    operands = Fed(x, ("a", "b", 2)), Fed(ints(1))
    model, _ = single_node("TopK", *operands, axis=1, largest=largest, results=2)
    run = compile_for(model, target)
    keys = np.where(np.isnan(x), np.inf, x)
    order = np.argsort(-keys if largest else keys, axis=1, kind="stable")
    for k in (0, 1, 2, 13, 70):
        expected = [np.take_along_axis(x, order[:, :k], 1), order[:, :k]]
        assert_matches(run({"x0": x, "x1": ints(k)}), expected)
    for k in (-1, 71):
        with pytest.raises(tk.TensorkilnError, match="TopK 'it'"):
            run({"x0": x, "x1": ints(k)})


def test_determinants_of_any_size(target):
    model, _ = single_node("Det", Fed(random(2, 3, 3), ("b", "n", "n")))
    singular, swapped = np.ones((1, 3, 3), np.float32), np.eye(2, dtype=np.float32)[None, ::-1]
    matrices = [random(5, 1, 1), random(3, 11, 11), singular, swapped, random(2, 0, 0)]
    check(model, [{"x0": x} for x in matrices], target, oracle=reference)


def test_non_zero_in_the_middle_of_a_model(target):
    nodes = [
        node("Relu", "x", "r"),
        node("NonZero", "r", "found"),
        node("Transpose", "found", "rows"),
        node("GatherND", "x rows", "picked"),
        node("CumSum", "picked axis", "y"),
    ]
    shapes, constants = {"x": ("a", "b", 5)}, {"axis": np.int64(0)}
    model = make_model(nodes, {"x": random(2, 3, 5)}, "y found", constants, shapes)
    inputs = [random(4, 7, 5), -np.ones((2, 2, 5), np.float32), random(0, 2, 5)]
    check(model, [{"x": x} for x in inputs], target)


@pytest.mark.parametrize("value", [0.0, NAN])
def test_non_zero_of_a_scalar(target, value):
    expected = np.empty((0, int(value != 0)), np.int64)
    model, feeds = single_node("NonZero", Fed(np.float32(value)))
    assert_matches(run_anywhere(tk.compile(model, target), feeds), [expected])


def test_compress_takes_a_condition_of_any_length(target):
    mask = np.array([False, True, True])
    model, feeds = single_node("Compress", Fed(random(2, 4)), Fed(mask, ("n",)), axis=1)
    check(model, [feeds, {**feeds, "x1": np.ones(5, bool)}], target)


@pytest.mark.parametrize("attributes", [{"sorted": 0}, {"sorted": 1, "axis": 1}])
def test_unique(target, attributes):
    model, _ = single_node("Unique", Fed(tied(2, 3), (2, "n")), results=4, **attributes)
    check(model, [{"x0": tied(2, n)} for n in (1, 2, 90)], target)


@pytest.mark.gate
def test_unique_counts_nan_once_and_takes_nothing(target):
    model, feeds = single_node("Unique", Fed(floats(NAN, 1, NAN, -1), ("n",)), results=4)
    run = compile_for(model, target)
    assert_matches(run(feeds), [floats(-1, 1, NAN), ints(3, 1, 0), ints(2, 1, 2, 0), ints(1, 1, 2)])
    assert_matches(run({"x0": floats()}), [floats(), ints(), ints(), ints()])


@pytest.mark.parametrize("threshold", [None, floats(0.1)])
def test_non_max_suppression(target, threshold):
    operands = Fed(boxes(2, 9), ("b", "n", 4)), Fed(random(2, 3, 9), ("b", "c", "n")), Fed(ints(3))
    model, _ = single_node("NonMaxSuppression", *operands, floats(0.2), threshold)
    sizes = [(2, 3, 60, 5), (1, 1, 200, 2**63 - 1), (1, 2, 1, 0)]
    feeds = [{"x0": boxes(b, n), "x1": random(b, c, n), "x2": ints(k)} for b, c, n, k in sizes]
    check(model, feeds, target)


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("CumSum", [ints(2**60, 1, 2), np.int64(0)], {"reverse": 1}),
        ("NonZero", [tied(3, 4)], {}),
        ("TopK", [tied(2, 9), ints(4)], {"results": 2}),
        ("Unique", [tied(12)], {"results": 4, "sorted": 0}),
        ("ScatterND", [ints(1, 2, 3), ints(-1)[None], ints(7)], {}),
        ("Det", [random(3, 3)], {}),
    ],
)
def test_short_routines_fold(op, operands, attributes):
    model, _ = single_node(op, *operands, **attributes)
    graph = import_model(model)
    assert not graph.nodes
    assert_matches([value.data for value in graph.outputs], onnx_runtime(model, {}))


def test_a_long_routine_on_constants_is_left_to_run(target):
    model, feeds = single_node("TopK", random(900), ints(900), results=2)
    assert import_model(model).nodes
    check(model, feeds, target)

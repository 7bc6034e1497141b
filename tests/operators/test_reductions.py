import numpy as np
import pytest

from tests.support.models import Fed, check, ints, random, reference, single_node

INF, NAN = np.inf, np.nan


@pytest.mark.parametrize(
    ("op", "shape", "axes"),
    [
        ("ReduceSum", (5, 67), [-1]),
        ("ReduceSum", (131, 35), [0]),
        ("ReduceSumSquare", (3, 257, 129), []),
        ("ReduceMean", (3, 9, 4, 17), [1, 3]),
        ("ReduceMax", (9, 1031), [1]),
        ("ReduceMin", (7, 3, 19), [0, 1]),
        ("ReduceProd", (18, 5), [1]),
        ("ReduceL1", (), []),
        ("ReduceL2", (6, 1, 33), [1, 2]),
        ("ReduceLogSumExp", (6, 21), [1]),
        ("ReduceSum", (3, 0, 5), [1]),
        ("ReduceMax", (3, 0), [1]),
    ],
    ids=str,
)
@pytest.mark.gate
def test_reduce(target, op, shape, axes):
    check(*single_node(op, Fed(random(*shape)), ints(*axes), keepdims=0), target, oracle=reference)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        ("ReduceSum", np.int64),
        ("ReduceProd", np.int32),
        ("ReduceMax", np.uint8),
        ("ReduceMin", bool),
    ],
)
def test_integers_are_exact_and_wrap(target, op, dtype):
    x = Fed(random(9, 3 if dtype is bool else 37, dtype=dtype))
    check(*single_node(op, x, ints(1)), target, oracle=reference)


def test_nan_reaches_a_maximum_from_any_lane(target):
    x = random(20, 19)
    np.fill_diagonal(x, NAN)
    check(*single_node("ReduceMax", Fed(x), ints(1)), target, expected=[x.max(1, keepdims=True)])


def test_log_sum_exp_of_extremes(target):
    x = np.float32([[1000, 1000], [-INF, -INF], [INF, 0], [NAN, 0]])
    expected = np.float32([1000 + np.log(2), -INF, INF, NAN])
    check(*single_node("ReduceLogSumExp", Fed(x), ints(1), keepdims=0), target, expected=[expected])


@pytest.mark.parametrize(
    ("op", "axis", "last"), [("ArgMax", 1, 0), ("ArgMax", 0, 1), ("ArgMin", -1, 1)]
)
def test_ties_and_nan_in_positions(target, op, axis, last):
    x = np.round(random(21, 43))
    x[3, [5, 30]], x[7], x[8] = NAN, -INF, INF
    check(*single_node(op, Fed(x), axis=axis, select_last_index=last), target, oracle=reference)


@pytest.mark.parametrize(
    ("op", "shape", "axis", "opset"),
    [
        ("Softmax", (67, 131), -1, 13),
        ("Softmax", (3, 10, 21), 1, 13),
        ("Softmax", (5, 1), 1, 13),
        ("Softmax", (3, 5, 7), 1, 11),
        ("LogSoftmax", (9, 35), 1, 13),
        ("Hardmax", (3, 5, 7), 1, 11),
    ],
    ids=str,
)
def test_softmax_family(target, op, shape, axis, opset):
    x = Fed(np.round(random(*shape) * 4) + 500)
    check(*single_node(op, x, axis=axis, opset=opset), target)


@pytest.mark.parametrize("op", ["Softmax", "ReduceMean", "ArgMax"])
def test_symbolic_rows_and_columns(target, op):
    model, _ = single_node(op, Fed(random(1, 1), ("m", "n")))
    check(model, [{"x0": random(m, n) + 1} for m, n in [(1, 1), (3, 16), (70, 45)]], target)


@pytest.mark.parametrize(
    ("op", "shape", "parameters", "attributes"),
    [
        ("LayerNormalization", (2, 33, 100), [(100,), (100,)], {"results": 3}),
        ("LayerNormalization", (3, 5, 7), [(5, 7)], {"axis": 1}),
        ("RMSNormalization", (5, 43), [(43,)], {"opset": 23}),
        ("InstanceNormalization", (2, 5, 9, 7), [(5,), (5,)], {}),
        ("GroupNormalization", (2, 12, 5, 3), [(12,), (12,)], {"num_groups": 3}),
        ("LpNormalization", (7, 19), [], {"p": 1, "axis": 0}),
        ("LRN", (2, 11, 5, 6), [], {"size": 5, "alpha": 0.5}),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_normalisations(target, op, shape, parameters, attributes):
    constants = [random(*own, seed=seed) for seed, own in enumerate(parameters)]
    check(*single_node(op, Fed(random(*shape) + 1), *constants, **attributes), target)


def test_cross_entropy_with_weights_and_ignored_labels(target):
    operands = Fed(random(6, 5)), Fed(ints(0, 4, -100, 2, 2, -100)), np.exp(random(5))
    check(*single_node("SoftmaxCrossEntropyLoss", *operands, ignore_index=-100), target)

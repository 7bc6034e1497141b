import itertools

import numpy as np
import pytest
from onnx import TensorProto

from tensorkiln.base.errors import InputError
from tests.support.models import (
    Fed,
    check,
    compile_for,
    ints,
    make_model,
    node,
    random,
    reference,
    single_node,
)

INF, NAN = np.inf, np.nan
EDGES = np.float32([0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 3, INF, -INF, NAN])


def side_by_side(ops, *operands, opset=22):
    """One model with an output for each operator, and its feeds."""
    feeds = {f"x{j}": x for j, x in enumerate(operands)}
    nodes = [node(op, list(feeds), [op]) for op in ops.split()]
    return make_model(nodes, feeds, ops, opset=opset), feeds


def every_pair(values):
    return [
        np.array(side, values.dtype)
        for side in zip(*itertools.product(values, values), strict=True)
    ]


@pytest.mark.parametrize(
    "ops",
    [
        "Neg Abs Floor Ceil Round Sign Reciprocal Sqrt IsNaN IsInf",
        "Exp Log Tanh Erf Sigmoid",
        "Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh",
        "Relu LeakyRelu Elu Selu HardSigmoid Softplus",
    ],
    ids=["exact", "vector maths", "trigonometry", "activations"],
)
def test_unary_at_the_edges(target, ops):
    check(*side_by_side(ops, np.concatenate([EDGES, random(54)])), target, oracle=reference)


def test_smooth_activations(target):
    check(*side_by_side("Gelu Mish HardSwish Softsign Celu", random(3, 1001) * 4), target)


def test_softplus_does_not_overflow(target):
    x = np.float32([200, -200])
    check(*single_node("Softplus", Fed(x)), target, expected=[np.float32([200, 0])])


def test_binary_at_the_edges(target):
    ops = "Add Sub Mul Div Pow Min Max Equal Less LessOrEqual Greater GreaterOrEqual"
    check(*side_by_side(ops, *every_pair(EDGES)), target, oracle=reference)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.int64, np.uint64])
def test_integers_wrap(target, dtype):
    a, b = random(67, dtype=dtype), random(67, dtype=dtype, seed=1) >> 3 | 1
    ops = "Add Sub Mul Div Mod Min Max Less BitwiseAnd BitwiseOr BitwiseXor"
    check(*side_by_side(ops, a, b), target, oracle=reference)


def test_integer_division_never_traps(target):
    least = np.iinfo(np.int64).min
    model, feeds = side_by_side("Div Mod", ints(7, least, -7), ints(0, -1, 2))
    check(model, feeds, target, expected=[ints(0, least, -3), ints(0, 0, 1)])


@pytest.mark.parametrize(("fmod", "function"), [(0, np.mod), (1, np.fmod)])
def test_float_remainders(target, fmod, function):
    a, b = every_pair(EDGES)
    with np.errstate(invalid="ignore"):
        expected = function(a, b)
    check(*single_node("Mod", Fed(a), Fed(b), fmod=fmod, opset=28), target, expected=[expected])


@pytest.mark.parametrize(
    ("direction", "expected"), [("LEFT", [-10, 0, 0, 0]), ("RIGHT", [-3, -1, 0, -1])]
)
def test_shifts_past_the_width(target, direction, expected):
    operands = Fed(np.int8([-5, -5, 5, -5])), Fed(np.int8([1, 8, 100, -1]))
    model, feeds = single_node("BitShift", *operands, direction=direction, opset=28)
    check(model, feeds, target, expected=[np.int8(expected)])


def test_integer_powers_are_exact(target):
    base, exponent = ints(3, -3, 7, 0, -1, 2, -1), np.int8([39, 39, 100, 0, -3, -1, -2])
    wrapped = np.uint64(pow(7, 100, 1 << 64)).astype(np.int64)
    expected = ints(3**39, -(3**39), wrapped, 1, -1, 0, 1)
    check(*single_node("Pow", Fed(base), Fed(exponent)), target, expected=[expected])


def test_an_integer_exponent_keeps_its_parity(target):
    base, exponent = np.float32([-1, -1, -0.0, -2]), ints((1 << 40) + 1, 1 << 40, -1, -3)
    expected = np.float32([-1, 1, -INF, -0.125])
    check(*single_node("Pow", Fed(base), Fed(exponent)), target, expected=[expected])


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8, bool])
def test_casts(target, dtype):
    names = ["BOOL", "INT8", "INT32", "INT64", "FLOAT", "DOUBLE"]
    nodes = [node("Cast", "x", name, to=getattr(TensorProto, name)) for name in names]
    feeds = {"x": random(37) * 30 if dtype is np.float32 else random(37, dtype=dtype)}
    check(make_model(nodes, feeds, names), feeds, target, oracle=reference, tolerance=0)


@pytest.mark.parametrize(
    "shapes",
    [[(), (), ()], [(5, 1, 19), (3, 1), (19,)], [(1,), (131, 257), (131, 1)], [(0, 3), (3,), ()]],
    ids=str,
)
def test_broadcasting(target, shapes):
    condition, a, b = shapes
    operands = random(*condition, dtype=bool), random(*a), random(*b, seed=1)
    check(*single_node("Where", *map(Fed, operands)), target, oracle=reference, tolerance=0)


def test_different_symbols_broadcast_at_run_time(target):
    model, _ = single_node("Sub", Fed(random(1, 1), ("a", "b")), Fed(random(1), ("c",)))
    sizes = [(2, 19, 19), (3, 1, 35), (3, 35, 1), (2, 0, 1)]
    check(model, [{"x0": random(a, b), "x1": random(c)} for a, b, c in sizes], target)
    with pytest.raises(InputError, match="cannot be broadcast"):
        compile_for(model, target)({"x0": random(2, 3), "x1": random(4)})


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32])
@pytest.mark.parametrize(("bias", "lambd"), [(1.5, 1.5), (-2.5, -1.5), (12.5, 300.0), (12.0, 0.5)])
def test_shrink_keeps_the_fractions_of_its_attributes(target, dtype, bias, lambd):
    x = np.array([10, 1, 2, 0, -1, -2, -10, 100]).astype(dtype)
    check(*single_node("Shrink", Fed(x), bias=bias, lambd=lambd), target)


def test_shrink_is_exact_on_large_integers(target):
    x = np.array([2**62 + 1, -(2**62) - 1, 10])
    check(*single_node("Shrink", Fed(x), bias=1.5), target, expected=[x - [2, -2, 2]])

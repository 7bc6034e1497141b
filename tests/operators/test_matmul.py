import numpy as np
import pytest

from tests.support.models import Fed, check, make_model, node, random, reference, single_node


@pytest.mark.parametrize(
    ("m", "k", "n"), [(1, 1, 1), (1, 300, 77), (7, 5, 3), (13, 33, 47), (131, 530, 97), (50, 9, 1)]
)
@pytest.mark.parametrize("right", [np.asarray, Fed], ids=["constant", "input"])
def test_matrices(target, m, k, n, right):
    check(*single_node("MatMul", Fed(random(m, k)), right(random(k, n, seed=1))), target)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((19,), (19,)),
        ((19,), (3, 19, 5)),
        ((2, 5, 19), (19,)),
        ((3, 1, 7, 9), (4, 9, 18)),
        ((4, 0), (0, 5)),
        ((0, 4), (4, 5)),
    ],
    ids=str,
)
def test_vectors_batches_and_empties(target, a, b):
    model, feeds = single_node("MatMul", Fed(random(*a)), Fed(random(*b, seed=1)))
    check(model, feeds, target, oracle=reference)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float64])
def test_other_types(target, dtype):
    a, b = random(7, 11, dtype=dtype), random(11, 19, dtype=dtype)
    check(*single_node("MatMul", Fed(a), b), target, oracle=reference)


def test_symbolic_rows(target):
    model, _ = single_node("MatMul", Fed(random(1, 1, 40), ("b", "m", 40)), random(40, 52))
    sizes = [(1, 1), (1, 6), (3, 7), (2, 65), (1, 0)]
    check(model, [{"x0": random(b, m, 40)} for b, m in sizes], target)


@pytest.mark.gate
def test_every_dimension_symbolic(target):
    a, b = Fed(random(1, 1, 1), ("p", "m", "k")), Fed(random(1, 1, 1), ("q", "k", "n"))
    sizes = [(1, 3, 5, 7, 33), (2, 1, 14, 1, 2), (2, 2, 1, 40, 17)]
    feeds = [{"x0": random(p, m, k), "x1": random(q, k, n)} for p, q, m, k, n in sizes]
    check(single_node("MatMul", a, b)[0], feeds, target)


@pytest.mark.parametrize(
    ("flip_a", "flip_b", "addend"), [(0, 1, (21,)), (1, 0, (9, 1)), (1, 1, (9, 21))], ids=str
)
def test_gemm(target, flip_a, flip_b, addend):
    a, b = random(9, 14), random(14, 21)
    operands = Fed(a.T.copy() if flip_a else a), b.T if flip_b else b, random(*addend)
    attributes = {"transA": flip_a, "transB": flip_b, "alpha": 0.5, "beta": -2.0}
    check(*single_node("Gemm", *operands, **attributes), target)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bhkd->bhqk", [(2, 3, 5, 8), (2, 3, 7, 8)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 6)]),
        ("ab,bc,cd->da", [(3, 4), (4, 5), (5, 6)]),
        ("iij,k->kj", [(4, 4, 3), (5,)]),
    ],
)
def test_einsum(target, equation, shapes):
    operands = [Fed(random(*shape)) for shape in shapes]
    check(*single_node("Einsum", *operands, equation=equation), target, oracle=reference)


@pytest.mark.parametrize("length", [21, "s"])
@pytest.mark.gate
def test_attention(target, length):
    nodes = [
        node("Transpose", "k", "keys", perm=[0, 2, 1]),
        node("MatMul", "q keys", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights v", "y"),
    ]

    def feeds(s):
        heads = {name: random(3, s, 16, seed=seed) for seed, name in enumerate("qkv")}
        return {**heads, "mask": np.where(np.arange(s) % 3 == 1, -np.inf, 0).astype(np.float32)}

    shapes = {**dict.fromkeys("qkv", (3, length, 16)), "mask": (length,)}
    lengths = [1, 21, 50] if length == "s" else [length]
    check(make_model(nodes, feeds(21), shapes=shapes), list(map(feeds, lengths)), target)

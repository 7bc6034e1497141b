"""The simplifier and the prover, against plain integer arithmetic."""

import gc
import itertools
import operator
import random

import pytest

from tensorkiln.ir import node
from tensorkiln.ir.bounds import ceiling, distribute, extreme, is_nonnegative
from tensorkiln.ir.evaluate import evaluate_index
from tensorkiln.ir.index import (
    Var,
    ceil_div,
    high,
    low,
    maximum,
    minimum,
    product,
    ravel,
    stride_of,
    symbol,
    unravel,
    variable,
)
from tensorkiln.ir.index_json import index_from_json, index_to_json
from tensorkiln.ir.node import substitute
from tensorkiln.ir.samples import is_seen_above

M, N = symbol("m"), symbol("n", 1)
I, J, T = variable("i", 6), variable("j", 4), variable("t", ceil_div(M, 4))  # noqa: E741
U = variable("u", minimum(4, M - 4 * T))


def random_pair(rng, depth, leaves):
    """A simplified index, and the same formula as a function that simplifies nothing."""
    if depth == 0 or rng.random() < 0.1:
        leaf = rng.choice([*leaves, rng.randint(-9, 9)])
        return leaf, lambda at: at.get(leaf, leaf)
    a, f = random_pair(rng, depth - 1, leaves)
    b, g = random_pair(rng, depth - 1, leaves)
    kind = rng.choice(["+", "+", "-", "scale", "scale", "*", "//", "%", "digits", "min", "max"])
    if kind in ("//", "%", "digits"):
        b = rng.choice([2, 3, 4, 6, 8, 12, N, N + 1, 2 * N])
        g = lambda at: evaluate_index(b, at)  # noqa: E731
    if kind == "scale":
        b = rng.choice([-4, -1, 2, 3, 4, 6, 12])
        g = lambda at: b  # noqa: E731
    if kind in ("min", "max"):
        simplified, plain = (minimum, min) if kind == "min" else (maximum, max)
        return simplified(a, b), lambda at: plain(f(at), g(at))
    apply = {
        "+": operator.add,
        "-": operator.sub,
        "*": operator.mul,
        "scale": operator.mul,
        "//": operator.floordiv,
        "%": operator.mod,
        "digits": lambda x, d: x // d % 3 * d + x % d,
    }[kind]
    return apply(a, b), lambda at: apply(f(at), g(at))


def random_point(rng):
    m = rng.randint(1, 30)
    t = rng.randrange(-(-m // 4))
    u = rng.randrange(min(4, m - 4 * t))
    return {M: m, N: rng.randint(1, 7), I: rng.randrange(6), J: rng.randrange(4), T: t, U: u}


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_and_every_bound_holds(seed):
    rng = random.Random(seed)
    for _ in range(150):
        index, plain = random_pair(rng, 3, [M, N, I, J, T, U])
        proven, top = is_nonnegative(index), ceiling(index)
        least, most = (extreme(index, U, U.extent, sign) for sign in (-1, 1))
        shifted = substitute(index, {I: 2 * (J % 2) + 1})
        for at in (random_point(rng) for _ in range(6)):
            value = plain(at)
            assert evaluate_index(index, at) == evaluate_index(distribute(index), at) == value, (
                index
            )
            assert low(index) <= value <= min(high(index), top), index
            assert evaluate_index(least, at) <= value <= evaluate_index(most, at), index
            assert value >= 0 or not proven, index
            assert evaluate_index(shifted, at) == plain({**at, I: 2 * (at[J] % 2) + 1}), index


def test_samples_refute_only_what_is_false():
    position = 4 * T + U
    assert is_seen_above(position - M, -2, ())
    assert not is_seen_above(position - M, -1, ())
    assert is_seen_above(M - N, 0, ())
    assert not is_seen_above(M - N, 0, (N - M,))
    # Where a loop does not run, its variable has no value.
    assert not is_seen_above(variable("v", M - 100) - M, -101, ())


def test_a_sweep_forgets_dead_terms_and_keeps_the_living():
    def names():
        return {key[2][0] for key in node._interned.references if key[0] is Var}

    kept = variable("kept", 5)
    variable("dead inner", variable("dead outer", 5))
    gc.collect()
    node._interned._sweep()
    gc.collect()  # A variable refers to itself, so only a collection frees the outer one.
    node._interned._sweep()
    assert "kept" in names() and not {"dead inner", "dead outer"} & names()
    assert variable("kept", 5) is kept


def test_indices_survive_json():
    rng = random.Random(0)
    for _ in range(200):
        index, plain = random_pair(rng, 3, [M, N])
        at = random_point(rng)
        assert evaluate_index(index_from_json(index_to_json(index)), at) == plain(at)


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        ((4 * I + J) // 4, I),
        ((4 * I + J) % 4, J),
        ((4 * I + J) // 8, I // 2),
        (M // 3 // 5, M // 15),
        (M % 12 % 4, M % 4),
        (M // 7 * 7 + M % 7, M),
        (M * N * 384 // (N * 32), 12 * M),
        (minimum(M, 2**63 - 1), M),
        (minimum(4 * T + U, M - 1), 4 * T + U),
        (stride_of(3 * N * I + J, I), 3 * N),
        (stride_of(I // 2, I), None),
    ],
)
def test_known_forms(built, expected):
    assert built == expected


@pytest.mark.parametrize("shape", list(itertools.product([1, 5, M], [1, 3, N], [1, 7, N + 2])))
def test_digits_join_again(shape):
    position = variable("p", product(shape)).value
    assert ravel(unravel(position, shape), shape) == position


def test_two_symbols_are_never_taken_for_equal():
    assert not is_nonnegative(M - N)
    assert not is_nonnegative(N - M)
    assert is_nonnegative(2 * M - N, facts=(M - N,))

import math

import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.support.models import Fed, compile_for, make_model, node, single_node

COUNT = 40_000
NOISE = 6 / math.sqrt(COUNT)
"""Six standard deviations of the mean of so many numbers, each with a variance of at most 1."""


def drawn(target, op_type, *operands, **attributes):
    model, feeds = single_node(op_type, *operands, opset=22, **attributes)
    return compile_for(model, target)(feeds)


def assert_uniform(fractions):
    fractions = fractions.astype(np.float64).ravel()
    assert np.abs(np.sort(fractions) - np.linspace(0, 1, COUNT)).max() < NOISE / 2
    assert abs(np.corrcoef(fractions[1:], fractions[:-1])[0, 1]) < NOISE


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_uniform_numbers_fill_a_half_open_range(target, dtype):
    like = Fed(np.zeros((200, 200), dtype), ("n", 200))
    (x,) = drawn(target, "RandomUniformLike", like, low=-1.0, high=3.0, seed=1.0)
    assert x.dtype == dtype
    assert -1 <= x.min() < x.max() < 3
    assert_uniform((x.astype(np.float64) + 1) / 4)


@pytest.mark.parametrize("dtype", [TensorProto.FLOAT, TensorProto.DOUBLE])
def test_normal_numbers(target, dtype):
    (x,) = drawn(target, "RandomNormal", shape=[COUNT], dtype=dtype, mean=2.0, scale=3.0, seed=1.0)
    assert_uniform(np.vectorize(math.erfc)((x - 2) / 3 / math.sqrt(2)) / 2)


def test_bernoulli_gives_one_with_the_stated_probability(target):
    p = np.tile(np.float32([0, 0.1, 0.8, 1]), (COUNT, 1))
    means = drawn(target, "Bernoulli", Fed(p), seed=1.0)[0].mean(0)
    np.testing.assert_allclose(means, p[0], atol=NOISE / 2)
    assert (means[0], means[3]) == (0, 1)


def test_multinomial_follows_each_row(target):
    p = np.array([[0.1, 0.2, 0.7], [0.5, 0, 0.5]])
    logits = np.float32(np.log(p, where=p > 0, out=np.full_like(p, -np.inf)) + 100)
    (x,) = drawn(target, "Multinomial", Fed(logits), sample_size=COUNT, seed=1.0)
    shares = np.stack([np.bincount(row, minlength=3) for row in x]) / COUNT
    np.testing.assert_allclose(shares, p, atol=NOISE / 2)
    assert (x.dtype, shares[1, 1]) == (np.int32, 0)


def test_dropout_follows_its_mode_at_run_time(target):
    x = np.full(COUNT, 3, np.float32)
    operands = Fed(x), Fed(np.float32(0.25)), Fed(np.True_)
    model, feeds = single_node("Dropout", *operands, results=2, seed=1)
    run = compile_for(model, target)
    y, kept = run(feeds)
    assert abs(kept.mean() - 0.75) < NOISE / 2
    np.testing.assert_array_equal(y, np.where(kept, 4, 0))
    y, kept = run({**feeds, "x2": np.array(False)})
    assert kept.all()
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize("seed", [{}, {"seed": 5.0}])
def test_draws_are_never_shared_and_only_a_seed_repeats_them(target, seed):
    nodes = [node("RandomUniform", [], name, shape=[COUNT], **seed) for name in "ab"]
    model = make_model(nodes, {}, "a b")
    first, second = compile_for(model, target), compile_for(model, target)
    draws, again = (np.stack([*run({}), *run({})]) for run in (first, second))
    assert np.abs(np.corrcoef(draws) - np.eye(4)).max() < NOISE
    assert np.array_equal(draws, again) == bool(seed)


def test_each_iteration_of_a_loop_draws_afresh(target):
    scalars = [("i", TensorProto.INT64), ("go", TensorProto.BOOL)]
    inputs = [helper.make_tensor_value_info(name, code, ()) for name, code in scalars]
    outputs = [inputs[1], helper.make_tensor_value_info("r", TensorProto.FLOAT, (200,))]
    draw = node("RandomUniform", [], "r", shape=[200], seed=1.0)
    loop = node("Loop", ["count", ""], "y", body=helper.make_graph([draw], "body", inputs, outputs))
    feeds = {"count": np.array(200)}
    (y,) = compile_for(make_model([loop], feeds), target)(feeds)
    assert_uniform(y.T)

"""Open sizes that are computed from themselves, again and again."""

import pytest

import tensorkiln as tk
from tensorkiln.from_onnx import compile_model
from tests.support.models import check, ints, make_model, node, random

CONSTANTS = {"one": ints(1), "two": ints(2), "end": ints(1 << 62), "zeros": ints(0, 0, 0, 0, 0)}


def pad_to_even_and_pool(x, y):
    return [
        node("Shape", x, f"{y}_length", start=2),
        node("Mod", f"{y}_length two", f"{y}_odd"),
        node("Concat", f"zeros {y}_odd", f"{y}_pads", axis=0),
        node("Pad", f"{x} {y}_pads", f"{y}_even"),
        node("MaxPool", f"{y}_even", y, kernel_shape=[2], strides=[2]),
    ]


def pool_with_same_padding(x, y):
    return [node("MaxPool", x, y, kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER")]


def join_a_half_and_thin_out(x, y):
    return [
        node("Slice", f"{x} one end two two", f"{y}_half"),
        node("Concat", f"{y}_half {x}", f"{y}_joined", axis=2),
        node("Slice", f"{y}_joined one end two two", y),
    ]


def repeated(step, times):
    nodes = [each for n in range(times) for each in step(f"x{n}", f"x{n + 1}")]
    feeds = [{"x0": random(1, 2, length)} for length in (4097, 1000, 1)]
    return make_model(nodes, feeds[0], f"x{times}", CONSTANTS, {"x0": (1, 2, "n")}), feeds


def joined(count):
    feeds = {f"x{n}": random(n % 5, 3, seed=n) for n in range(count)}
    nodes = [node("Concat", list(feeds), "y", axis=0)]
    return make_model(nodes, feeds, shapes=dict.fromkeys(feeds, (None, 3))), feeds


def longest_line(model):
    compiled = compile_model(model, tk.Target(), dump=["loops"])
    return max(map(len, compiled.dumps["loops"].splitlines()))


@pytest.mark.parametrize(
    ("step", "times"),
    [
        (pad_to_even_and_pool, 9),
        (pool_with_same_padding, 9),
        pytest.param(join_a_half_and_thin_out, 12, marks=pytest.mark.full),
    ],
)
def test_named_sizes_give_the_same_results(step, times, target):
    check(*repeated(step, times), target)


@pytest.mark.gate
@pytest.mark.parametrize("step", [pad_to_even_and_pool, pool_with_same_padding])
def test_code_stops_growing_with_the_repeats(step):
    assert longest_line(repeated(step, 100)[0]) <= 1.2 * longest_line(repeated(step, 12)[0])


@pytest.mark.parametrize("count", [9, pytest.param(200, marks=pytest.mark.gate)])
def test_a_concat_of_many_open_lengths(count, target):
    check(*joined(count), target)


@pytest.mark.gate
def test_a_concat_never_spells_out_the_sum_of_its_lengths():
    assert tk.compile(joined(200)[0]).outputs[0].shape[0].isidentifier()

import math

import numpy as np
import pytest

from tensorkiln.codegen.vector_math import ERROR_BOUNDS
from tests.support.models import Fed, compile_for, make_model, node, single_node

EXACT = {
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "erf": np.vectorize(math.erf),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}


@pytest.mark.parametrize("name", ERROR_BOUNDS)
def test_the_error_is_within_its_bound_over_every_magnitude(name, target):
    every_magnitude = np.arange(0, 1 << 32, 21001, np.int64).astype(np.uint32).view(np.float32)
    edges = [0.0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -103.9, -104.1, 1e-45, 1.0]
    x = np.concatenate([every_magnitude, np.linspace(-12, 12, 200001), edges], dtype=np.float32)
    model, feeds = single_node(name.capitalize(), Fed(x))
    (result,) = compile_for(model, target)(feeds)
    with np.errstate(all="ignore"):
        exact = EXACT[name](x.astype(np.float64))
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(result[~finite], rounded[~finite])
    ulps = np.abs(result[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite]))
    assert ulps.max() <= ERROR_BOUNDS[name], x[finite][ulps.argmax()]


@pytest.mark.parametrize("op", ["Tanh", "Erf"])
def test_large_arguments_give_exactly_one(op, target):
    model, feeds = single_node(op, Fed(np.float32([-np.inf, -1e30, -10, 10, 50, np.inf])))
    assert compile_for(model, target)(feeds)[0].tolist() == [-1, -1, -1, 1, 1, 1]


def test_erf_of_a_quotient_keeps_its_bound(target):
    x, root = np.linspace(-7, 7, 200001, dtype=np.float32), np.float32(math.sqrt(2))
    nodes = [node("Div", "x root", "q"), node("Erf", "q", "y")]
    model = make_model(nodes, {"x": x}, constants={"root": root})
    (result,) = compile_for(model, target)({"x": x})
    exact = EXACT["erf"](x.astype(np.float64) / root)
    ulps = np.abs(result - exact) / np.spacing(np.abs(np.float32(exact)))
    assert ulps.max() <= ERROR_BOUNDS["erf"]

import math

import numpy as np
import pytest

import tensorkiln as tk
from tests.support.models import Fed, compile_for, single_node

STEPS = {
    "none": np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2),
    "tanh": lambda x: 1 / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("approximate", STEPS)
@pytest.mark.parametrize(("dtype", "bound"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_the_negative_tail_keeps_its_relative_precision(target, approximate, dtype, bound):
    x = np.concatenate([np.linspace(-9, 9, 20001), [1e30, np.inf, np.nan]], dtype=dtype)
    model, feeds = single_node("Gelu", Fed(x), approximate=approximate)
    (result,) = compile_for(model, target)(feeds)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(result, x * STEPS[approximate](x.astype(np.float64)), bound)


def test_the_far_tail_has_no_subnormal_results():
    model, feeds = single_node("Gelu", Fed(np.linspace(-20, -9, 2001, dtype=np.float32)))
    (result,) = tk.compile(model).run(feeds)
    assert result[-1] < 0
    assert ((result == 0) | (np.abs(result) > 1e-30)).all()

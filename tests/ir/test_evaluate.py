import numpy as np
import pytest

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.expr import choose, const
from tensorkiln.ir.tensor import Tensor, compute

X, ARRAY = Tensor("x", (3, 4), FLOAT32), np.arange(12, dtype=np.float32).reshape(3, 4)


@pytest.mark.parametrize(
    "position", [lambda i: i[0], lambda i: 3 - 2 * i[0], lambda i: i[1], lambda i: i[0] + i[1]]
)
@pytest.mark.parametrize("row", [lambda i: 1, lambda i: i[0]])
def test_a_choice_takes_the_nearest_option_to_its_position(position, row):
    def element(i):
        return choose(position(i), [X[row(i), i[1]], const(-1, FLOAT32), X[2, i[1]] * 2])

    expected = [
        [ARRAY[row(i), i[1]], -1, ARRAY[2, i[1]] * 2][np.clip(position(i), 0, 2)]
        for i in np.ndindex(3, 4)
    ]
    assert evaluate([compute("y", (3, 4), element)], {X: ARRAY})[0].ravel().tolist() == expected

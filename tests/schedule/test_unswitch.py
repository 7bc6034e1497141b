"""An unswitched guard is tested once, and the side that is not taken computes nothing."""

import numpy as np
import pytest

from tensorkiln import schedule as step
from tensorkiln.base.errors import ScheduleError
from tensorkiln.ir.evaluate import evaluate
from tensorkiln.ir.expr import guard
from tensorkiln.ir.loops import Allocate, If, statements_in
from tensorkiln.ir.tensor import compute, reduce_within
from tensorkiln.schedule import Schedule, lower
from tests.schedule.programs import tensor
from tests.support.kernels import Native, random_inputs


def running_sums_of_some_rows():
    x, gains = tensor("x", 9, 7), tensor("gains", 9)
    squares = compute("squares", (9,), lambda i: gains[i] * gains[i])
    sums = reduce_within(
        "sums", x.shape, [7], lambda i, k: x[i[0], k[0]], lambda i, k: [i[1] - k[0]]
    )
    out = compute("out", x.shape, lambda i: guard(squares[i[0]] > 0.3, sums[i], -1), "m n")
    return Schedule([x, gains], [out])


def test_only_the_side_that_reads_a_stage_computes_it(target):
    s = running_sums_of_some_rows()
    step.compute_at(s, "sums", "out/m")
    step.unswitch(s, "out/m")
    (choice,) = (x for x in statements_in(lower(s, "f").body) if isinstance(x, If))
    assert isinstance(choice.body, Allocate)
    assert not any(isinstance(x, Allocate) for x in statements_in(choice.otherwise))

    arrays = random_inputs(s.inputs)
    x, gains = arrays.values()
    expected = np.where(gains[:, None] ** 2 > 0.3, x.cumsum(1), -1)
    for (result,) in (Native(s, target)(arrays), evaluate(s.outputs, arrays)):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_guard_that_inner_loops_change_is_refused():
    s = running_sums_of_some_rows()
    step.unswitch(s, step.split(s, "out/m", 2)[0])
    with pytest.raises(ScheduleError, match="varies inside"):
        lower(s, "f")


def test_a_guard_that_reads_an_inner_stage_is_refused():
    s = running_sums_of_some_rows()
    step.compute_at(s, "squares", "out/m")
    step.unswitch(s, "out/m")
    with pytest.raises(ScheduleError, match="squares is tested in out/m"):
        lower(s, "f")

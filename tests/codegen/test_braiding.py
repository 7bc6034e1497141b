"""Long chains of arithmetic take turns, and give the bits that they give one after another."""

import numpy as np
import pytest

from tensorkiln.base.dtypes import FLOAT32
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.statements import emit_kernel
from tensorkiln.ir.expr import call
from tensorkiln.ir.index import minimum, symbol, variable
from tensorkiln.ir.loops import UNROLLED, VECTORISED, For, Function, Storage, Store
from tensorkiln.ir.tensor import Tensor
from tests.support.models import Fed, check, compile_for, random, single_node

X, Y = Tensor("x", (64,), FLOAT32), Tensor("y", (64,), FLOAT32)
COPY, LANE, COUNT = variable("copy", 6), variable("lane", 8), symbol("count")
AT = 8 * COPY + LANE


def divisions_and_stores(value, copies=6, lanes=8):
    """Spells the order in which a kernel of unrolled vectors divides (`/`) and stores (`=`)."""
    body = For(COPY, copies, For(LANE, lanes, Store(Y, (AT,), value), VECTORISED), UNROLLED)
    function = Function("f", tuple((t, Storage.whole(t)) for t in (X, Y)), (COUNT,), body)
    lines = emit_kernel(function, Target().cpu).text.splitlines()
    return "".join(
        "/" if " fdiv " in line else "="
        for line in lines
        if line.startswith("  ") and (" fdiv " in line or "store" in line)
    )


def test_copies_of_a_long_function_take_turns_in_even_groups():
    assert divisions_and_stores(call("sigmoid", X[AT])) == "///===///==="


def test_a_shorter_last_vector_is_on_its_own():
    lanes = minimum(43 - 8 * COPY, 8)
    assert divisions_and_stores(call("sigmoid", X[AT]), lanes=lanes) == "///===//==/="


@pytest.mark.parametrize(
    ("value", "copies"),
    [
        (1 / X[AT], 6),
        (call("sigmoid", Y[LANE]), 6),
        (call("sigmoid", X[AT]), minimum(COUNT, 6)),
    ],
    ids=["short", "reads what an earlier copy wrote", "count is open"],
)
def test_other_copies_run_one_after_another(value, copies):
    assert divisions_and_stores(value, copies) == "/=" * 6


@pytest.mark.cpu
@pytest.mark.parametrize("length", [64, 75, 100_003])
def test_a_braided_row_has_the_bits_of_an_open_one(length, target):
    x = 4 * random(length)
    fixed, feeds = single_node("Tanh", Fed(x, x.shape))
    check(fixed, feeds, target)
    models = fixed, single_node("Tanh", Fed(x, ("n",)))[0]
    braided, plain = (compile_for(each, target)(feeds) for each in models)
    np.testing.assert_array_equal(braided[0], plain[0])

import pytest

from tensorkiln.base.dtypes import INT64
from tensorkiln.base.target import Target
from tensorkiln.codegen.llvm.statements import emit_host, emit_kernel
from tensorkiln.ir.index import symbol, variable
from tensorkiln.ir.loops import (
    PARALLEL,
    For,
    Function,
    Invoke,
    Let,
    Storage,
    Store,
    address_of,
    block,
)
from tensorkiln.ir.tensor import Tensor

X, Y = Tensor("x", (4,), INT64), Tensor("y", (4,), INT64)
LOOP = variable("i", 4)


def reads_of_x(between, is_host=False):
    """Counts the loads of `x[0]` in a function that copies it before and after a statement."""
    body = block([Store(Y, (1,), X[0]), between, Store(Y, (2,), X[0])])
    function = Function("f", tuple((t, Storage.whole(t)) for t in (X, Y)), (), body)
    text = (
        emit_host(function, Target().cpu) if is_host else emit_kernel(function, Target().cpu).text
    )
    return text.count("load i64, ptr %buffer0,")


def test_a_load_outlasts_a_store_elsewhere_only_in_a_kernel():
    assert reads_of_x(Store(Y, (3,), Y[0])) == 1
    assert reads_of_x(Store(Y, (3,), Y[0]), is_host=True) == 2


@pytest.mark.parametrize(
    "between",
    [
        Store(X, (0,), X[0] + 1),
        Invoke("change", (address_of(X), X[0])),
        Let(symbol("n"), X[0]),
        For(LOOP, 4, Store(X, (LOOP,), Y[0])),
        For(LOOP, 4, Store(X, (LOOP,), Y[0]), PARALLEL),
    ],
    ids=["store", "call", "binding", "loop", "parallel loop"],
)
def test_a_load_is_repeated_after_what_may_change_it(between):
    assert reads_of_x(between) == 2

"""Defines the operators that the host program carries out itself.

`Builder.add` is given their types.
"""

from __future__ import annotations

from typing import Any, NoReturn

from tensorkiln.base.errors import InternalError
from tensorkiln.graph.operator import Kind, Operator, operator


def _no_expression(*operands: Any, **attributes: Any) -> NoReturn:
    raise InternalError("a host operator has no tensor expression")


def host_operator(name: str) -> Operator:
    return operator(Kind.HOST, name=name)(_no_expression)


REQUIRE = host_operator("require")
"""Fails the run with `message` if one of `margins` is negative."""

DEFINE = host_operator("define")
"""Binds the one symbol in `defines` to the index `value`."""

BIND = host_operator("bind")
"""Binds the symbols in `defines` to the elements of its int64 operand."""

DRAW = host_operator("draw")
"""Binds the one symbol in `defines` to a number that no other draw has had. Unless `seeded`, the
numbers also differ from one load of the model to the next."""

KERNEL = host_operator("kernel")
"""Runs its subgraph as one kernel. Once selected, it has an `algorithm`, and in `sizes` the value
of each of its workload's symbols."""

ALIAS = host_operator("alias")
"""Its operand's memory, under another shape."""

IF = host_operator("if")
"""Runs its first subgraph if its first operand is true, and else its second, on the other operands.

`defines` has a symbol for each dimension of a result that only the branch that runs can tell.
"""

LOOP = host_operator("loop")
"""Runs its subgraph `limit` times, or if `conditional`, until its last result is false.

The first `carried` operands are replaced by as many of the subgraph's first results after each
iteration, and are the node's first results. The others stay as they are. Each further result of the
node holds, one after another, every iteration's value of the subgraph's result that `stacked`
gives the position of.

`defines` has `counter`, which counts the finished iterations, and the dimensions of carried values
that change. Those are bound anew for each iteration, and once more after the last. It also has the
length of each stack whose parts differ in size, which is a vector.
"""

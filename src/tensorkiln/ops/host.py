"""Operators that the host program carries out itself. `Builder.add` is given their types."""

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

KERNEL = host_operator("kernel")
"""Runs its subgraph as one kernel. Once selected, it has an `algorithm`."""

ALIAS = host_operator("alias")
"""Its operand's memory, under another shape."""

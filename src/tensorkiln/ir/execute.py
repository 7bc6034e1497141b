"""Runs a routine at compile time, a statement at a time, so that small ones fold."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import InternalError
from tensorkiln.ir.loops import Allocate, Block, For, If, Let, Statement, Store, While
from tensorkiln.ir.tensor import Routine, Tensor

MOST_STEPS = 5000
"""Statements, which take some tens of microseconds each. It is plenty for a shape subgraph."""

Evaluator: TypeAlias = Callable[[Mapping[Tensor, Array], Mapping[Any, Any]], Callable[[Any], Any]]
"""From the tensors and the variables as they are now, what gives the value of a term."""


class TooManyStepsError(Exception):
    """Signals that a routine is better left to generated code."""


def execute(
    routine: Routine,
    arrays: Mapping[Tensor, Array],
    symbols: Mapping[Any, int],
    evaluator: Evaluator,
) -> list[Array]:
    """Runs a routine and returns its outputs. Elements that it never writes are zero."""
    memory, variables, steps = dict(arrays), dict[Any, Any](symbols), 0

    def value(term: Any) -> Array:
        return np.array(evaluator(memory, variables)(term))

    def allocate(tensor: Tensor) -> None:
        memory[tensor] = np.zeros([int(value(n)) for n in tensor.shape], tensor.dtype.numpy)

    def run(statement: Statement) -> None:
        nonlocal steps
        steps += 1
        if steps > MOST_STEPS:
            raise TooManyStepsError
        match statement:
            case Block(body):
                for child in body:
                    run(child)
            case For(var, extent, body):
                for variables[var] in range(int(value(extent))):
                    run(body)
            case While(condition, body):
                while value(condition):
                    run(body)
            case If(condition, body, otherwise):
                run(body if value(condition) else otherwise)
            case Let(name, term):
                variables[name] = value(term)
            case Store(tensor, indices, term, None):
                memory[tensor][tuple(int(value(index)) for index in indices)] = value(term)
            case Allocate(tensor, _, _, body):
                allocate(tensor)
                run(body)
            case _:
                raise InternalError(f"{routine.name} has a statement that only runs compiled")

    for output in routine.outputs:
        allocate(output)
    run(routine.body)
    return [memory[output] for output in routine.outputs]

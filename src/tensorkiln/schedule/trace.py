"""Makes each step all or nothing, and records it so that it can be stored and replayed.

A trace is JSON: a list of `[primitive, {parameter: value}]`.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from tensorkiln.base.declarations import declared, table
from tensorkiln.base.errors import ScheduleError
from tensorkiln.schedule.legality import check_placement
from tensorkiln.schedule.state import Schedule

P = ParamSpec("P")
R = TypeVar("R")


class Primitive(Generic[P, R]):
    """Wraps a function that edits a schedule, and whose other arguments are JSON values."""

    def __init__(self, step: Callable[Concatenate[Schedule, P], R]) -> None:
        self.name, self._step = step.__name__, step
        self._parameters = list(inspect.signature(step).parameters)[1:]
        functools.update_wrapper(self, step)

    def __call__(self, schedule: Schedule, /, *args: P.args, **kwargs: P.kwargs) -> R:
        before = {name: copy.copy(part) for name, part in vars(schedule).items()}
        arguments = {**dict(zip(self._parameters, args, strict=False)), **kwargs}
        try:
            result = self._step(schedule, *args, **kwargs)
            check_placement(schedule)
        except ScheduleError as error:
            vars(schedule).update(before)
            listed = ", ".join(map(repr, arguments.values()))
            raise ScheduleError(f"{self.name}({listed}): {error}") from None
        schedule.trace.append([self.name, {k: _as_json(v) for k, v in arguments.items()}])
        return result


@functools.cache
def primitives() -> Mapping[str, Primitive[..., Any]]:
    """Returns every primitive by the name that it has in a trace."""
    return table(declared(Primitive, "tensorkiln.schedule"), lambda each: each.name)


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


def replay(schedule: Schedule, trace: Sequence[Any]) -> None:
    for number, step in enumerate(trace, 1):
        match step:
            case [str(name), dict(arguments)] if name in primitives():
                try:
                    primitives()[name](schedule, **arguments)
                except (TypeError, AttributeError) as error:
                    raise ScheduleError(f"step {number} ({name}) is malformed: {error}") from error
            case _:
                raise ScheduleError(f"step {number} is not a known primitive: {step!r}")

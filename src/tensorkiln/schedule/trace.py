"""Makes each step all or nothing, and records it so that it can be stored and replayed.

A trace is JSON: a list of `[primitive, {parameter: value}]`.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, ParamSpec, TypeVar

from tensorkiln.base.errors import ScheduleError
from tensorkiln.schedule.legality import check_placement
from tensorkiln.schedule.state import Schedule

P = ParamSpec("P")
R = TypeVar("R")

PRIMITIVES: dict[str, Callable[..., Any]] = {}


def primitive(step: Callable[Concatenate[Schedule, P], R]) -> Callable[Concatenate[Schedule, P], R]:
    """Registers a function that edits a schedule, and whose other arguments are JSON values."""
    names = list(inspect.signature(step).parameters)[1:]

    @functools.wraps(step)
    def checked(schedule: Schedule, /, *args: P.args, **kwargs: P.kwargs) -> R:
        before = {name: copy.copy(part) for name, part in vars(schedule).items()}
        arguments = {**dict(zip(names, args, strict=False)), **kwargs}
        try:
            result = step(schedule, *args, **kwargs)
            check_placement(schedule)
        except ScheduleError as error:
            vars(schedule).update(before)
            listed = ", ".join(map(repr, arguments.values()))
            raise ScheduleError(f"{step.__name__}({listed}): {error}") from None
        schedule.trace.append([step.__name__, {k: _as_json(v) for k, v in arguments.items()}])
        return result

    PRIMITIVES[step.__name__] = checked
    return checked


def _as_json(value: Any) -> Any:
    return [_as_json(item) for item in value] if isinstance(value, list | tuple) else value


def replay(schedule: Schedule, trace: Sequence[Any]) -> None:
    for number, step in enumerate(trace, 1):
        match step:
            case [str(name), dict(arguments)] if name in PRIMITIVES:
                try:
                    PRIMITIVES[name](schedule, **arguments)
                except (TypeError, AttributeError) as error:
                    raise ScheduleError(f"step {number} ({name}) is malformed: {error}") from error
            case _:
                raise ScheduleError(f"step {number} is not a known primitive: {step!r}")

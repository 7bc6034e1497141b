"""Holds what a run has shown about a model's inputs, and the error that asks to know more."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from tensorkiln.base.dtypes import Array
from tensorkiln.base.errors import UnsupportedError
from tensorkiln.base.text import quote_all

Form: TypeAlias = tuple[tuple[str, int], ...] | None
"""The tensors that an input holds, as a name and a rank for each. None for an empty optional."""


@dataclass(frozen=True)
class InputAllowances:
    """Holds the ways in which inputs may depart from what is usual."""

    unequal: frozenset[str] = frozenset()
    """Names of dimensions that stand for more than one size."""
    fed: frozenset[str] = frozenset()
    """Inputs that are given in place of their initialisers."""

    def __bool__(self) -> bool:
        return bool(self.unequal or self.fed)


@dataclass(frozen=True)
class InputFacts:
    """Holds what a run has shown about the inputs, beyond what the model declares."""

    forms: Mapping[str, Form] = field(default_factory=dict)
    values: Mapping[str, Array] = field(default_factory=dict)
    allowances: InputAllowances = field(default_factory=InputAllowances)
    has_private_caches: bool = False
    """Whether only the model reads its caches, which start empty. They then need not evict rows."""


class NeedsSpecialisingError(UnsupportedError):
    """Signals that a rank, an axis or a mode is not known until some of the graph's inputs are."""

    def __init__(
        self,
        subject: str,
        values: Iterable[str] = (),
        shapes: Iterable[str] = (),
        containers: Iterable[str] = (),
        needs_data: bool = False,
    ) -> None:
        self.values = tuple(values)
        """The inputs whose elements it depends on."""
        self.shapes = tuple(shapes)
        """The inputs whose shapes it depends on, where the model leaves those open."""
        self.needs_data = needs_data
        """Whether one of `values` is more than a switch, which is a single integer or bool."""
        needs = []
        if self.values:
            needs.append(f"the value of {quote_all(self.values)} (make it an initialiser)")
        if self.shapes:
            needs.append(f"the shape of {quote_all(self.shapes)} (give it in the input shapes)")
        if names := quote_all(containers):
            needs.append(f"what {names} holds (make each tensor in it an input of its own)")
        super().__init__(
            f"{subject} must be known when compiling, but depends on {' and on '.join(needs)}"
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ("", self.values, self.shapes, (), self.needs_data), {"args": self.args}

    def to_json(self) -> list[Any]:
        return [str(self), self.values, self.shapes, self.needs_data]

    @classmethod
    def from_json(cls, data: list[Any]) -> NeedsSpecialisingError:
        message, values, shapes, needs_data = data
        error = cls("", values, shapes, needs_data=needs_data)
        error.args = (message,)
        return error

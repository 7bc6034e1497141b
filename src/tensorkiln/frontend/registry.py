"""Registers converters, the functions that build each ONNX operator from graph operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, Generic, ParamSpec, TypeAlias, TypeVar

from tensorkiln.base.declarations import declared, table
from tensorkiln.frontend.items import Item

P = ParamSpec("P")
R = TypeVar("R", bound=Item | Sequence[Item])


@dataclass(frozen=True, eq=False)
class Converter(Generic[P, R]):
    """Holds a function and the operator that it serves.

    Other converters call it as the function.
    """

    __wrapped__: Callable[P, R]
    """Under this name, `inspect.signature` finds it."""
    domain: str
    op_type: str
    since: int
    passes_on: Sequence[Callable[..., object]]

    def __call__(self, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    @cached_property
    def attributes(self) -> frozenset[str]:
        return frozenset(_keywords(self))


AnyConverter: TypeAlias = Converter[..., Any]


def _keywords(function: Callable[..., object]) -> Iterator[str]:
    parameters = inspect.signature(function).parameters.values()
    yield from (each.name for each in parameters if each.kind is each.KEYWORD_ONLY)
    for other in function.passes_on if isinstance(function, Converter) else ():
        yield from _keywords(other)


def converter(
    op_type: str,
    *,
    since: int = 1,
    domain: str = "",
    passes_on: Sequence[Callable[..., object]] = (),
) -> Callable[[Callable[P, R]], Converter[P, R]]:
    """Makes a function an operator's converter, from opset `since` until a later one takes over.

    It gets an `OnnxBuilder`, the operands (None for one that is left out), and the attributes as
    keywords, with the defaults of the model's opset filled in. Counts and element types have been
    checked against the schema. Ranks, sizes and the attributes' values are for it to check.
    `passes_on` lists the functions to which it hands the attributes that it does not name.
    """
    return lambda convert: Converter(convert, domain, op_type, since, passes_on)


@cache
def converters() -> Mapping[tuple[str, str, int], AnyConverter]:
    """Returns every converter by its domain, its operator and the first opset that it serves."""
    found = declared(Converter, "tensorkiln.frontend.converters")
    return table(
        (x for each in found for x in _stacked(each)), lambda x: (x.domain, x.op_type, x.since)
    )


def _stacked(function: object) -> Iterator[AnyConverter]:
    """Yields a converter for each decorator that a function has."""
    while isinstance(function, Converter):
        yield function
        function = function.__wrapped__


@lru_cache(maxsize=1024)
def find_converter(domain: str, op_type: str, opset: int) -> AnyConverter | None:
    keys = [
        key for key in converters() if key[1] == op_type and key[0] == domain and key[2] <= opset
    ]
    return converters()[max(keys)] if keys else None

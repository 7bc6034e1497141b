"""The converters: for each ONNX operator, the function that builds it from graph operators."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from tensorkiln.frontend.items import Item

Convert = TypeVar("Convert", bound=Callable[..., Item | Sequence[Item]])


@dataclass(frozen=True)
class Converter:
    convert: Callable[..., Item | Sequence[Item]]
    passes_on: Sequence[Callable[..., object]] = ()

    @cached_property
    def attributes(self) -> frozenset[str]:
        signatures = map(inspect.signature, (self.convert, *self.passes_on))
        parameters = (p for each in signatures for p in each.parameters.values())
        return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)


CONVERTERS: dict[tuple[str, str], dict[int, Converter]] = {}
"""By domain and operator, then by the first opset that each serves."""


def converter(
    op_type: str,
    *,
    since: int = 1,
    domain: str = "",
    passes_on: Sequence[Callable[..., object]] = (),
) -> Callable[[Convert], Convert]:
    """Registers a function for an operator, from opset `since` until a later one takes over.

    It gets an `OnnxBuilder`, the operands (None for one that is left out), and the attributes as
    keywords, with the defaults of the model's opset filled in. Counts and element types have been
    checked against the schema. Ranks, sizes and the attributes' values are for it to check.
    `passes_on` lists the functions to which it hands the attributes that it does not name.
    """

    def register(convert: Convert) -> Convert:
        variants = CONVERTERS.setdefault((domain, op_type), {})
        if since in variants:
            raise ValueError(f"{op_type} already has a converter since opset {since}")
        variants[since] = Converter(convert, passes_on)
        return convert

    return register


def find_converter(domain: str, op_type: str, opset: int) -> Converter | None:
    variants = CONVERTERS.get((domain, op_type), {})
    return variants.get(max((since for since in variants if since <= opset), default=0))

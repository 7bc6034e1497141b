"""Converts indices to and from JSON: an integer, or a list that starts with an operation's name."""

from __future__ import annotations

from typing import Any

from tensorkiln.ir.index import (
    Extremum,
    FloorDiv,
    Index,
    Mod,
    Product,
    Sum,
    Symbol,
    extremum,
    linear,
    product,
    symbol,
)


def index_to_json(index: Index) -> Any:
    if isinstance(index, int):
        return index
    if isinstance(index, Symbol):
        return ["symbol", index.name, index.low, index.high]
    operands = [index_to_json(operand) for operand in index.operands]
    match index:
        case Sum():
            return [
                "sum",
                index.constant,
                *sorted(map(list, zip(operands, index.factors, strict=True)), key=str),
            ]
        case Product():
            return ["product", *sorted(operands, key=str)]
        case Extremum():
            return ["max" if index.sign > 0 else "min", *sorted(operands, key=str)]
        case FloorDiv() | Mod():
            return ["div" if isinstance(index, FloorDiv) else "mod", *operands]
    raise ValueError(f"{index} is not made of symbols")


def index_from_json(data: Any) -> Index:
    match data:
        case int():
            return data
        case ["symbol", str(name), int(least), int(most)]:
            return symbol(name, least, most)
        case ["sum", int(constant), *terms]:
            return linear(((index_from_json(atom), factor) for atom, factor in terms), constant)
        case ["product", *factors]:
            return product(map(index_from_json, factors))
        case ["max" | "min" as name, *options]:
            return extremum(tuple(map(index_from_json, options)), 1 if name == "max" else -1)
        case ["div", dividend, divisor]:
            return index_from_json(dividend) // index_from_json(divisor)
        case ["mod", dividend, divisor]:
            return index_from_json(dividend) % index_from_json(divisor)
    raise ValueError(f"{data!r} is not an index")

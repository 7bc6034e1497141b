"""Prints the loop IR as text for people to read."""

from __future__ import annotations

from collections.abc import Iterator

from tensorkiln.ir.layout import Layout
from tensorkiln.ir.loops import (
    SERIAL,
    Allocate,
    Block,
    For,
    Function,
    If,
    Invoke,
    Let,
    Map,
    Prefetch,
    Return,
    Statement,
    Storage,
    Store,
    While,
)
from tensorkiln.ir.tensor import Tensor


def format_function(function: Function) -> str:
    parameters = [_buffer(tensor, storage) for tensor, storage in function.buffers]
    parameters += map(repr, function.symbols)
    header = f"def {function.name}({', '.join(parameters)}):"
    return "\n".join([header, *_lines(function.body, "  ")]) + "\n"


def _listed(items: tuple[object, ...]) -> str:
    return ", ".join(map(repr, items))


def _buffer(tensor: Tensor, storage: Storage) -> str:
    text = f"{tensor.name}: {tensor.dtype}[{_listed(storage.shape)}]"
    if storage.layout != Layout.plain(tensor.rank):
        text += f"{{{storage.layout}}}"
    if any(origin != 0 for origin in storage.origin):
        text += f" from [{_listed(storage.origin)}]"
    return text


def _lines(statement: Statement, indent: str) -> Iterator[str]:
    deeper = indent + "  "
    match statement:
        case Block(body):
            for child in body:
                yield from _lines(child, indent)
        case For(var, extent, body, kind):
            yield f"{indent}for {var} in {'range' if kind is SERIAL else kind.name}({extent}):"
            yield from _lines(body, deeper)
        case While(condition, body):
            yield f"{indent}while {condition}:"
            yield from _lines(body, deeper)
        case If(condition, body, otherwise):
            yield f"{indent}if {condition}:"
            yield from _lines(body, deeper)
            if otherwise != Block(()):
                yield f"{indent}else:"
                yield from _lines(otherwise, deeper)
        case Let(name, value):
            yield f"{indent}{name} = {value}"
        case Store(tensor, indices, value, combine):
            sign = {None: "", "add": "+", "mul": "*"}.get(combine, combine)
            yield f"{indent}{tensor[indices]} {sign}= {value}"
        case Allocate(tensor, storage, scope, body):
            yield f"{indent}{scope.name} {_buffer(tensor, storage)}"
            yield from _lines(body, indent)
        case Prefetch(tensor, indices, distance, level):
            yield f"{indent}prefetch(&{tensor[indices]} + {distance}, L{level})"
        case Map(tensor, address):
            yield f"{indent}{tensor} at {address}"
        case Invoke(function, arguments, result):
            assigned = "" if result is None else f"{result} = "
            yield f"{indent}{assigned}{function}({_listed(arguments)})"
        case Return(status):
            yield f"{indent}return {status}"

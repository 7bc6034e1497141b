"""Says which loop kinds, scopes and instructions the steps of a schedule may name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TypeVar

from tensorkiln.ir.instructions import Instruction
from tensorkiln.ir.loops import (
    LOCAL,
    PARALLEL,
    SCRATCH,
    SERIAL,
    UNROLLED,
    VECTORISED,
    LoopKind,
    Scope,
)

_Named = TypeVar("_Named", bound=LoopKind | Scope)


class Vocabulary:
    """Holds the words that every target has, and those that one kind of target adds."""

    def __init__(
        self,
        loop_kinds: Iterable[LoopKind] = (),
        scopes: Iterable[Scope] = (),
        instructions: Iterable[Instruction] = (),
    ) -> None:
        self.loop_kinds = _by_name(SERIAL, PARALLEL, UNROLLED, VECTORISED, *loop_kinds)
        self.scopes = _by_name(SCRATCH, LOCAL, *scopes)
        self.instructions = _by_name(*instructions)


def _by_name(*words: _Named) -> dict[str, _Named]:
    return {word.name: word for word in words}

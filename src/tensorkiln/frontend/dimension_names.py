"""Decides which of the inputs' open dimensions share a symbol.

A name on a dimension is only a hint, since exporters reuse names on unrelated axes. So axes start
with symbols of their own. Where two with one name meet, in a broadcast or a check that they are
equal, the model is imported again with one symbol for both, which is what makes such code fast.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TypeAlias, TypeVar

from tensorkiln.base.errors import ModelError
from tensorkiln.ir.index import Index, Symbol, symbol
from tensorkiln.ir.node import variables_of

T = TypeVar("T")
Declared: TypeAlias = tuple[int | str, ...]
"""A shape in which text is the name of an open dimension, and empty if it has none."""
_Group: TypeAlias = tuple[str, int]
"""The axes of all inputs that have a name for the first time in their shape, or for the second,
and so on. They are tied all at once, so that 60 inputs do not cost 60 imports."""


class _TiedError(Exception):
    """Signals that dimensions have just been tied, and the import must start again."""


def is_a_name(text: str) -> bool:
    """Tells a name from what exporters write for an unknown size, such as `?` and `None`."""
    return any(map(str.isalpha, text)) and text.lower() not in ("none", "null", "unknown")


class DimensionNames:
    def __init__(self, shapes: Mapping[str, Declared], distrusted: Collection[str] = ()) -> None:
        """Starts with no dimensions tied.

        A name in `distrusted` is known to stand for several sizes.
        """
        self._shapes, self._distrusted = shapes, distrusted
        self._leaders: dict[_Group, _Group] = {}
        """For each group that is tied, the one whose symbol it has."""
        self._groups: dict[Symbol, _Group] = {}
        self._origins: dict[Symbol, frozenset[Symbol]] = {}
        """The inputs' symbols, among those that might be tied, that each symbol derives from."""
        self.declared: dict[str, str] = {}
        """The model's own text for each symbol that is spelled otherwise."""

    def settle(self, build: Callable[[], T]) -> T:
        """Calls `build`, which imports the model with `shapes`, until no more dimensions meet."""
        while True:
            try:
                return build()
            except _TiedError:
                continue
            except ModelError:
                # The model may compare sizes in order to choose a rank, so try trusting every name.
                for name, occurrence in self._groups.values():
                    self._tie((name, 0), (name, occurrence))
                with suppress(ModelError):
                    if self._groups:
                        return build()
                raise

    def shapes(self) -> dict[str, tuple[Index, ...]]:
        """Gives each input its shape for a new import."""
        taken = {extent for shape in self._shapes.values() for extent in shape}
        shared: dict[_Group, Symbol] = {}
        uses = Counter[str]()
        self._groups, self.declared = {}, {}

        def new_symbol(input: str, axis: int, text: str) -> Symbol:
            uses[text] += 1
            if text and uses[text] == 1:
                return symbol(text)
            spelling = f"{input}_{axis}"
            while spelling in taken:
                spelling += "_"
            taken.add(spelling)
            self.declared |= {spelling: text} if text else {}
            return symbol(spelling)

        def dimension(input: str, axis: int, text: int | str) -> Index:
            if isinstance(text, int):
                return text
            group = (text, self._shapes[input][:axis].count(text))
            leader = self._leaders.get(group)
            own = shared[leader] if leader in shared else new_symbol(input, axis, text)
            if leader:
                shared[leader] = own
            if is_a_name(text) and text not in self._distrusted:
                self._groups[own] = leader or group
            return own

        shapes = {
            input: tuple(dimension(input, axis, text) for axis, text in enumerate(shape))
            for input, shape in self._shapes.items()
        }
        counts = Counter(name for name, _ in self._groups.values())
        self._groups = {own: group for own, group in self._groups.items() if counts[group[0]] > 1}
        self._origins = {own: frozenset([own]) for own in self._groups}
        return shapes

    def derive(self, defined: Symbol, value: Index) -> None:
        self._origins[defined] = self._origins_of([value])

    def meet(self, left: Sequence[Index], right: Sequence[Index]) -> None:
        """Ends this import if the two sides have different symbols of one name, and ties them."""
        ours, theirs = self._origins_of(left), self._origins_of(right)
        pairs = {
            (self._groups[one], self._groups[other])
            for only, others in ((ours - theirs, theirs), (theirs - ours, ours))
            for one in only
            for other in others
            if self._groups[one][0] == self._groups[other][0]
        }
        if pairs:
            self._tie(*min(pairs, key=lambda pair: (pair[0] != pair[1], pair)))
            raise _TiedError

    def _tie(self, one: _Group, other: _Group) -> None:
        joined = {self._leaders.setdefault(group, group) for group in (one, other)}
        self._leaders = {
            group: min(joined) if leader in joined else leader
            for group, leader in self._leaders.items()
        }

    def _origins_of(self, sizes: Sequence[Index]) -> frozenset[Symbol]:
        found = (self._origins.get(each, ()) for size in sizes for each in variables_of(size))
        return frozenset().union(*found)

"""Finds the nodes that a user names: by type (`Conv`), by type and index (`Conv:3`) or by name."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tensorkiln.base.errors import ModelError
from tensorkiln.base.text import did_you_mean
from tensorkiln.frontend.nodes import OnnxNode
from tensorkiln.graph.ir import Node


class NodePositions:
    """Gives each of the model's own nodes a position, in the order that they run."""

    def __init__(self, nodes: Sequence[OnnxNode]) -> None:
        self._nodes = nodes
        self._positions = {node.label: n for n, node in reversed(list(enumerate(nodes)))}
        self._of_type: dict[str, list[int]] = {}
        for position, node in enumerate(nodes):
            self._of_type.setdefault(node.op_type, []).append(position)

    def position_of(self, node: Node) -> int:
        """Returns the position of the first of the model's nodes that this one came from."""
        return min((self._positions.get(label, -1) for label in node.sources), default=-1)

    def find(self, role: str, name: str) -> list[int]:
        """Returns all the positions that `name` could mean. `role` is what the user gave it as."""
        if named := [n for n, node in enumerate(self._nodes) if name and node.name == name]:
            return named
        indexed = re.fullmatch(r"(.+):([0-9]{1,9})", name)
        found = self._of_type.get(indexed[1] if indexed else name, [])
        if found := found[int(indexed[2]) :][:1] if indexed else found:
            return found
        hint = did_you_mean(name, [*self._of_type, *(node.name for node in self._nodes)])
        raise ModelError(f"{role}: no node matches {name!r}.{hint} {self._candidates(0)}")

    def between(self, start: str | None, stop: str | None) -> range:
        """Returns the positions between `start` and `stop`, without those two.

        A type means its first node, and for `stop` its first that follows.
        """
        first = -1 if start is None else self.find("The start of graph_pack", start)[0]
        if stop is None:
            return range(first + 1, len(self._nodes))
        return range(first + 1, self._from(first + 1, "The stop of graph_pack", stop)[0])

    def through(self, start: str | None, end: str | None) -> range:
        """Returns the positions from `start` to `end`, with those two.

        A type means its first node, and for `end` its last.
        """
        first = 0 if start is None else self.find("annot_start_name", start)[0]
        if end is None:
            return range(first, len(self._nodes))
        return range(first, self._from(first, "annot_end_name", end)[-1] + 1)

    def _from(self, first: int, role: str, name: str) -> list[int]:
        if found := [position for position in self.find(role, name) if position >= first]:
            return found
        raise ModelError(
            f"{role}: {name!r} does not come after the start. {self._candidates(first)}"
        )

    def _candidates(self, first: int) -> str:
        spans = []
        for type, positions in self._of_type.items():
            if indices := [n for n, position in enumerate(positions) if position >= first]:
                ends = dict.fromkeys(f"{type}:{n}" for n in (indices[0], indices[-1]))
                spans.append(" to ".join(end if end.isprintable() else repr(end) for end in ends))
        return f"The candidates are {', '.join(spans) or 'none'}, or those nodes' own names."

"""Rebuilds a graph, trying rules on each node as it is added.

Rebuilding folds constants, shares common subexpressions and drops dead code by itself, so a pass
is just its rules. What a rule builds has the rules tried on it in turn.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tensorkiln.base.errors import InternalError
from tensorkiln.graph.builder import Builder, Input
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind, Operator, Requirement
from tensorkiln.graph.pattern import Pattern, matches
from tensorkiln.ops.host import REQUIRE

_DEEPEST_REWRITE = 64

Replace: TypeAlias = Callable[..., Value | None]


@dataclass(frozen=True)
class Rule:
    """Pairs a pattern with the function that replaces what it matches."""

    pattern: Pattern
    replace: Replace
    """From the builder, the matched value and the pattern's names as keywords, to a value of the
    same type, or None to leave it."""


def rule(rules: list[Rule], pattern: Pattern) -> Callable[[Replace], Replace]:
    def register(replace: Replace) -> Replace:
        rules.append(Rule(pattern, replace))
        return replace

    return register


class Rewriting(Builder):
    def __init__(self, rules: Sequence[Rule], parent: Builder | None = None) -> None:
        super().__init__(parent)
        self._rules: dict[str, list[Rule]] = {}
        for each in rules:
            for name in each.pattern.operators:
                self._rules.setdefault(name, []).append(each)
        self._all_rules = rules
        self._uses: Counter[Value] = Counter()
        self._active: list[str] = []
        self.original: Node | None = None
        """The node of the old graph that is being rebuilt."""

    def is_shared(self, value: Value) -> bool:
        """Says whether something else reads it too, so that rewriting it would repeat its work."""
        return self._uses[value] > 1

    def absorb(self, node: Node) -> None:
        """Has what is built next count as coming from this node as well."""
        self.sources = tuple(dict.fromkeys(node.sources + self.sources))

    def apply_all(
        self, op: str | Operator, /, *inputs: Input, **attributes: Any
    ) -> tuple[Value, ...]:
        results = super().apply_all(op, *inputs, **attributes)
        return (self._rewritten(results[0]),) if len(results) == 1 else results

    def _rewritten(self, value: Value) -> Value:
        for each in self._rules.get(value.node.op.name, ()) if value.node else ():
            for match in matches(each.pattern, value):
                self._active.append(each.replace.__name__)
                if len(self._active) > _DEEPEST_REWRITE:
                    raise InternalError(f"the rules {sorted(set(self._active))} never finish")
                replacement = each.replace(self, value, **match)
                self._active.pop()
                if replacement is not None and replacement.type == value.type:
                    return replacement
        return value

    def rebuild(self, graph: Graph) -> Graph:
        new = {value: self.input(value.name, value.type) for value in graph.inputs}
        uses = graph.use_counts()
        for node in graph.nodes:
            self.original, self.sources = node, node.sources
            results = self._copy(node, [new.get(value, value) for value in node.inputs])
            for old, result in zip(node.outputs, results, strict=True):
                new[old] = result
                # A value that replaces its own reader loses that use, and gains the reader's.
                self._uses[result] += uses[old] - any(new.get(x) is result for x in node.inputs)
        return self.finish([new.get(value, value) for value in graph.outputs], graph.output_names)

    def _copy(self, node: Node, inputs: list[Value]) -> tuple[Value, ...]:
        if node.op is REQUIRE:
            self.require(Requirement(**node.attributes))
            return ()
        if node.op.kind is not Kind.HOST:
            return self.apply_all(node.op, *inputs, **node.attributes)
        subgraphs = [Rewriting(self._all_rules, self).rebuild(graph) for graph in node.subgraphs]
        types = [value.type for value in node.outputs]
        return self.add(node.op, inputs, node.attributes, types, subgraphs).outputs


def rewrite(graph: Graph, rules: Sequence[Rule]) -> Graph:
    return Rewriting(rules).rebuild(graph)

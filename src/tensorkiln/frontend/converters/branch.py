"""Converts If."""

from __future__ import annotations

from collections.abc import Sequence

from tensorkiln.frontend.branching import branched
from tensorkiln.frontend.builder import OnnxBuilder
from tensorkiln.frontend.items import Item
from tensorkiln.frontend.registry import converter
from tensorkiln.frontend.subgraph import Subgraph
from tensorkiln.graph.ir import Value


@converter("If")
def if_(
    b: OnnxBuilder, condition: Value, *, then_branch: Subgraph, else_branch: Subgraph
) -> Sequence[Item]:
    for branch in (then_branch, else_branch):
        branch.expect(0, len(b.wanted_results))
    branches = (
        lambda inner: then_branch.build(inner, ()),
        lambda inner: else_branch.build(inner, ()),
    )
    return branched(b, b.scalar(condition, "cond"), branches, "cond")

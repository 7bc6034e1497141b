"""Turns encoded constants into plain ones, for stages that work on the weights' values."""

from __future__ import annotations

from tensorkiln.graph.encoding import constants_behind, decoded
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.graph.pattern import result_of
from tensorkiln.passes.fold_scales import fold_scales
from tensorkiln.passes.rewrite import Rewriting, Rule, rewrite, rule

RULES: list[Rule] = []
_DECODERS = ("decode", "block_weights")


def decode_constants(graph: Graph) -> Graph:
    """Gives calibration and libraries the float32 weights that they need, with scales folded in."""
    return fold_scales(rewrite(graph, RULES)) if graph.has_operator(*_DECODERS) else graph


@rule(RULES, result_of(*_DECODERS))
def plain_constant(b: Rewriting, result: Value) -> Value | None:
    return None if constants_behind([result]) is None else b.constant(decoded(result))

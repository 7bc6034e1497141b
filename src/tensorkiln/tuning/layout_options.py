"""Lists the layouts, algorithms and libraries that each layer could have, without a device."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from tensorkiln.base.target import Target
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.operator import Kind
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import product
from tensorkiln.ir.layout import Layout
from tensorkiln.strategy.libraries import libraries_for
from tensorkiln.strategy.place import target_of
from tensorkiln.strategy.select import Choice, Selection, default_choice
from tensorkiln.targets.common.problem import Problem
from tensorkiln.targets.kind import kind_of
from tensorkiln.tuning.space import plausible_algorithms

_WINDOWS = ("conv", "integer_conv", "pool")


def default_choices(fused: Graph, selection: Selection, target: Target) -> dict[Node, Choice]:
    """Returns the default choice of each top-level kernel node.

    One that became an alias counts as a copy.
    """
    top, choices = set(fused.nodes), {}
    for node, origin in selection.origins.items():
        if origin in top:
            sides = (tuple(x.type.layout for x in side) for side in (node.inputs, node.outputs))
            problem = Problem(Workload.of(origin)[0], target_of(origin, target), *sides)
            choices[origin] = selection.choices.get(node) or default_choice(problem)
    return choices


def find_images(choices: Mapping[Node, Choice]) -> set[Value]:
    """Finds the tensors that windows slide over, and those that already follow them in layout."""
    images: set[Value] = set()
    for node, (problem, _) in choices.items():
        if any(step.op.name in _WINDOWS for step in problem.anchors):
            images.update(_feeding(node), node.outputs)
        for value, layout in zip(node.outputs, problem.output_layouts, strict=True):
            if (
                value.rank > 2
                and layout == Layout.channels_last(value.rank)
                and not problem.anchors
            ):
                images.add(value)
    return {x for x in images if x.data is None and x.rank > 2 and product(x.shape[2:]) != 1}


def image_layouts(image: Value, target: Target) -> list[Layout]:
    """Lists an image's layouts: channels last, and in blocks of one vector and of two."""
    lanes = kind_of(target).vector_lanes(image.dtype, target)
    channels = image.shape[1]
    blocks = [n for n in (lanes, 2 * lanes) if isinstance(channels, int) and n < channels]
    return [
        Layout.channels_last(image.rank),
        *(Layout.plain(image.rank).blocked(1, n) for n in blocks),
    ]


def other_problems(node: Node, default: Problem, images: Collection[Value]) -> list[Problem]:
    """Lists the node's problem in each other pairing of an input layout with an output layout.

    An operand that is read beside the result, as a residual is, takes the result's layout.
    """
    if not kind_of(default.target).runs_any_kernel:
        return []
    feeding = _feeding(node)

    def laid_out(value: Value, layout: Layout, number: int | None) -> Layout:
        offered = image_layouts(value, default.target) if value in images else []
        # The layout of a graph's input is not ours to choose, and a copy of it never pays.
        is_free = number is not None and number < len(offered) and value.node is not None
        return offered[number or 0] if is_free else layout

    found = []
    for inward, outward in itertools.product((None, 0, 1, 2), repeat=2):
        inputs = (
            laid_out(value, layout, inward if value in feeding else outward)
            for value, layout in zip(node.inputs, default.input_layouts, strict=True)
        )
        outputs = map(laid_out, node.outputs, default.output_layouts, itertools.repeat(outward))
        found.append(replace(default, input_layouts=tuple(inputs), output_layouts=tuple(outputs)))
    return [problem for problem in dict.fromkeys(found) if problem != default]


def choices_for(node: Node, default: Problem, lead: str, images: Collection[Value]) -> list[Choice]:
    """Lists each plausible algorithm in the default layouts, `lead` in others, and libraries."""
    choices = [Choice(default, name) for name in plausible_algorithms(default)]
    others = other_problems(node, default, images)
    plain = replace(default, input_layouts=_plain(node.inputs), output_layouts=_plain(node.outputs))
    for problem in dict.fromkeys([default, *others, *([] if others else [plain])]):
        choices += [Choice(problem, name) for name in libraries_for(problem)]
    return choices + [Choice(problem, lead) for problem in others]


def _plain(values: Sequence[Value]) -> tuple[Layout, ...]:
    return tuple(Layout.plain(value.rank) for value in values)


def _feeding(node: Node) -> set[Value]:
    """Returns the operands that the first anchor operator reads, or all if there is none."""
    (body,) = node.subgraphs
    first = next((each for each in body.nodes if each.op.kind is Kind.ANCHOR), None)
    needed = set(first.inputs if first else body.inputs)
    for each in reversed(body.nodes):
        if not needed.isdisjoint(each.outputs):
            needed.update(each.inputs)
    return {outer for outer, inner in zip(node.inputs, body.inputs, strict=True) if inner in needed}

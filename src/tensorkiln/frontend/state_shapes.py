"""Works out the shape of a model's state: the sizes that are fixed, and those that it starts at."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from tensorkiln.base.errors import InputError
from tensorkiln.base.text import format_shape
from tensorkiln.frontend.dimension_names import is_a_name
from tensorkiln.graph.ir import Graph, Value
from tensorkiln.ir.index import Index, Symbol, SymInt, terms_of
from tensorkiln.runtime.manifest import InputAxis, StateSpec, TensorSpec
from tensorkiln.runtime.signature import fits


def sizes_fixed_by_the_model(
    graph: Graph, pairs: Mapping[str, str]
) -> dict[str, tuple[int | None, ...]]:
    """Returns the shape of each state that has an open size for which only one number will do."""
    required = dict(_required_sizes(graph))
    results = dict(zip(graph.output_names, graph.outputs, strict=True))
    shapes = {}
    for x in graph.inputs:
        if x.name is None or x.name not in pairs:
            continue
        shape: list[Any] = [
            required.get(size) if isinstance(size, Symbol) else size for size in x.shape
        ]
        y = results.get(pairs[x.name])
        if y and y.rank == x.rank and not any(map(_is_open_in_both, x.shape, y.shape)):
            # Where the output has a number, every run but the first is given that number.
            shape = [
                then if isinstance(then, int) and isinstance(own, Symbol) else size
                for size, own, then in zip(shape, x.shape, y.shape, strict=True)
            ]
        if any(size not in (None, own) for size, own in zip(shape, x.shape, strict=True)):
            shapes[x.name] = tuple(shape)
    return shapes


def _is_open_in_both(before: object, after: object) -> bool:
    return isinstance(before, SymInt) and isinstance(after, SymInt)


def _required_sizes(graph: Graph) -> Iterator[tuple[Symbol, int]]:
    """Yields the symbols that a check on every path requires to equal a number."""
    for node in graph.nodes:
        if node.op.name == "require":
            first, *others = node.attributes["margins"]
            terms, constant = terms_of(first)
            if others == [-first] and len(terms) == 1:
                ((size, factor),) = terms.items()
                if isinstance(size, Symbol) and constant % factor == 0 and constant * factor <= 0:
                    yield size, -constant // factor
        elif node.op.name == "if":
            one, other = (dict(_required_sizes(branch)) for branch in node.subgraphs)
            yield from one.items() & other.items()


def describe_state(
    pairs: Mapping[str, str],
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    graph: Graph | None = None,
) -> tuple[StateSpec, ...]:
    """Checks that each output fits its input, and says what shape a new stream's state has.

    The specs have the model's own names for dimensions. Without a graph, only those are a guide.
    """
    taken, given = ({spec.name: spec for spec in specs} for specs in (inputs, outputs))
    others = [spec for spec in inputs if spec.name not in pairs and spec.kind == "tensor"]
    values = {x.name: x for x in graph.inputs} if graph else {}
    results = dict(zip(graph.output_names, graph.outputs, strict=True)) if graph else {}
    least, specs = dict(_least_sizes(graph)) if graph else {}, []
    for input, output in pairs.items():
        _check_fit(taken[input], given[output])
        x = values.get(input)
        settled = dict.fromkeys(_growing_axes(x, results.get(output)), 0)
        settled |= {axis: least[n] for axis, n in enumerate(x.shape if x else ()) if n in least}
        specs.append(StateSpec(input, output, _start(taken[input], others, settled)))
    return tuple(specs)


def _least_sizes(graph: Graph) -> list[tuple[Index, int]]:
    """Lists the symbols that a check keeps above 1, as for a cache that must hold a window."""
    checks = (node.attributes["margins"] for node in graph.nodes if node.op.name == "require")
    found = []
    for margin, *others in checks:
        terms, constant = terms_of(margin)
        if not others and list(terms.values()) == [1] and constant < -1:
            found.append((margin - constant, -constant))
    return sorted(found, key=lambda pair: pair[1])


def _check_fit(input: TensorSpec, output: TensorSpec) -> None:
    if input.shape == ("...",):
        raise InputError(f"Input {input.name!r} has no rank, so state needs its input_shapes.")
    is_shaped = output.shape == ("...",) or fits(input.shape, output.shape)
    if output.kind != "tensor" or output.dtype not in (input.dtype, "?") or not is_shaped:
        found = output.kind if output.kind != "tensor" else output.dtype
        raise InputError(
            f"Output {output.name!r} ({found} {format_shape(output.shape)}) cannot feed input "
            f"{input.name!r} ({input.dtype} {format_shape(input.shape)}) as state."
        )


def _growing_axes(x: Value | None, y: Value | None) -> set[int]:
    """Returns the axes along which the output's size is worked out from the input's."""
    if not (x and y):
        return set()
    return {
        axis
        for axis, (before, after) in enumerate(zip(x.shape, y.shape, strict=True))
        if isinstance(after, SymInt) and after != before and before in after.variables
    }


def _start(
    state: TensorSpec, others: Sequence[TensorSpec], settled: Mapping[int, int]
) -> tuple[int | InputAxis, ...]:
    """Returns the shape of new state. `settled` has the sizes that the graph decides, by axis."""
    named = {
        name: InputAxis(spec.name, axis)
        for spec in reversed(others)
        for axis, name in enumerate(spec.shape)
        if isinstance(name, str) and is_a_name(name)
    }
    start: list[int | InputAxis] = [
        settled.get(axis, size if isinstance(size, int) else named.get(size, 0))
        for axis, size in enumerate(state.shape)
    ]
    if any(isinstance(size, InputAxis) for size in start):
        return tuple(start)
    # No name links the state to an input, so its batch is the first open axis that may be one.
    leading = [spec for spec in others if spec.shape not in ((), ("...",))]
    leading.sort(key=lambda spec: isinstance(spec.shape[0], int))
    for axis, size in enumerate(state.shape):
        if isinstance(size, str) and axis not in settled and not _names_a_length(size):
            start[axis] = InputAxis(leading[0].name, 0) if leading else 1
            break
    return tuple(start)


def _names_a_length(name: str) -> bool:
    return any(word in name.lower() for word in ("past", "seq", "len", "time", "cache"))

"""Describes a fused kernel in its logical form: no algorithm, layout or weight values yet.

It is canonical JSON, so equal kernels of any model are one workload, and it can be sent to another
process or stored.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tensorkiln.base.dtypes import DTYPES, DType
from tensorkiln.base.errors import InternalError
from tensorkiln.graph.inference import results_of
from tensorkiln.graph.ir import Graph, Node, TensorType, Value, indices_in
from tensorkiln.graph.operator import Compute, Kind, Operator, operators
from tensorkiln.ir.expr import Fail
from tensorkiln.ir.index import Symbol, SymInt, symbol
from tensorkiln.ir.index_json import index_from_json, index_to_json
from tensorkiln.ir.loops import map_terms
from tensorkiln.ir.node import Rewriter, Substitution, walk
from tensorkiln.ir.tensor import Stage, Tensor, stages_of


@dataclass(frozen=True)
class Step:
    """Holds one operator of a workload, applied to tensors."""

    op: Operator
    attributes: Mapping[str, Any]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


@dataclass(frozen=True)
class Expression:
    """Holds a workload's tensor expression."""

    inputs: tuple[Tensor, ...]
    constants: frozenset[Tensor]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]

    @property
    def anchors(self) -> list[Step]:
        return [step for step in self.steps if step.op.kind is Kind.ANCHOR]


@dataclass(frozen=True)
class Workload:
    """Identifies a fused kernel by its logical form, as canonical JSON."""

    text: str

    @classmethod
    def of(cls, kernel: Node) -> tuple[Workload, tuple[Symbol, ...]]:
        """Returns a kernel node's workload, and the graph's symbols that its own stand for."""
        (body,) = kernel.subgraphs
        mentioned = [value.shape for value in body.inputs]
        mentioned += [tuple(node.attributes.values()) for node in body.nodes]
        found = [term for term in walk(indices_in(tuple(mentioned))) if isinstance(term, Symbol)]
        own = [symbol(f"s{n}", old.low, old.high) for n, old in enumerate(found)]
        rename = Substitution(dict(zip(found, own, strict=True)))
        values = [*body.inputs, *(value for node in body.nodes for value in node.outputs)]
        number = {value: position for position, value in enumerate(values)}
        data = {
            "symbols": list(map(index_to_json, own)),
            "inputs": [
                [value.dtype.name, _to_json(value.shape, rename), outer.data is not None]
                for value, outer in zip(body.inputs, kernel.inputs, strict=True)
            ],
            "steps": [
                [
                    node.op.name,
                    [number[value] for value in node.inputs],
                    {name: _to_json(item, rename) for name, item in node.attributes.items()},
                ]
                for node in body.nodes
            ],
            "outputs": [number[value] for value in body.outputs],
        }
        return cls.from_json(data), tuple(found)

    @classmethod
    def from_json(cls, data: Any) -> Workload:
        return cls(json.dumps(data, sort_keys=True, separators=(",", ":")))

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:32]

    @cached_property
    def _data(self) -> Any:
        return json.loads(self.text)

    @cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        return tuple(symbol(*fields) for _, *fields in self._data["symbols"])

    @cached_property
    def reference(self) -> Expression:
        """Returns the expression by the operators' own definitions, to look at.

        Schedule a fresh `express()` instead.
        """
        return self.express()

    @cached_property
    def body(self) -> Graph:
        """Returns the subgraph of a kernel node that has this workload, over its own symbols."""
        expression = self.reference
        inputs = tuple(Value(TensorType(x.dtype, x.shape)) for x in expression.inputs)
        values, nodes = list(inputs), []
        for step, (_, positions, _) in zip(expression.steps, self._data["steps"], strict=True):
            node = Node(step.op, tuple(values[at] for at in positions), step.attributes)
            node.outputs = tuple(Value(TensorType(x.dtype, x.shape), node) for x in step.results)
            nodes.append(node)
            values += node.outputs
        return Graph(inputs, tuple(nodes), tuple(values[at] for at in self._data["outputs"]))

    def express(self, alternatives: Mapping[str, Compute] | None = None) -> Expression:
        """Builds a fresh tensor expression.

        `alternatives` replace the definitions of the operators that they name.
        """
        declared = self._data["inputs"]
        inputs = [
            Tensor(f"in{n}", _from_json(shape), DTYPES[dtype])
            for n, (dtype, shape, _) in enumerate(declared)
        ]
        tensors, steps = list(inputs), list[Step]()
        for name, positions, encoded in self._data["steps"]:
            op, operands = operators()[name], tuple(tensors[position] for position in positions)
            attributes = {key: _from_json(item) for key, item in encoded.items()}
            used = Operator(name, op.kind, (alternatives or {}).get(name, op.compute))
            results = results_of(used, operands, attributes)
            if used.compute is not op.compute:
                _check_types(name, results, self.reference.steps[len(steps)].results)
            _blame(results, operands, len(steps))
            steps.append(Step(op, attributes, operands, results))
            tensors += results
        constants = frozenset(t for t, (*_, known) in zip(inputs, declared, strict=True) if known)
        outputs = tuple(tensors[position] for position in self._data["outputs"])
        return Expression(tuple(inputs), constants, tuple(steps), outputs)


def _check_types(name: str, results: Sequence[Tensor], declared: Sequence[Tensor]) -> None:
    """Checks that an alternative gives the types that the operator does.

    Buffers are sized by the operator's own types, so any other would be a wild write.
    """
    if [(x.dtype, x.shape) for x in results] != [(x.dtype, x.shape) for x in declared]:
        raise InternalError(f"an alternative for {name} gives {results}, and not {declared}")


def _blame(results: Sequence[Tensor], operands: Sequence[Tensor], step: int) -> None:
    """Marks the checks in a step's new stages as that step's."""
    mark = Rewriter(lambda term: term.blaming(step) if isinstance(term, Fail) else term)
    for stage in stages_of(results, operands):
        if isinstance(stage, Stage):
            stage.values = tuple(map(mark, stage.values))
        else:
            stage.body = map_terms(stage.body, mark)


def _to_json(item: Any, rename: Substitution) -> Any:
    match item:
        case tuple():
            return [_to_json(element, rename) for element in item]
        case SymInt():
            return {"index": index_to_json(rename(item))}
        case DType():
            return {"dtype": item.name}
        case float():
            return {"float": item.hex()}  # JSON has no infinity and no NaN.
    return item


def _from_json(data: Any) -> Any:
    match data:
        case list():
            return tuple(map(_from_json, data))
        case {"index": index}:
            return index_from_json(index)
        case {"dtype": name}:
            return DTYPES[name]
        case {"float": spelling}:
            return float.fromhex(spelling)
    return data

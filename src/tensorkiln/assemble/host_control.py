"""Writes the branches and loops of the host program.

A subgraph's kernels write its results straight to where they are wanted next. What has to outlive
a block, such as a size that a branch decides, is kept in a few words of the arena.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tensorkiln.assemble.host_code import HostCode
from tensorkiln.assemble.host_memory import Buffer, HostMemory
from tensorkiln.base.dtypes import BOOL, INT64
from tensorkiln.codegen.llvm import support
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.ir.expr import Expr, from_index, to_index
from tensorkiln.ir.index import Index, Symbol
from tensorkiln.ir.loops import Block, If, Let, Store, While, branch
from tensorkiln.ir.node import variables_of
from tensorkiln.ir.tensor import Tensor
from tensorkiln.runtime.manifest import Copy

_ITERATIONS_PER_POLL = 256
"""Launches poll too, but a loop's body may have none on the host."""
_CARRIED = "a loop hands on the last value that it carried"
_UPDATED = "a loop updates its own copy of what it is given"
_STACKED = "a loop stacks values, and their total size is not known before it"


@dataclass(frozen=True)
class _Variable:
    words: Tensor
    position: int

    @property
    def value(self) -> Expr:
        return self.words[self.position]

    def set(self, value: Expr | Index) -> Store:
        word = value if isinstance(value, Expr) else from_index(value)
        return Store(self.words, (self.position,), word)


_Sizes = dict[Symbol, _Variable]


@dataclass(frozen=True)
class _Growing:
    """Tracks a stack whose final size is not known before its loop."""

    slot: int
    used: _Variable
    """How many elements it holds."""


class ControlFlow:
    def __init__(self, code: HostCode, memory: HostMemory, run: Callable[[Graph], None]) -> None:
        """Takes as `run` the function that writes the code of a graph whose inputs have buffers."""
        self._code, self._memory, self._run = code, memory, run
        self._space = memory.control_flow_space

    def branch(self, node: Node) -> None:
        code, memory, space = self._code, self._memory, self._space
        truth, operands = self._truth(node.inputs[0]), self._addresses(node.inputs[1:])
        slots = {x: memory.take_slot(space) for x in node.outputs if _is_sized_by(node, x)}
        addresses = {x: self._allocate(x, node) for x in node.outputs if x not in slots}
        with self._variables(len(node.defined_symbols)) as variables:
            sizes = dict(zip(node.defined_symbols, variables, strict=True))
            blocks = []
            for graph in node.subgraphs:
                for result, value in zip(graph.outputs, node.outputs, strict=True):
                    if value in slots:
                        memory.send_to_slot(result, slots[value])
                    else:
                        memory.send_to_address(result, addresses[value], space)
                with code.nested() as statements:
                    self._call(graph, operands)
                    self._store_sizes(sizes, node.outputs, graph.outputs)
                blocks.append(Block(tuple(statements)))
            code.add(If(truth, *blocks))
            self._bind(sizes)
        for value, slot in slots.items():
            address = code.named("result", code.slot(slot)[0])
            memory.buffers[value] = Buffer(address, space, slot=slot)

    def loop(self, node: Node) -> None:
        code, memory, (body,) = self._code, self._memory, node.subgraphs
        count, counter = node.attributes["carried"], node.attributes["counter"]
        finals, initial = node.outputs[:count], node.inputs[:count]
        stacked = [body.outputs[position] for position in node.attributes["stacked"]]
        parts = dict(zip(node.outputs[count:], stacked, strict=True))
        changing = [s for s in node.defined_symbols if any(s in x.shape for x in finals)]
        space, invariants = self._space, self._addresses(node.inputs[count:])

        with self._variables(2 + len(changing) + count + len(parts)) as variables:
            sizes = {each: next(variables) for each in (counter, *changing)}
            limit, places = next(variables), [next(variables) for _ in finals]
            growing = {
                stack: _Growing(memory.take_slot(space), next(variables))
                for stack in parts
                if _is_sized_by(node, stack)
            }
            rows = {
                part: self._allocate(stack, node) + counter * part.type.bytes
                for stack, part in parts.items()
                if stack not in growing
            }
            # What the body updates in place is copied once, to where it is wanted at the end.
            kept: dict[Value, Expr] = {}
            for own, result, first, final in zip(
                body.inputs, body.outputs, initial, finals, strict=False
            ):
                if memory.is_updated_in_place(own):
                    kept[result] = self._allocate(final, node)
                    memory.copy(kept[result], memory.address(first, space), final.type.bytes)
                    memory.copies.append(Copy(node.sources, str(final.type), _UPDATED))
            # Any other carried value is read from one slot while the next is written to another,
            # unless each has its row in a stack anyway.
            pairs = {
                result: (memory.take_slot(space), memory.take_slot(space))
                for result in body.outputs[:count]
                if result not in rows and result not in kept
            }
            code.add(sizes[counter].set(0), limit.set(node.attributes["limit"]))
            code.add(*(each.used.set(0) for each in growing.values()))
            for place, result, first in zip(places, body.outputs, initial, strict=False):
                code.add(
                    place.set(kept[result] if result in kept else memory.address(first, space))
                )
            self._store_sizes(sizes, finals, initial)

            with code.nested() as statements:
                self._bind(sizes)
                with code.nested() as poll:
                    code.return_unless_zero(code.invoke(support.POLL))
                phase = sizes[counter].value & (_ITERATIONS_PER_POLL - 1)
                code.add(If(phase.equal(0), Block(tuple(poll))))
                for part, address in (rows | kept).items():
                    memory.send_to_address(part, address, space)
                for result, (written, read) in pairs.items():
                    memory.send_to_slot(result, written)
                    memory.expect_in_slot(body.inputs[body.outputs.index(result)], read)
                current = [code.named("carried", place.value) for place in places]
                self._call(body, [*current, *invariants])
                for stack, each in growing.items():
                    self._append(each, parts[stack], node.sources)
                if node.attributes["conditional"]:
                    code.add(branch(~self._truth(body.outputs[-1]), limit.set(0)))
                self._carry(places, body.outputs[:count])
                self._store_sizes(sizes, finals, body.outputs[:count])
                for pair in pairs.values():
                    code.swap_slots(*pair)
                code.add(sizes[counter].set(counter + 1))
            for result in body.outputs:
                memory.release(memory.buffers[result])
            code.add(While(sizes[counter].value < limit.value, Block(tuple(statements))))

            self._bind(sizes)
            for stack, each in growing.items():
                if isinstance(length := stack.shape[0], Symbol) and length is not counter:
                    code.add(Let(length, each.used.value))
                # It fits already. This records how much of the slot the run has used.
                used = to_index(code.named("used", each.used.value)) * stack.dtype.size
                address = code.reserve(each.slot, used, node.sources)
                memory.buffers[stack] = Buffer(address, space, slot=each.slot)
            for final, place, result in zip(finals, places, body.outputs, strict=False):
                if result in kept:
                    continue
                memory.copy(self._allocate(final, node), place.value, final.type.bytes)
                memory.copies.append(Copy(node.sources, str(final.type), _CARRIED))
        for pair in pairs.values():
            for slot in pair:
                memory.release_slot(slot)

    @contextmanager
    def _variables(self, count: int) -> Iterator[Iterator[_Variable]]:
        buffer = self._memory.take_bytes(count * INT64.size, self._memory.host)
        words = self._code.mapped("state", buffer.address, count)
        yield (_Variable(words, position) for position in range(count))
        self._memory.discard(buffer)

    def _call(self, graph: Graph, addresses: Iterable[Expr]) -> None:
        for value, address in zip(graph.inputs, addresses, strict=True):
            self._memory.buffers[value] = Buffer(address, self._space)
        self._run(graph)

    def _addresses(self, values: Sequence[Value]) -> list[Expr]:
        return [self._memory.address(value, self._space) for value in values]

    def _allocate(self, value: Value, node: Node) -> Expr:
        return self._memory.allocate(value, node.sources, self._space)

    def _truth(self, condition: Value) -> Expr:
        address = self._memory.address(condition, self._memory.host)
        return self._code.mapped("condition", address, 1, BOOL)[0]

    def _bind(self, sizes: _Sizes) -> None:
        self._code.add(*(Let(size, variable.value) for size, variable in sizes.items()))

    def _store_sizes(self, sizes: _Sizes, wanted: Sequence[Value], found: Sequence[Value]) -> None:
        for declared, value in zip(wanted, found, strict=True):
            for size, extent in zip(declared.shape, value.shape, strict=True):
                if isinstance(size, Symbol) and size in sizes:
                    self._code.add(sizes[size].set(extent))

    def _carry(self, places: Sequence[_Variable], values: Sequence[Value]) -> None:
        for place, address in zip(places, self._addresses(values), strict=True):
            self._code.add(place.set(address))

    def _append(self, stack: _Growing, part: Value, sources: Sequence[str]) -> None:
        """Appends to a stack, which at least doubles when full, so that the time stays linear."""
        code, memory, width = self._code, self._memory, part.dtype.size
        used = to_index(code.named("used", stack.used.value))
        needed = (used + part.size) * width
        slot, spare = code.slot(stack.slot), memory.take_slot(self._space)
        with code.nested() as grow:
            memory.copy(code.reserve(spare, 2 * needed, sources), slot[0], used * width)
            code.swap_slots(stack.slot, spare)
        memory.release_slot(spare)
        code.add(If(slot[1] <= needed, Block(tuple(grow))))
        memory.copy(slot[0] + used * width, memory.address(part, self._space), part.type.bytes)
        code.add(stack.used.set(used + part.size))
        memory.copies.append(Copy(tuple(sources), str(part.type), _STACKED))


def _is_sized_by(node: Node, result: Value) -> bool:
    return any(not variables_of(n).isdisjoint(node.defined_symbols) for n in result.shape)

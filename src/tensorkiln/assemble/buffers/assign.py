"""Gives values views, wherever that saves a copy and is sure to be safe.

It first goes backwards through a graph. The parts of a concatenation, and the operand of an
update, are put where the result lies, so nested concatenations end up in the outermost one. It then
goes forwards, and reads each slice from wherever its operand has come to lie.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from tensorkiln.assemble.buffers.constraints import check_alignment, check_pitches
from tensorkiln.assemble.buffers.movement import (
    Box,
    MustCopy,
    Piece,
    box_in_operand,
    concat_parts,
    moved_values,
    partial_concat,
    pieces_of,
)
from tensorkiln.assemble.buffers.pitches import specialise_pitches
from tensorkiln.assemble.buffers.views import BufferPlan, View
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.base.target import Target
from tensorkiln.graph.growth import growth_of
from tensorkiln.graph.ir import Graph, Node, Value
from tensorkiln.graph.workload import Workload
from tensorkiln.ir.index import total
from tensorkiln.ir.node import variables_of
from tensorkiln.ops.host import ALIAS, KERNEL, LOOP
from tensorkiln.runtime.manifest import Copy
from tensorkiln.strategy.place import general_target
from tensorkiln.strategy.select import default_choice
from tensorkiln.targets.common.problem import Problem


def assign_buffers(
    graph: Graph, requests: Mapping[Node, KernelRequest], target: Target
) -> BufferPlan:
    """Plans the views of a selected graph, and adapts its kernels to them.

    The requests were chosen for dense operands. They keep their algorithms and traces, so a tuning
    record serves a kernel wherever its operands lie.
    """
    plan = BufferPlan.without_views(graph, requests)
    _Assignment(graph, plan, target, None).run()
    specialise_pitches(plan)
    return plan


class _Assignment:
    def __init__(self, graph: Graph, plan: BufferPlan, target: Target, parent: Node | None) -> None:
        """Indexes a graph's reads. `parent` is the branch or loop that the graph is a body of."""
        self._graph, self._plan, self._target, self._parent = graph, plan, target, parent
        self._requests = {node: plan.requests[node] for node in graph.nodes if node.op is KERNEL}
        self._position = {node: position for position, node in enumerate(graph.nodes)}
        self._bound_at = {x: n for n, node in enumerate(graph.nodes) for x in node.defined_symbols}
        self._results = set(map(plan.source_of, graph.outputs))
        self._readers: dict[Value, list[tuple[Node, Value]]] = defaultdict(list)
        """For each value, every read of it or of an alias of it, in order."""
        for node in graph.nodes:
            for value in node.inputs:
                self._readers[plan.source_of(value)].append((node, value))
        self._overwritten_at: dict[Value, int] = {}
        """The position of the update that destroys a value."""
        self._reasons: dict[Node, str] = {}

    def run(self) -> None:
        kernels = [
            node
            for node, request in self._requests.items()
            if len(node.outputs) == 1 and node.inputs and not request.is_library
        ]
        slices = []
        for node in reversed(kernels):
            (body,), (result,) = node.subgraphs, node.outputs
            (made,), moved = body.outputs, moved_values(body)
            if growth := growth_of(node):
                self._plan.grown[node] = growth
                self._use_in_place_form(node)
            elif made.node and made.node.op.in_place:
                self._attempt(self._update_in_place, node)
            elif concat := made.producer("concat"):
                if not moved.isdisjoint(concat.inputs):
                    self._attempt(self._place_operands, node)
            elif made in moved:
                joins = any(step.op.name == "concat" for step in body.nodes)
                if joins or result in self._results or result in self._plan.written_in_place:
                    self._attempt(self._place_operands, node)
                else:
                    slices.append(node)
        for node in reversed(slices):
            self._attempt(self._read_in_place, node)

        for node in self._graph.nodes:
            if reason := self._reasons.get(node):
                (copied,) = self._plan.remainders.get(node, node).outputs
                self._plan.copies.append(Copy(node.sources, str(copied.type), reason))
            for subgraph in node.subgraphs if node.op is not KERNEL else ():
                _Assignment(subgraph, self._plan, self._target, node).run()

    def _attempt(self, saving: Callable[[Node], None], node: Node) -> None:
        """Tries one way to save a copy, and notes the reason if it is refused.

        Each way raises before it changes the plan, or not at all.
        """
        try:
            saving(node)
        except MustCopy as refusal:
            self._reasons[node] = str(refusal)

    def _update_in_place(self, node: Node) -> None:
        (body,) = node.subgraphs
        update = body.outputs[0].node
        assert update
        old = update.inputs[0]
        if old.node:
            if old in moved_values(body):
                raise MustCopy("it updates a view of a tensor")
            return  # The kernel computes what it updates, so it copies nothing.
        if sum(step.op is update.op for step in body.nodes) > 1:
            raise MustCopy("it is fused with another update")
        operand = node.inputs[body.inputs.index(old)]
        box, written = self._box_of(node.outputs[0]), self._plan.source_of(operand)
        view = self._carried_view(node, operand, box) or self._view_in_result(node, operand, box)[1]
        reads = [reader for reader, _ in self._readers[written]]
        if reads[-1] is not node or reads.count(node) > 1 or body.use_counts()[old] > 1:
            raise MustCopy("the tensor that it updates is still needed")
        self._plan.written_in_place[written], self._plan.updated[node] = view, operand
        self._overwritten_at[written] = self._position[node]
        self._use_in_place_form(node)

    def _use_in_place_form(self, node: Node) -> None:
        # A stored trace is for the kernel that copies, and this is another.
        request = self._requests[node]
        problem = replace(request.problem, in_place=True)
        self._plan.requests[node] = KernelRequest(problem, request.algorithm)

    def _carried_view(self, node: Node, operand: Value, box: Box) -> View | None:
        """Returns the view of an operand that a loop carries, if the update is what it hands on."""
        loop, graph, written = self._parent, self._graph, self._plan.source_of(operand)
        if not loop or loop.op is not LOOP:
            return None
        carried = graph.inputs[: loop.attributes["carried"]]
        if written not in carried:
            return None
        position, view = carried.index(written), self._within(node.outputs[0], operand, box)
        following, own = graph.outputs[position], loop.defined_symbols
        if view != View(self._plan.source_of(following)):
            raise MustCopy("the loop does not carry the result in place of the operand")
        is_resized = any(not variables_of(x).isdisjoint(own) for x in written.shape)
        if is_resized or following.shape != written.shape:
            raise MustCopy("the tensor changes its shape from one iteration to the next")
        if position in loop.attributes["stacked"]:
            raise MustCopy("the loop keeps the result of every iteration")
        if self._requests[node].is_on_device != general_target(self._target).has_device:
            raise MustCopy("it crosses between the host and the device")
        return view

    def _place_operands(self, node: Node) -> None:
        """Has the producers of a kernel's operands write them where the kernel would."""
        (body,), (result,) = node.subgraphs, node.outputs
        parts = concat_parts(body.outputs[0], self._box_of(result))
        placed, copied, reason = self._placeable(node, parts)
        if not placed:
            raise MustCopy(reason)
        if copied:
            self._keep_remainder(node, copied, parts[copied[0]][1])
            if reason:
                self._reasons[node] = reason
        else:
            del self._plan.requests[node]
        self._plan.written_in_place.update(placed)
        if result in self._overwritten_at:
            self._overwritten_at.update(dict.fromkeys(placed, self._overwritten_at[result]))

    def _placeable(
        self, node: Node, parts: Sequence[tuple[Value, Box]]
    ) -> tuple[dict[Value, View], range, str]:
        """Returns the views to give, the parts that a kernel must still write, and the reason."""
        (body,) = node.subgraphs
        operands, moved = dict(zip(body.inputs, node.inputs, strict=True)), moved_values(body)
        # Following a value that is moved twice could take exponential time, and to no end.
        reads = [x for value in moved if value.node for x in value.node.inputs if x.node]
        if len(set(reads)) < len(reads):
            raise MustCopy("it takes one tensor twice")
        pieces: dict[Value, list[Piece]] = defaultdict(list)
        positions: dict[Value, set[int]] = defaultdict(set)
        left, reasons = set(), []
        for position, (part, box) in enumerate(parts):
            try:
                found = list(pieces_of(part, box)) if part in moved else []
            except MustCopy as refusal:
                found = []
                reasons.append(str(refusal))
            if not found:
                left.add(position)
            for piece in found:
                pieces[operands[piece.operand]].append(piece)
                positions[operands[piece.operand]].add(position)

        views: dict[Value, tuple[View, set[int]]] = {}
        for operand, own in pieces.items():
            try:
                written, view = self._view_in_result(node, operand, _only_box(operand, own))
                if written in views:
                    raise MustCopy("it takes one tensor twice")
                views[written] = view, positions[operand]
            except MustCopy as refusal:
                left |= positions[operand]
                reasons.append(str(refusal))

        # One kernel writes one range, and no operand that is in place may lie in that.
        while True:
            copied = range(min(left), max(left) + 1) if left else range(0)
            displaced = [x for x, (_, at) in views.items() if not at.isdisjoint(copied)]
            if not displaced:
                break
            reasons.append("a part lies between others that a kernel has to write")
            for value in displaced:
                left |= views.pop(value)[1]
        return {x: view for x, (view, _) in views.items()}, copied, "".join(reasons[:1])

    def _keep_remainder(self, node: Node, copied: range, first: Box) -> None:
        kernel, target = partial_concat(node, copied), self._requests[node].problem.target
        (rest,) = kernel.outputs
        layouts = (tuple(x.type.layout for x in side) for side in (kernel.inputs, kernel.outputs))
        problem = Problem(Workload.of(kernel)[0], target, *layouts)
        request = KernelRequest(*default_choice(problem))
        view = self._within(node.outputs[0], rest, first._replace(shape=rest.shape))
        self._check_use(kernel, request, rest, view)
        self._plan.written_in_place[rest], self._plan.remainders[node] = view, kernel
        self._plan.requests[node] = request

    def _view_in_result(self, node: Node, operand: Value, box: Box) -> tuple[Value, View]:
        """Returns the value to write in `box` of the node's result, which `operand` may alias."""
        (result,), written = node.outputs, self._plan.source_of(operand)
        producer = written.node
        if producer is None:
            raise MustCopy(f"an operand is {'an input' if written.data is None else 'a constant'}")
        if producer.op is not KERNEL:
            raise MustCopy("an operand comes from a branch or a loop")
        if written in self._results:
            raise MustCopy("an operand is a result too")
        if written in self._plan.written_in_place:
            raise MustCopy("an operand is already written into another tensor")
        side = self._requests[node].is_on_device
        if self._requests[producer].is_on_device != side:
            raise MustCopy("it crosses between the host and the device")
        view = self._within(result, operand, box)
        sizes = (view.offset, *view.base.shape, *(pitch for _, pitch in view.pitches))
        bound = (self._bound_at.get(x, -1) for size in sizes for x in variables_of(size))
        if max(bound, default=-1) >= self._position[producer]:
            raise MustCopy("the result's size is not known when an operand is computed")
        self._check_readers(written, view, side, self._overwritten_at.get(result))
        self._check_use(producer, self._requests[producer], written, view)
        return written, view

    def _read_in_place(self, node: Node) -> None:
        (operand,), (result,) = node.inputs, node.outputs
        if operand.data is not None:
            raise MustCopy("an operand is a constant")
        box = box_in_operand(node.subgraphs[0].outputs[0], self._box_of(operand))
        view, written = self._within(operand, result, box), self._plan.source_of(operand)
        # With a device, inputs and results may lie on either side of it.
        side = None if self._target.has_device else False
        if written.node in self._requests and view.base not in self._results:
            side = self._requests[written.node].is_on_device
        self._check_readers(result, view, side, self._overwritten_at.get(written))
        self._plan.read_in_place[result] = View(
            operand, box.offset * result.dtype.size, view.pitches
        )
        del self._plan.requests[node]

    def _box_of(self, value: Value) -> Box:
        return Box.of(value.type, self._plan.location(value).pitches)

    def _within(self, whole: Value, value: Value, box: Box) -> View:
        """Locates a value that lies in `box`, counted from the start of `whole`."""
        owner, offset, _ = self._plan.location(whole)
        return View(owner, offset + box.offset * value.dtype.size, box.pitches_as(value.type))

    def _check_readers(
        self, value: Value, view: View, is_on_device: bool | None, overwritten_at: int | None
    ) -> None:
        for reader, read in self._readers[value]:
            request = self._requests.get(reader)
            if overwritten_at is not None and self._position[reader] >= overwritten_at:
                raise MustCopy("it is still needed after an update of the same memory")
            if reader.op is ALIAS:
                if view.pitches:
                    raise MustCopy("a reshape would cross the gaps between rows")
                continue
            self._check_use(reader, request, read, view)
            if view.pitches and request and request.is_on_device != is_on_device:
                raise MustCopy("only dense tensors pass between the host and the device")

    def _check_use(
        self, node: Node, request: KernelRequest | None, value: Value, view: View
    ) -> None:
        # In a loop the owner may be a row of a stack, which is only as aligned as its size.
        starts = (view.offset, view.base.type.bytes) if self._parent else (view.offset,)
        check_alignment(node, request, self._target, starts)
        if view.pitches:
            check_pitches(node, request, value, view.pitches)


def _only_box(operand: Value, pieces: Sequence[Piece]) -> Box:
    """Returns the one place that holds all of an operand, which may have been cut and rejoined."""
    places = {(piece.box.offset, piece.box.pitches_as(operand.type)) for piece in pieces}
    if len(places) > 1:
        raise MustCopy("it takes one tensor twice, or in another order")
    if total(piece.size for piece in pieces) != operand.size:
        raise MustCopy("the result needs memory that holds only some of an operand")
    return pieces[0].box

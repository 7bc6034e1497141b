"""Divides one of torch's functional graphs into what we compute and the views that torch takes.

ONNX has neither strides nor aliases. Code after a graph break may rely on both, so outputs that
share memory are computed once, and torch takes its views of that.
"""

import operator
from collections import Counter
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import fx
from torch._prims_common import compute_elementwise_output_logical_to_physical_perm
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export import graph_signature as signature
from torch.utils._pytree import tree_structure

from tensorkiln.pytorch.tensors import check_crosses

_aten = torch.ops.aten
_ATTENTION_KERNELS = (
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
)
_ATTENTION_OPTIONS = {name: name for name in ("attn_mask", "dropout_p", "is_causal", "scale")} | {
    "attn_bias": "attn_mask"
}
"""The operator's name for each option of those kernels that changes the result."""


@dataclass(frozen=True)
class SplitGraph:
    program: ExportedProgram | None
    """What there is to compute, if anything."""
    positions: list[int]
    """Where each of the program's inputs is among the graph's."""
    finish: fx.GraphModule
    """Gives the graph's outputs from two lists: the graph's inputs and the program's outputs."""


def split(module: fx.GraphModule) -> SplitGraph:
    finishing = _Finishing(module.graph)
    finish = fx.GraphModule(torch.nn.Module(), finishing.graph)
    if not finishing.computed:
        return SplitGraph(None, [], finish)
    graph, positions = _computing(module, finishing.computed)
    return SplitGraph(_as_program(module, graph), positions, finish)


class _Finishing:
    """Builds the graph that torch runs, and lists the nodes whose values it needs from us."""

    def __init__(self, whole: fx.Graph) -> None:
        self.graph = fx.Graph()
        self.computed: list[fx.Node] = []
        self._inputs, self._results = map(self.graph.placeholder, ("inputs", "results"))
        self._positions = {x: n for n, x in enumerate(whole.find_nodes(op="placeholder"))}
        self._made: dict[fx.Node, fx.Node] = {}
        self._is_known = cache(self._follows_from_sizes)
        (outputs,) = whole.output_node().args
        self._sharers = Counter(_base_of(x) for x in outputs if isinstance(x, fx.Node))
        self.graph.output(list(fx.map_arg(outputs, self._value_of)))

    def _value_of(self, node: fx.Node) -> fx.Node:
        if node not in self._made:
            self._made[node] = self._make(node)
        return self._made[node]

    def _make(self, node: fx.Node) -> fx.Node:
        if node in self._positions:
            return self.graph.call_function(operator.getitem, (self._inputs, self._positions[node]))
        base = _base_of(node)
        is_alias = base is not node and (base in self._positions or self._sharers[base] > 1)
        if is_alias or self._is_known(node):
            return self.graph.node_copy(node, self._value_of)
        result = self.graph.call_function(operator.getitem, (self._results, len(self.computed)))
        self.computed.append(node)
        if not _is_tensor(node):
            return self.graph.call_method("item", (result,))
        if order := _memory_order(node):
            back = [order.index(axis) for axis in range(len(order))]
            return self.graph.call_method("permute", (result, back))
        return result

    def _follows_from_sizes(self, node: fx.Node) -> bool:
        if node in self._positions:
            return True
        is_number = isinstance(node.meta.get("val"), torch.types.py_sym_types)
        return is_number and all(map(self._is_known, node.all_input_nodes))


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _base_of(node: fx.Node) -> fx.Node:
    """Returns the node that owns the memory."""
    while getattr((node.args[0] if node.target is operator.getitem else node).target, "is_view", 0):
        node = node.args[0]
    return node


def _memory_order(node: fx.Node) -> list[int] | None:
    """Lists the axes of a tensor from the outermost in memory, unless they are in order."""
    if not _is_tensor(node):
        return None
    order, _ = compute_elementwise_output_logical_to_physical_perm(node.meta["val"])
    return None if order == sorted(order) else order


def _computing(module: fx.GraphModule, wanted: list[fx.Node]) -> tuple[fx.Graph, list[int]]:
    """Returns the graph that computes some nodes, and the positions of the inputs that it reads."""
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    graph.graph_copy(module.graph, copies)
    inputs = graph.find_nodes(op="placeholder")
    outputs = []
    for node in map(copies.__getitem__, wanted):
        order = _memory_order(node)
        outputs.append(_call(graph, _aten.permute.default, node, order) if order else node)
    graph.output(tuple(outputs))
    _read_sizes_from_tensors(graph, inputs)
    _restore_attention(graph)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    positions = [position for position, node in enumerate(inputs) if node.users]
    for node in inputs:
        if not node.users:
            graph.erase_node(node)
    return graph, positions


def _call(graph: fx.Graph, target: Any, *operands: Any, **options: Any) -> fx.Node:
    node = graph.call_function(target, operands, options)
    values, named_values = fx.map_arg((operands, options), lambda x: x.meta["val"])
    with values[0].fake_mode:
        node.meta["val"] = target(*values, **named_values)
    return node


def _read_sizes_from_tensors(graph: fx.Graph, inputs: list[fx.Node]) -> None:
    """Reads each open size from a tensor's shape, so that the compiler knows them to be equal.

    torch passes them as integers of their own.
    """
    homes = {
        size.node.expr: (node, axis)
        for node in reversed(inputs)
        if _is_tensor(node)
        for axis, size in enumerate(node.meta["val"].shape)
        if isinstance(size, torch.SymInt)
    }
    for node in inputs:
        size = node.meta.get("val")
        if isinstance(size, torch.SymInt) and size.node.expr in homes:
            with graph.inserting_after(inputs[-1]):
                read = _call(graph, _aten.sym_size.int, *homes[size.node.expr])
            node.replace_all_uses_with(read)


def _restore_attention(graph: fx.Graph) -> None:
    """Turns torch's kernels for attention back into the operator that is exported whole."""
    for node in [x for x in graph.nodes if x.target in _ATTENTION_KERNELS]:
        for user in [x for x in node.users if x.args[1] == 0]:
            given = node.normalized_arguments(None, normalize_to_only_use_kwargs=True).kwargs
            operands = [given.pop(name) for name in ("query", "key", "value")]
            given = {_ATTENTION_OPTIONS[n]: x for n, x in given.items() if n in _ATTENTION_OPTIONS}
            heads, shared_heads = (x.meta["val"].shape[1] for x in operands[:2])
            given["enable_gqa"] = bool(heads != shared_heads)
            with graph.inserting_before(node):
                whole = _call(graph, _aten.scaled_dot_product_attention.default, *operands, **given)
            user.replace_all_uses_with(whole)


def _as_program(module: fx.GraphModule, graph: fx.Graph) -> ExportedProgram:
    def argument(node: fx.Node) -> Any:
        value = node.meta["val"]
        if isinstance(value, torch.Tensor):
            check_crosses(value)
            return signature.TensorArgument(node.name)
        if isinstance(value, torch.SymFloat):
            return signature.SymFloatArgument(node.name)
        is_bool = isinstance(value, torch.SymBool)
        return (signature.SymBoolArgument if is_bool else signature.SymIntArgument)(node.name)

    inputs = [
        signature.InputSpec(signature.InputKind.USER_INPUT, argument(node), None)
        for node in graph.find_nodes(op="placeholder")
    ]
    constants = {}
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(value := getattr(module, node.target), torch.Tensor):
            with graph.inserting_before():
                lifted = graph.placeholder(f"c_{node.name}")
            lifted.meta["val"] = node.meta["val"]
            node.replace_all_uses_with(lifted)
            graph.erase_node(node)
            constants[lifted.name] = value
            kind = signature.InputKind.CONSTANT_TENSOR
            inputs.insert(0, signature.InputSpec(kind, argument(lifted), lifted.name))
    outputs = [
        signature.OutputSpec(signature.OutputKind.USER_OUTPUT, argument(node), None)
        for node in graph.output_node().args[0]
    ]
    fed = tuple(x.name for x in graph.find_nodes(op="placeholder") if x.name not in constants)
    takes, gives = tree_structure((fed, {})), tree_structure(tuple(range(len(outputs))))
    return ExportedProgram(
        root=module,
        graph=graph,
        graph_signature=signature.ExportGraphSignature(inputs, outputs),
        state_dict={},
        range_constraints={},
        module_call_graph=[ModuleCallEntry("", ModuleCallSignature([], [], takes, gives))],
        constants=constants,
    )

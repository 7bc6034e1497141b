"""Makes Tensorkiln an ONNX back end. The module itself can be given to `onnx.backend.test`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tensorkiln import api
from tensorkiln.base.errors import InputError, TargetError
from tensorkiln.runtime.model import Model

Inputs: TypeAlias = Mapping[str, Any] | Sequence[Any] | np.ndarray[Any, Any]
"""By name, or in the order of the graph's inputs, or the only one by itself."""

_TEST_TOLERANCES = ("rtol", "atol")
"""`BackendTest` hands a case's tolerances to `prepare`, along with its other options."""


class BackendRep(base.BackendRep):
    def __init__(self, model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        self.model = model
        self._inputs, self._outputs = inputs, base.namedtupledict("Outputs", outputs)

    def run(self, inputs: Inputs, **options: Any) -> tuple[Any, ...]:
        """Runs the model, and returns its outputs as a tuple that can also be indexed by name."""
        _refuse(options)
        return self._outputs(*self.model.run(_by_name(inputs, self._inputs)))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in ("CPU", "CPU:0")

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
        """Compiles a model.

        The options are `target` and `input_shapes`, as for `tensorkiln.compile`.
        """
        if not cls.supports_device(device):
            raise TargetError(f"The device {device!r} is not supported. Use 'CPU'.")
        known = {name: options.pop(name) for name in ("target", "input_shapes") if name in options}
        _refuse({name: x for name, x in options.items() if name not in _TEST_TOLERANCES})
        compiled, graph = api.compile(model, **known), model.graph
        stored = {tensor.name for tensor in graph.initializer}
        stored |= {tensor.values.name for tensor in graph.sparse_initializer}
        inputs = [value.name for value in graph.input if value.name not in stored]
        return BackendRep(compiled, inputs, [value.name for value in graph.output])

    @classmethod
    def run_model(
        cls, model: onnx.ModelProto, inputs: Inputs, device: str = "CPU", **options: Any
    ) -> tuple[Any, ...]:
        return cls.prepare(model, device, **options).run(inputs)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Inputs,
        device: str = "CPU",
        outputs_info: object = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on tensors. The option `opset_version` defaults to the newest."""
        named = _by_name(inputs, [name for name in node.input if name])
        feeds = {name: np.asarray(value) for name, value in named.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ]
        results = [onnx.ValueInfoProto(name=name) for name in node.output if name]
        opsets = {node.domain: 1, "": options.pop("opset_version", onnx.defs.onnx_opset_version())}
        model = helper.make_model(
            helper.make_graph([node], "node", declared, results),
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
        )
        return cls.run_model(model, feeds, device, **options)


def _by_name(inputs: Inputs, names: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = [inputs] if isinstance(inputs, np.ndarray | np.generic) else inputs
    if len(values) != len(names):
        raise InputError(f"The inputs are {list(names)}, but {len(values)} were given.")
    return dict(zip(names, values, strict=True))


def _refuse(options: Mapping[str, Any]) -> None:
    if options:
        raise InputError(f"There is no option {min(options)!r}.")


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device

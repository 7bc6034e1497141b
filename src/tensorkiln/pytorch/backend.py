"""Defines the function that `torch.compile(module, backend="tensorkiln")` calls for each graph."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
import onnx
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext

from tensorkiln.base import host
from tensorkiln.base.errors import TensorkilnError, UnsupportedError
from tensorkiln.base.target import Target
from tensorkiln.base.text import quote_all
from tensorkiln.deferring import compile_or_defer
from tensorkiln.pytorch.builds import WeightedBuilds
from tensorkiln.pytorch.decompositions import resizes_kept_whole
from tensorkiln.pytorch.exporting import file_with_constants, program_as_onnx
from tensorkiln.pytorch.splitting import split
from tensorkiln.pytorch.tensors import as_array, as_tensor
from tensorkiln.recipe import recipe_for
from tensorkiln.runtime.devices.dlpack import DEVICES_READ_IN_PLACE
from tensorkiln.runtime.model import Model, check_threads

_OPTIONS = ("target", "threads")
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class BackendOptions:
    target: Target
    threads: int
    device: torch.device | None
    """The one that holds any of the graph's inputs that are not on the CPU."""


def compile_graph(
    module: torch.fx.GraphModule,
    examples: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Returns a function that computes a graph which TorchDynamo has captured.

    AOTAutograd first makes the graph pure, and itself writes back to inputs and buffers.
    """
    try:
        compiler = partial(
            CompiledGraph, options=_parsed(options or {}, mode, _device_of(examples))
        )
        if torch.is_grad_enabled() and _gives_gradients(module):
            _refuse_gradients()
        backend = aot_autograd(fw_compiler=_refuse_gradients, inference_compiler=compiler)
        with resizes_kept_whole():
            compiled: Callable[..., Any] = backend(module, examples)
    except TensorkilnError as error:
        # Raised here, it would be wrapped in an error of torch's, or be hidden by a fallback.
        return partial(_raise, error)
    return compiled


def _raise(error: TensorkilnError, *_: object) -> NoReturn:
    raise type(error)(*error.args) from error.__cause__


def _gives_gradients(module: torch.fx.GraphModule) -> bool:
    """Spots most such graphs before AOTAutograd traces a backward pass, which may itself fail."""
    values = (x.meta.get("example_value") for x in module.graph.output_node().all_input_nodes)
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in values)


def _refuse_gradients(*_: object) -> NoReturn:
    raise UnsupportedError(
        "This call needs gradients, and Tensorkiln compiles only inference. "
        "Make it under torch.no_grad() or torch.inference_mode()."
    )


def _device_of(examples: Sequence[Any]) -> torch.device | None:
    devices = {x.device for x in examples if isinstance(x, torch.Tensor) and not x.is_cpu}
    if len(devices) > 1:
        raise UnsupportedError(
            f"One graph takes tensors on {quote_all(sorted(map(str, devices)))}, and Tensorkiln "
            "runs it on one device."
        )
    return next(iter(devices), None)


def _parsed(
    options: Mapping[str, Any], mode: str | None, device: torch.device | None
) -> BackendOptions:
    unknown = [name for name in options if name not in _OPTIONS]
    if unknown or mode:
        what = f"option {quote_all(unknown)}" if unknown else f"mode {mode!r}"
        raise TensorkilnError(f"Tensorkiln has no {what}. Its options are {quote_all(_OPTIONS)}.")
    # Where torch and we both have a kind of device, we give it the same name.
    fitting = device.type if device and device.type in DEVICES_READ_IN_PLACE else "llvm"
    target = Target(options.get("target") or os.environ.get("TENSORKILN_TARGET") or fitting)
    if device and (device.type not in DEVICES_READ_IN_PLACE or target.kind != device.type):
        raise UnsupportedError(
            f"The target '{target}' takes no tensor that is on {device}. Move the module and its "
            "inputs to the CPU, or name a target for that device."
        )
    check_threads(threads := options.get("threads"))
    usual = target.num_cores or min(torch.get_num_threads(), host.usable_cores())
    return BackendOptions(target, threads or usual, device)


class CompiledGraph:
    """Runs a pure graph. It is exported at once, and compiled when a call brings the weights."""

    _boxed_call = True
    """Tells AOTAutograd to pass the inputs as one list."""

    def __init__(
        self, module: torch.fx.GraphModule, examples: Sequence[Any], options: BackendOptions
    ) -> None:
        self._options, parts = options, split(module)
        self._finish, self._computes = parts.finish.forward, parts.program is not None
        # Exporting now lets whatever it assumes about sizes become one of TorchDynamo's guards.
        self._onnx = program_as_onnx(parts.program) if parts.program else onnx.ModelProto()
        names = dict(zip(parts.positions, (x.name for x in self._onnx.graph.input), strict=True))
        self._weight_positions = [n for n in _weight_positions(examples) if n in names]
        self._weight_names = [names.pop(n) for n in self._weight_positions]
        self._input_names = names
        results = parts.program.graph.output_node().args[0] if parts.program else ()
        self._result_devices = [getattr(x.meta["val"], "device", _CPU) for x in results]
        self._is_all_on_cpu = not options.device and set(self._result_devices) <= {_CPU}
        self._builds = WeightedBuilds(self._compile_with)

    def __call__(self, inputs: list[Any]) -> Any:
        return self._finish(inputs, self._compute(inputs) if self._computes else [])

    def _compute(self, inputs: list[Any]) -> list[torch.Tensor]:
        weights = list(map(inputs.__getitem__, self._weight_positions))
        build = self._builds.build_for(weights)
        feeds = {name: _as_feed(inputs[n]) for n, name in self._input_names.items()}
        for n in build.fed:
            feeds[self._weight_names[n]] = _as_feed(weights[n])
        if self._is_all_on_cpu:
            return list(map(as_tensor, build.model.run(feeds)))
        results = _run_on(self._options.device, build.model, feeds)
        return [x.to(device) for x, device in zip(results, self._result_devices, strict=True)]

    def _compile_with(self, weights: Mapping[int, torch.Tensor]) -> Model:
        constants = {self._weight_names[n]: as_array(x) for n, x in weights.items()}
        with file_with_constants(self._onnx, constants) as path:
            target, threads = self._options.target, self._options.threads
            return compile_or_defer(recipe_for(path, target, None, None, threads, None))


def _as_feed(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    return as_array(value) if value.is_cpu else value.detach().resolve_neg().contiguous()


def _run_on(device: torch.device | None, model: Model, feeds: dict[str, Any]) -> list[torch.Tensor]:
    """Runs on torch's current stream of a device, so that neither side waits for the other."""
    if device is None:
        return list(map(as_tensor, model.run(feeds)))
    module = torch.get_device_module(device)
    with module.device(device):  # torch lends only the tensors of its current device.
        results = model.run(feeds, stream=module.current_stream(device))
        return [
            as_tensor(x) if isinstance(x, np.ndarray) else torch.from_dlpack(x) for x in results
        ]


def _weight_positions(examples: Sequence[Any]) -> list[int]:
    """Lists the inputs that belong to a module, but for those that the graph itself writes to."""
    facts = TracingContext.get().fw_metadata
    kept = set(facts.static_input_indices) - set(facts.mutated_inp_runtime_indices)
    return [n for n, x in enumerate(examples) if n in kept and _has_fixed_shape(x)]


def _has_fixed_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and all(isinstance(size, int) for size in value.shape)

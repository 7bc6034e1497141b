"""Builds small ONNX models, and checks what they compile to against an independent engine."""

import os
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import tensorkiln as tk
from tensorkiln.export.emulated import emulate_if_foreign
from tensorkiln.frontend import read_model
from tensorkiln.runtime.model import executable_of, package_of, variant_for
from tests.support import targets

OPSET = 21
ON_THE_HOST = {"top_k", "unique", "true_positions", "suppress_overlaps"}
"""All that docs/gpu.md lets a GPU leave to its host."""
TOLERANCES = {"float32": 1e-5, "float64": 1e-12}
"""The largest absolute difference, over the expected output's largest finite magnitude."""


def random(*shape, dtype=np.float32, seed=0):
    """Normal floats, or integers over the type's whole range. Each shape has its own stream."""
    rng, dtype = np.random.default_rng([seed, *shape]), np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, True))


def ints(*values):
    return np.array(values, np.int64)


def node(op_type, inputs, outputs, **attributes):
    """`inputs` and `outputs` are lists of names, or names with spaces between."""
    inputs, outputs = (x.split() if isinstance(x, str) else x for x in (inputs, outputs))
    return helper.make_node(op_type, inputs, outputs, **attributes)


def make_model(nodes, inputs, outputs="y", constants=None, shapes=None, opset=OPSET, functions=()):
    """`inputs` are example arrays by name. `shapes` replaces some of theirs: `("n", 3, None)`."""
    declared = [
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(x.dtype), (shapes or {}).get(name, x.shape)
        )
        for name, x in inputs.items()
    ]
    names = outputs.split() if isinstance(outputs, str) else outputs
    stored = [numpy_helper.from_array(np.asarray(x), name) for name, x in (constants or {}).items()]
    graph = helper.make_graph(
        nodes, "test", declared, [onnx.ValueInfoProto(name=name) for name in names], stored
    )
    domains = {"": opset, **{function.domain: 1 for function in functions}}
    imports = [helper.make_opsetid(*entry) for entry in domains.items()]
    return helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=10)


@dataclass
class Fed:
    """An operand that is a graph input. `shape` declares it with open dimensions."""

    array: np.ndarray
    shape: tuple | None = None


def single_node(op_type, *operands, opset=OPSET, results=1, **attributes):
    """A model of one node, and its feeds. An operand is `Fed`, a constant array, or None."""
    names = ["" if x is None else f"x{j}" for j, x in enumerate(operands)]
    fed = {name: x for name, x in zip(names, operands, strict=True) if isinstance(x, Fed)}
    constants = {n: x for n, x in zip(names, operands, strict=True) if n and n not in fed}
    feeds = {name: np.asarray(x.array) for name, x in fed.items()}
    shapes = {name: x.shape for name, x in fed.items() if x.shape is not None}
    outputs = [f"y{j}" for j in range(results)]
    nodes = [node(op_type, names, outputs, name="it", **attributes)]
    return make_model(nodes, feeds, outputs, constants, shapes, opset), feeds


def import_model(source, input_shapes=None):
    return read_model(source, input_shapes).graph


def reference(model, feeds):
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(model).run(None, feeds)


def onnx_runtime(model, feeds):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def assert_matches(results, expected, tolerance=None):
    """Types and shapes are equal, as are integers, infinities and the places of NaNs."""
    for result, wanted in zip(results, expected, strict=True):
        if result is None or wanted is None:
            assert result is wanted
            continue
        if isinstance(result, list):
            assert isinstance(wanted, list)
            assert_matches(result, wanted, tolerance)
            continue
        wanted = np.asarray(wanted)
        assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(result, wanted)
            continue
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        allowed = TOLERANCES[wanted.dtype.name] if tolerance is None else tolerance
        np.testing.assert_allclose(result, wanted, rtol=0, atol=allowed * float(largest))


def _tensors(items):
    """Those among tensors, sequences and empty optionals."""
    nested = (item if isinstance(item, list) else [item] for item in items if item is not None)
    return [tensor for each in nested for tensor in each]


def _runnable_variant(compiled, feeds):
    return emulate_if_foreign(variant_for(compiled, feeds))


def run_anywhere(compiled, feeds):
    """`compiled.run(feeds)`, under qemu if it is for Arm and this machine is not."""
    _runnable_variant(compiled, feeds)
    return compiled.run(feeds)


def compile_for(model, target, input_shapes=None):
    """A function from feeds to outputs, which proves each time that they came from `target`."""
    compiled = tk.compile(model, target=target, input_shapes=input_shapes)
    others = [tk.compile(model, other, input_shapes) for other in targets.also_compiled]

    def run(feeds):
        variant = _runnable_variant(compiled, feeds)
        manifest, executable = package_of(variant).manifest, executable_of(variant)
        assert manifest.target in (target.to_json(), target.for_half_model().to_json()), (
            "it was compiled for another target"
        )
        elsewhere = [call for call in manifest.calls if call.device != target.kind]
        assert all(target.has_device and set(call.operators) <= ON_THE_HOST for call in elsewhere)
        targets.host_kernels += (call.kernel for call in elsewhere)
        is_all_host = 0 < len(elsewhere) == len(manifest.calls)
        counter = executable.device if target.has_device and not is_all_host else executable
        before = counter.launches
        results = compiled.run(feeds)
        given, returned = _tensors(feeds.values()), _tensors(results)
        if given and returned and all(x.size for x in given + returned):
            assert counter.launches > before, "no kernel was launched"
        for other in others:
            variant_for(other, feeds)
        return results

    return run


def check(model, feeds, target, *, oracle=onnx_runtime, expected=None, tolerance=None):
    """Compiles once, and compares a run on `feeds`, or on each of a list of them, with `oracle`.

    `expected` gives the outputs instead, for where no engine follows the specification.
    """
    run = compile_for(model, target)
    for each in feeds if isinstance(feeds, list) else [feeds]:
        assert_matches(run(each), oracle(model, each) if expected is None else expected, tolerance)

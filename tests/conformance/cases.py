"""ONNX's node cases, and what comes of running one."""

import fcntl
import pickle
import re
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import tensorkiln as tk
from tensorkiln.base.errors import ModelError
from tests.support.models import compile_for

REFUSALS = Path(__file__).with_name("refusals.txt")
_CACHE = Path(__file__).parents[2] / ".conformance_cache"
_BFLOAT16_RTOL = 2**-6
"""Two units in the last place, which `onnx.backend.test` allows whatever the case says."""


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    data_sets: list[tuple[list, list]]
    """Inputs and expected outputs: arrays, lists of them for sequences, and None."""
    rtol: float
    atol: float


@cache
def _stored_cases() -> dict[str, bytes]:
    """The `onnx` package takes ten seconds to build them, so one process does, once."""
    _CACHE.mkdir(exist_ok=True)
    path = _CACHE / f"onnx-{onnx.__version__}-numpy-{np.__version__}.pickle"
    with (_CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            partial = path.with_suffix(".partial")
            partial.write_bytes(pickle.dumps(_build_cases()))
            partial.replace(path)
    return pickle.loads(path.read_bytes())


def _build_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    return {
        case.name.removeprefix("test_"): pickle.dumps(
            (case.model, _as_arrays(case.data_sets), case.rtol, case.atol)
        )
        for case in cases
    }


def _as_arrays(value):
    if isinstance(value, list | tuple):
        return list(map(_as_arrays, value))
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def case_names() -> list[str]:
    return sorted(_stored_cases())


def load_case(name) -> Case:
    return Case(*pickle.loads(_stored_cases()[name]))


def known_refusals() -> set[str]:
    lines = REFUSALS.read_text().splitlines()
    return {line.partition(":")[0] for line in lines if not line.startswith("#")}


class WrongValues(AssertionError):
    """The types and shapes are right, but an element is not."""


def check_case(case: Case, target) -> None:
    run = compile_for(case.model, tk.Target(target))
    names = [value.name for value in case.model.graph.input]
    for inputs, expected in case.data_sets:
        results = run(dict(zip(names, inputs, strict=False)))
        pairs = list(_tensor_pairs(results, expected))
        for result, wanted in pairs:
            assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
        for result, wanted in pairs:
            _check_values(result, wanted, case)


def _tensor_pairs(result, wanted):
    if isinstance(wanted, list):
        assert isinstance(result, list)
        assert len(result) == len(wanted)
        for pair in zip(result, wanted, strict=True):
            yield from _tensor_pairs(*pair)
    elif wanted is None:
        assert result is None
    else:
        yield result, wanted


def _check_values(result, wanted, case):
    try:
        if "float" not in wanted.dtype.name:
            np.testing.assert_array_equal(result, wanted)
            return
        rtol = max(case.rtol, _BFLOAT16_RTOL) if wanted.dtype.name == "bfloat16" else case.rtol
        with np.errstate(invalid="ignore"):
            wide = result.astype(np.float64), wanted.astype(np.float64)
        np.testing.assert_allclose(*wide, rtol=rtol, atol=case.atol)
    except AssertionError as error:
        raise WrongValues(str(error)) from None


def is_refusal_by_name(error: Exception, case: Case) -> bool:
    """Whether the error blames the model, and names one of its operators or types."""
    graph = case.model.graph
    names = {*_operators_in(graph), *(_type_name(x.type) for x in (*graph.input, *graph.output))}
    return isinstance(error, ModelError) and not names.isdisjoint(re.findall(r"\w+", str(error)))


def _operators_in(graph):
    for node in graph.node:
        yield node.op_type
        for attribute in node.attribute:
            yield from _operators_in(attribute.g)


def _type_name(declared):
    if declared.HasField("tensor_type"):
        return onnx.TensorProto.DataType.Name(declared.tensor_type.elem_type).lower()
    return declared.WhichOneof("value").removesuffix("_type")

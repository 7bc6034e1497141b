"""Compiles a model for libraries, and says what went where."""

import pytest

import tensorkiln as tk
from tensorkiln.from_onnx import compile_model
from tensorkiln.offload.registry import backends_of
from tensorkiln.runtime.model import Model
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import needs, succeeds

DNNL = "llvm -libs=dnnl"
needs_dnnl = needs(
    succeeds(backends_of, tk.Target(DNNL)), "the dnnl extra: uv sync --inexact --extra dnnl"
)


def sampled(cases, everyday):
    """The others run only with `--full`."""
    return [x if x in everyday else pytest.param(x, marks=pytest.mark.full) for x in cases]


def checked(model, feeds, target=DNNL, oracle=onnx_runtime, tolerance=None):
    """The compile, once it has matched `oracle` on each of the feeds, which are one or a list."""
    compiled = compile_model(model, tk.Target(target))
    loaded = Model(compiled.package)
    for each in feeds if isinstance(feeds, list) else [feeds]:
        assert_matches(loaded.run(each), oracle(model, each), tolerance)
    return compiled


def algorithms(compiled):
    return [call.algorithm for call in compiled.package.manifest.calls]


def declines(compiled, library="dnnl"):
    """The reason for each operator that the library did not take."""
    return {x.operator: x.declines[library] for x in compiled.placements if library in x.declines}

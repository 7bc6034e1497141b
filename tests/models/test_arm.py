"""Whole models for Arm CPUs, under qemu."""

import numpy as np
import pytest

import tensorkiln as tk
from benchmarks.mobilenet import mobilenet_v2
from tensorkiln.export.emulated import emulate_if_foreign
from tensorkiln.from_onnx import compile_model
from tensorkiln.hub import local_path
from tensorkiln.runtime.model import Model
from tests.models.light_graphs import light_graph
from tests.models.test_minilm import tokens
from tests.models.test_quantised_minilm import MODEL as QUANTISED_MINILM
from tests.models.test_vision import check_classifier
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import CORTEX_A72, NEOVERSE_N1, needs_arm

pytestmark = needs_arm


@pytest.mark.gate
def test_squeezenet():
    check_classifier(light_graph("squeezenet"), tk.Target(CORTEX_A72))


@pytest.mark.full
def test_mobilenet_v2():
    check_classifier(mobilenet_v2(), tk.Target(CORTEX_A72))


@pytest.mark.gate
def test_quantised_minilm_with_dot_products():
    shapes = {name: x.shape for name, x in tokens(4, 8).items()}
    path = local_path(QUANTISED_MINILM)
    compiled = compile_model(path, tk.Target(NEOVERSE_N1), shapes, dump=["asm"])
    assert "sdot" in compiled.dumps["asm"]
    feeds = tokens(4, 8)
    results = emulate_if_foreign(Model(compiled.package)).run(feeds)
    expected = onnx_runtime(path, feeds)
    assert_matches(results, expected, 0.15)
    ours, theirs = (outputs[0].reshape(4, -1) for outputs in (results, expected))
    assert np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(ours, theirs, strict=True)]) >= 0.995

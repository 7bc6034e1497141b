"""Kernels that round their operands are tuned, planned and validated like any others."""

import random

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base.target_syntax import FAST_TOLERANCE
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime.model import package_of
from tensorkiln.targets.cpu.rounded_steps import pair_product
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.measurer import Candidate, Measurer
from tensorkiln.tuning.space import Space
from tests.operators.test_fast_precision import normalised_pair, weights
from tests.support import models
from tests.support.models import Fed, assert_matches, make_model, node, onnx_runtime, single_node
from tests.tuning.sabotage import plant

FAST = tk.Target("llvm -precision=fast")
pytestmark = pytest.mark.skipif(not pair_product(FAST), reason="this CPU has no int16 products")


def conv(x, w, **attributes):
    return single_node("Conv", Fed(models.random(*x)), weights(*w), **attributes)[0]


MODELS = {
    "matmul": single_node("MatMul", Fed(models.random(61, 500)), weights(500, 100))[0],
    "normalised": normalised_pair()[0],
    "Winograd": conv((1, 66, 19, 18), (72, 66, 3, 3), pads=[1] * 4),
    "strided": conv((2, 70, 13, 12), (72, 70, 3, 3), strides=[2, 2], pads=[1] * 4),
}


def problems_of(model):
    return dict.fromkeys(x.problem for x in compile_model(model, FAST).selection.choices.values())


@pytest.mark.gate
@pytest.mark.parametrize("name", MODELS)
def test_schedules_drawn_from_a_space_build_and_are_right(name, request):
    generator, count = random.Random(0), 24 if request.config.getoption("full") else 3
    tried = set()
    with LocalDevice() as device:
        measurer = Measurer(device, Database(), 0, timeout=60)
        for problem in problems_of(MODELS[name]):
            space = Space(problem, ())
            points = {*space.starts.values(), *(space.draw(generator) for _ in range(count))}
            built = measurer.build(Candidate(problem, x.algorithm, (), x.decisions) for x in points)
            assert not [record.error for record in measurer.database.records]
            assert [measurer.check(kernel) for kernel in built] == [None] * len(points)
            tried.update(kernel.request.operand_type.name for kernel in built)
    assert "int16" in tried


def two_layers():
    nodes = [node("Conv", "x a", "c"), node("Relu", "c", "r"), node("Conv", "r b", "d")]
    nodes.append(node("Add", "d x", "y"))
    feeds = {"x": models.random(1, 96, 12, 12)}
    constants = {"a": weights(128, 96, 1, 1), "b": weights(96, 128, 1, 1)}
    return make_model(nodes, feeds, constants=constants), feeds


@pytest.mark.gate
def test_a_tuned_database_validates_and_serves_only_its_own_precision(tmp_path):
    model, feeds = two_layers()
    onnx.save(model, path := tmp_path / "model.onnx")
    tk.tune(path, folder := tmp_path / "db", target=FAST, trials=4)
    records = tk.validate(folder, number=1, repeat=1)["records"]
    assert {line["verdict"] for line in records} == {"pass"}
    assert "direct_int16" in {line["algorithm"] for line in records}

    tuned = tk.compile(path, FAST, database=folder)
    assert any(call.chosen_by != "estimate" for call in package_of(tuned).manifest.calls)
    assert_matches(tuned.run(feeds), onnx_runtime(model, feeds), FAST_TOLERANCE)
    with pytest.warns(UserWarning, match="No (kernel has a record|graph plan was applied)"):
        exact = tk.compile(path, "llvm -precision=full", database=folder)
    assert np.array_equal(exact.run(feeds)[0], tk.compile(path).run(feeds)[0])


@pytest.mark.gate
def test_a_kernel_that_rounds_and_is_wrong_is_caught(monkeypatch):
    (problem,) = problems_of(MODELS["matmul"])
    plant(monkeypatch, lambda request: "unwritten" if request.rounds_operands else None)
    with LocalDevice() as device:
        measurer = Measurer(device, Database(), 0, timeout=60)
        (kernel,) = measurer.build([Candidate(problem, "gemm_int16", ())])
        assert "wrong answer" in measurer.check(kernel)

"""The graph tuner chooses between the libraries and our kernels, and `validate` checks plans."""

import math

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import prepare_model
from tensorkiln.pipeline import form_kernels
from tensorkiln.runtime.model import package_of
from tensorkiln.strategy.select import select
from tensorkiln.tuning.graph_tuner import GraphTuner
from tensorkiln.tuning.tasks import Profile
from tests.offload.nvidia.layers import as_type, product, residual_network
from tests.support.models import assert_matches, onnx_runtime
from tests.tuning.models import PLANS, read
from tests.tuning.scripted import ScriptedMeasurer


def store_plan(model, text, folder, is_faster):
    """Plans with scripted times, in which a library wins just the layers that `is_faster` picks."""
    prepared = prepare_model(model, target := tk.Target(text))
    fused = form_kernels(prepared.graph, target)
    selection = select(fused, target)
    defaults = set(selection.choices.values())

    def seconds(built_kernel):
        request = built_kernel.request
        if not request.problem.anchors:
            return 1
        if request.is_library:
            return 10 if is_faster(request.problem.anchors[0]) else 1000
        return 100 if (request.problem, request.algorithm) in defaults else 200

    measurer = ScriptedMeasurer(seconds, Database.open(folder, create=True))
    times = {node: 100.0 if x.problem.anchors else 1.0 for node, x in selection.choices.items()}
    tuner = GraphTuner(measurer, fused, target, selection, {}, Profile.of(selection, times))
    tuner.measure(math.inf, lambda *_: None)
    plan, workloads = tuner.plan(tuner.best(math.inf))
    measurer.database.add([plan], workloads)


def layers_of(compiled):
    calls = package_of(compiled).manifest.calls
    return [x.algorithm for x in calls if {"conv", "matmul"} & set(x.operators)]


def is_head_or_has_full_size(anchor):
    return anchor.op.name == "matmul" or anchor.attributes["strides"] == (1, 1)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_plan_gives_a_library_the_layers_where_it_is_faster(dtype, cuda, tmp_path):
    model, feeds = as_type(*residual_network(), dtype)
    store_plan(model, cuda, tmp_path, is_head_or_has_full_size)
    compiled, target = tk.compile(model, cuda, database=tmp_path), tk.Target(cuda).to_json()
    layers = layers_of(compiled)
    assert layers[:2] == ["cudnn"] * 2 and "cudnn" not in layers[2:] and layers[4] == "cublas"
    assert package_of(compiled).manifest.target == target
    assert all(x["target"] == target for x in read(tmp_path) + read(tmp_path, PLANS))
    results = [x.astype(np.float32) for x in compiled.run(feeds)]
    expected = onnx_runtime(*as_type(model, feeds, np.float32))
    assert_matches(results, expected, 2e-3 if dtype is np.float16 else None)


def test_a_plan_is_not_applied_with_other_libraries(cuda, tmp_path):
    model, _ = product(tail="bias")
    store_plan(model, cuda, tmp_path, lambda anchor: False)
    assert layers_of(tk.compile(model, cuda, database=tmp_path)) != ["cublas"]
    with pytest.warns(Warning, match="for another target, .*-libs=cudnn,cublas"):
        other = tk.compile(model, cuda.replace("cudnn,", ""), database=tmp_path)
    assert layers_of(other) == ["cublas"]


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float32, "full"), (np.float32, "fast"), (np.float16, "fast")]
)
@pytest.mark.gate
def test_validate_runs_a_plans_library_layers(dtype, precision, cuda, tmp_path):
    model, _ = as_type(*residual_network(), dtype)
    store_plan(model, f"{cuda} -precision={precision}", tmp_path, is_head_or_has_full_size)
    (tmp_path / "database_tuning_record.json").write_text("")
    report = tk.validate(tmp_path, number=1, repeat=1, min_repeat_ms=0)
    assert report["passed"], report["records"]
    passed = [x["algorithm"] for x in report["records"] if x["verdict"] == "pass"]
    assert (passed.count("cudnn"), passed.count("cublas")) == (2, 1)


@pytest.mark.gate
def test_validate_fails_a_plan_whose_library_fails(stand_ins, cuda, tmp_path, monkeypatch):
    store_plan(product(tail="bias")[0], cuda, tmp_path, lambda anchor: True)
    (tmp_path / "database_tuning_record.json").write_text("")
    monkeypatch.setenv("STAND_IN_HAS_NO_KERNELS", "1")
    (line,) = (report := tk.validate(tmp_path))["records"]
    assert not report["passed"] and "cublas failed: it has no kernel" in line["detail"]


@pytest.mark.gate
def test_tuning_measures_a_library_on_the_device(cuda, tmp_path):
    model, feeds = product(tail="bias")
    tk.tune(model, tmp_path, cuda, graph_only=True, time_budget=120)
    records = [x for x in read(tmp_path) if x["algorithm"] == "cublas"]
    assert records and all(x["run_secs"] and x["target"]["libs"] for x in records)
    assert_matches(
        tk.compile(model, cuda, database=tmp_path).run(feeds), onnx_runtime(model, feeds)
    )

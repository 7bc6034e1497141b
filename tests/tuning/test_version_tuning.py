"""Tuning at a size where a version runs tunes that version, and leaves the general kernel alone."""

import random as randomness

import numpy as np
import pytest
from msgspec import Raw

import tensorkiln as tk
from tensorkiln.assemble.kernels import KernelRequest, schedule_of
from tensorkiln.assemble.versions import offered_versions
from tensorkiln.database.history import best_record
from tensorkiln.database.records import trace_text
from tensorkiln.database.store import Database
from tensorkiln.from_onnx import prepare_model
from tensorkiln.pipeline import compile_graph
from tensorkiln.runtime.model import Model
from tensorkiln.targets.kind import algorithms_of
from tensorkiln.tuning.devices import LocalDevice
from tensorkiln.tuning.kernel_tuner import KernelTuner
from tensorkiln.tuning.measurer import Candidate, Measurer
from tensorkiln.tuning.search import RandomSearch
from tensorkiln.tuning.space import Space
from tensorkiln.tuning.tasks import extract_tasks
from tensorkiln.tuning.tuned_model import Standing, TunedModel
from tests.assemble.test_versions import attention, only_request, product
from tests.support.models import assert_matches, onnx_runtime, random
from tests.tuning.models import PLANS, read
from tests.tuning.scripted import ScriptedMeasurer

MODEL = product(random(96, 200), ["rows"])


def build(model=MODEL, database=None, target="llvm"):
    prepared = prepare_model(model, tk.Target(target), None, None)
    return compile_graph(prepared.graph, prepared.target, database=database)


def task_at(rows, model=MODEL, target="llvm"):
    selection = build(model, target=target).selection
    sizes = dict.fromkeys((x for node in selection.choices for x in node.attributes["sizes"]), 70)
    sizes[next(iter(sizes))] = rows
    return max(extract_tasks(selection, sizes), key=lambda task: len(task.choice.problem.anchors))


def tuned_at(rows, database):
    """Runs a round in which every other schedule beats the default, and returns the winner."""

    def seconds(built_kernel):
        return 1 if tuner.states[0].yardstick in (None, built_kernel) else 0.5

    tuner = KernelTuner(ScriptedMeasurer(seconds, database), [task_at(rows)], RandomSearch(0))
    (state,) = tuner.run_round(3)
    assert state.incumbent != state.yardstick
    return state.incumbent.request


def test_a_kernel_and_its_version_each_get_their_own_winner():
    database = Database()
    one = tuned_at(1, database)
    compiled = build(database=database)
    general = only_request(compiled)
    assert general.trace is None
    assert [version.request for version in compiled.versions[general]] == [one]
    assert compiled.package.manifest.calls[0].chosen_by == "record"

    many = tuned_at(24, database)
    compiled = build(database=database)
    assert only_request(compiled) == many
    assert [version.request for version in compiled.versions[many]] == [one]
    for feeds in ({"x": random(rows, 96)} for rows in (1, 24)):
        assert_matches(Model(compiled.package).run(feeds), onnx_runtime(MODEL, feeds))


def test_a_version_must_build_and_read_its_kernels_weights():
    database = Database()
    one = tuned_at(1, database)
    general = KernelRequest(one.problem, one.algorithm)
    (default,) = offered_versions(general)
    record, _ = best_record(database, one.problem, default)

    other = {"tile_vectors": 2 if dict(default.request.decisions)["tile_vectors"] == 1 else 1}
    repacked = algorithms_of(one.problem.target)["gemm"].scheduled(one.problem, other)
    record.trace = Raw(trace_text(repacked.trace).encode())
    assert build(database=database).versions[general] == [default]

    record.trace = Raw(b'[["inline",{"stage":"absent"}]]')
    with pytest.warns(UserWarning, match="does not build"):
        assert build(database=database).versions[general] == [default]

    # At many rows the record serves the kernel itself, whose weights no version can then read.
    record.trace, record.sizes = Raw(trace_text(repacked.trace).encode()), (24,)
    compiled = build(database=database)
    assert compiled.versions[only_request(compiled)] == []


@pytest.mark.gate
@pytest.mark.parametrize(
    ("model", "rows", "options"),
    [
        (MODEL, 1, ""),
        (MODEL, 1, "-precision=fast"),
        (product(random(128, 384).astype("f2"), ["rows"]), 1, "-precision=full"),
        (product(random(128, 384).astype("f2"), ["rows"]), 2, "-precision=full"),
        (attention("keys"), 1, ""),
    ],
)
def test_schedules_drawn_for_a_version_are_right_and_share_the_weights(
    model, rows, options, request
):
    task, generator = task_at(rows, model, f"llvm {options}"), randomness.Random(0)
    problem, count = task.choice.problem, 12 if request.config.getoption("full") else 2
    space = Space(problem, task.sizes, version=task.version)
    (start,) = space.starts.values()
    assert set(task.version.request.decisions) <= set(start.decisions)
    points = [start, *(space.draw(generator) for _ in range(count))]
    with LocalDevice() as device:
        measurer = Measurer(device, Database(), 0, timeout=60)
        first, *drawn = measurer.build(
            Candidate(problem, x.algorithm, task.sizes, x.decisions) for x in points
        )
        assert not [record.error for record in measurer.database.records]
        assert [each.kernel.operands for each in drawn] == [first.kernel.operands] * count
        assert [measurer.check(each) for each in drawn] == [None] * count


@pytest.mark.gate
def test_a_tuned_version_is_taken_back_if_the_untuned_model_is_faster(tmp_path, monkeypatch):
    def race(self, builds, seconds=0):
        """Every tuned kernel wins in the model, and yet the whole model loses."""
        calls = len(self.native.launches)
        return [
            Standing(1 + is_tuned, np.full((1, calls), 1 / (1 + is_tuned)))
            for is_tuned in (each is not self.native for each in builds)
        ]

    def measurer(device, database, model_bytes):
        def seconds(built_kernel):
            is_default = built_kernel.request == scripted.timed[0]
            return 1 if is_default else 0.5

        scripted = ScriptedMeasurer(seconds, database)
        return scripted

    monkeypatch.setattr(TunedModel, "race", race)
    monkeypatch.setattr("tensorkiln.tuning.tuner.Measurer", measurer)
    report = tk.tune(MODEL, tmp_path, sample_shapes={"x": (1, 96)}, trials=4, search="random")
    assert report["kept"] == "untuned"
    assert any(x["status"] == "won" and x["run_secs"][0] == 0.5 for x in read(tmp_path))
    database = Database.open(tmp_path)
    compiled = build(database=database)
    general = only_request(compiled)
    (default,), (version,) = offered_versions(general), compiled.versions[general]
    assert schedule_of(version.request).trace == schedule_of(default.request).trace


@pytest.mark.gate
def test_a_plan_made_at_one_row_keeps_the_general_schedule(tmp_path):
    tk.tune(MODEL, tmp_path, sample_shapes={"x": (1, 96)}, trials=4, search="random")
    assert {record["decisions"]["tile_rows"] for record in read(tmp_path)} == {1}
    assert all(x["trace"] is None for plan in read(tmp_path, PLANS) for x in plan["kernels"])
    assert only_request(build(database=Database.open(tmp_path))).trace is None
    assert tk.validate(tmp_path)["passed"]

"""The packages and databases of each release still open, run and are applied."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from benchmarks.accuracy import NARROW_TOLERANCE
from tensorkiln.runtime.model import package_of
from tensorkiln.runtime.package_file import read_package
from tests.release.record import BUILDS, TUNED, feeds_of, options_of
from tests.support.cuda_stand_in import run_on_stand_in
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import needs_arm, needs_c_compiler, needs_cuda_stand_in, needs_opencl

FIRST, SECOND = (Path(__file__).with_name(name) for name in ("first", "second"))
FORMATS = {FIRST: 1, SECOND: 2}
each_release = pytest.mark.parametrize("release", FORMATS, ids=lambda release: release.name)
each_tuned_build = pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(
            release,
            name,
            id=f"{release.name}-{name}",
            marks=[needs_opencl] * (name == "opencl") + [pytest.mark.gate] * (release != FIRST),
        )
        for release in FORMATS
        for name in TUNED
        if (release, name) != (FIRST, "fast")
    ],
)


def expected(release, name, feeds):
    if name == "vta":
        return [np.load(release / "vta.npz")["y"]]
    return onnx_runtime(onnx.load(release / f"{BUILDS[name][0]}.onnx"), feeds)


def check(model, release, name, feeds=None):
    feeds = feeds or feeds_of(release, name)
    tolerance = NARROW_TOLERANCE if name == "fast" else None
    assert_matches(model.run(feeds), expected(release, name, feeds), tolerance)


@each_tuned_build
def test_a_package_runs_and_can_be_saved_again(release, name, tmp_path):
    assert (release / f"{name}.tkm").read_bytes()[8:12] == FORMATS[release].to_bytes(4, "little")
    model = tk.load(release / f"{name}.tkm")
    check(model, release, name)
    model.save(tmp_path / "again.tkm")
    check(tk.load(tmp_path / "again.tkm", threads=1), release, name)


@each_release
def test_open_shapes_stay_open(release):
    model = tk.load(release / "open.tkm")
    assert [spec.shape for spec in model.inputs] == [("batch", "length")] * 2
    feeds = {name: x[:1, :5] for name, x in feeds_of(release, "open").items()}
    check(model, release, "open", feeds)


@needs_arm
@each_release
def test_a_package_for_arm_runs(release, cli):
    cli("run", release / "arm.tkm", "-i", release / "image.npz", "-o", "y.npz", "--json").report()
    assert_matches([np.load("y.npz")["y"]], expected(release, "arm", feeds_of(release, "arm")))


@needs_cuda_stand_in
@pytest.mark.gate
def test_a_package_for_cuda_runs(tmp_path):
    files = SECOND / "cuda.tkm", "-i", SECOND / "text.npz", "-o", tmp_path / "y.npz"
    run_on_stand_in("-m", "tensorkiln", "run", *map(str, files))
    wanted = expected(SECOND, "cuda", feeds_of(SECOND, "cuda"))
    assert_matches([np.load(tmp_path / "y.npz")["y"]], wanted)


@needs_c_compiler
@each_release
def test_a_package_exports_to_c(release, cli):
    report = cli("export", release / "tuned.tkm", "-o", ".", "--json").report()
    feeds = feeds_of(release, "tuned")
    feeds["x"].tofile("input0.bin")
    subprocess.run([Path(report["example"]).absolute(), "1", "."], check=True)
    result = np.fromfile("output0.bin", np.float32)[None]
    assert_matches([result], expected(release, "tuned", feeds))


@pytest.mark.filterwarnings("error::UserWarning")
@each_tuned_build
def test_a_database_decides_what_it_decided_then(release, name):
    def decisions(package):
        calls = package.manifest.calls
        return [(call.nodes, call.choice, call.chosen_by) for call in calls]

    then = decisions(read_package(release / f"{name}.tkm"))
    assert {chosen_by for *_, chosen_by in then} & {"plan", "record"}
    model = tk.compile(database=release / name, **options_of(release, name))
    assert decisions(package_of(model)) == then
    check(model, release, name)


@pytest.mark.filterwarnings("ignore:No graph plan was applied")
@pytest.mark.parametrize(
    "name", ["tuned", pytest.param("opencl", marks=[needs_opencl, pytest.mark.full])]
)
def test_a_record_serves_a_kernel_that_writes_into_a_concatenation(name):
    model, feeds = onnx.load(FIRST / "image.onnx"), feeds_of(FIRST, name)
    model.graph.node.append(onnx.helper.make_node("Concat", ["a", "b"], ["both"], axis=1))
    model.graph.node.append(onnx.helper.make_node("MaxPool", ["both"], ["z"], kernel_shape=[2, 2]))
    model.graph.output.add(name="z")
    compiled = tk.compile(model, BUILDS[name][1], database=FIRST / name)
    calls = package_of(compiled).manifest.calls
    assert [call.chosen_by for call in calls[:2]] == ["record", "record"]
    assert not any("Concat for 'both'" in call.nodes for call in calls)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))


@pytest.mark.full
@each_tuned_build
def test_the_records_of_a_database_replay_and_are_right(release, name):
    report = tk.validate(release / name, top_k=4, number=1)
    assert report["passed"] and report["counts"]["pass"] and not report["unparsable"]

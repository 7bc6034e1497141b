"""The packages and databases of the first release still open, run and are applied."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tensorkiln.runtime.package_file import read_package
from tests.release.record import BUILDS, feeds_of, options_of
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import needs_arm, needs_c_compiler, needs_opencl

FIRST = Path(__file__).with_name("first")
OPENCL = pytest.param("opencl", marks=needs_opencl)


def expected(name, feeds):
    if name == "vta":
        return [np.load(FIRST / "vta.npz")["y"]]
    return onnx_runtime(onnx.load(FIRST / f"{BUILDS[name][0]}.onnx"), feeds)


def check(model, name, feeds=None):
    feeds = feeds or feeds_of(FIRST, name)
    assert_matches(model.run(feeds), expected(name, feeds))


@pytest.mark.parametrize("name", ["tuned", "open", OPENCL, "vta"])
def test_a_package_runs_and_can_be_saved_again(name, tmp_path):
    assert (FIRST / f"{name}.tkm").read_bytes()[8:12] == (1).to_bytes(4, "little")
    model = tk.load(FIRST / f"{name}.tkm")
    check(model, name)
    model.save(tmp_path / "again.tkm")
    check(tk.load(tmp_path / "again.tkm", threads=1), name)


def test_open_shapes_stay_open():
    model = tk.load(FIRST / "open.tkm")
    assert [spec.shape for spec in model.inputs] == [("batch", "length")] * 2
    check(model, "open", {name: x[:1, :5] for name, x in feeds_of(FIRST, "open").items()})


@needs_arm
def test_a_package_for_arm_runs(cli):
    cli("run", FIRST / "arm.tkm", "-i", FIRST / "image.npz", "-o", "y.npz", "--json").report()
    assert_matches([np.load("y.npz")["y"]], expected("arm", feeds_of(FIRST, "arm")))


@needs_c_compiler
def test_a_package_exports_to_c(cli):
    report = cli("export", FIRST / "tuned.tkm", "-o", ".", "--json").report()
    feeds = feeds_of(FIRST, "tuned")
    feeds["x"].tofile("input0.bin")
    subprocess.run([Path(report["example"]).absolute(), "1", "."], check=True)
    assert_matches([np.fromfile("output0.bin", np.float32)[None]], expected("tuned", feeds))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["tuned", "open", OPENCL, "vta"])
def test_a_database_decides_what_it_decided_then(name):
    def decisions(package):
        calls = package.manifest.calls
        return [(call.nodes, call.choice, call.chosen_by) for call in calls]

    then = decisions(read_package(FIRST / f"{name}.tkm"))
    assert {chosen_by for *_, chosen_by in then} & {"plan", "record"}
    model = tk.compile(database=FIRST / name, **options_of(FIRST, name))
    assert decisions(package_of(model)) == then
    check(model, name)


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
@pytest.mark.parametrize("name", ["tuned", "open", OPENCL, "vta"])
def test_the_records_of_a_database_replay_and_are_right(name):
    report = tk.validate(FIRST / name, top_k=4, number=1)
    assert report["passed"] and report["counts"]["pass"] and not report["unparsable"]

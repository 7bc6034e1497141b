"""The benchmark's logic, on a tiny model. Times that matter to a test are made up."""

import json
import math

import numpy as np
import onnx
import pytest

from benchmarks import models, race, revisions
from benchmarks.accuracy import NARROW_TOLERANCE, error, reference
from benchmarks.chart import write_chart
from benchmarks.peers import peers
from benchmarks.report import faults, report
from benchmarks.turns import Contestant, take_turns
from tests.support.models import make_model, node, random


def save_tiny(path, second="Neg", shape=("batch", 64)):
    nodes = [node("MatMul", "x w", "y"), node(second, "y", "z")]
    model = make_model(nodes, {"x": random(3, 64)}, "y z", {"w": random(64, 64)}, {"x": shape})
    onnx.save(onnx.shape_inference.infer_shapes(model), path)
    return path


@pytest.fixture
def entry(tmp_path, monkeypatch):
    path = save_tiny(tmp_path / "tiny.onnx")
    tiny = models.Entry("Tiny", lambda: path, open_sizes=(3,), threads=1, note="is a toy")
    monkeypatch.setitem(models.MODELS, "tiny", tiny)
    for module in (race, revisions):
        monkeypatch.setattr(module, "TURN_SECONDS", 0)
    return tiny


def made_up(title, **times):
    """A contestant's time is a number, its whole record, or the text of its failure."""
    usual = {"error": 1e-6, "tolerance": 1e-4, "mib": 1, "cold_s": 4, "cached_s": 1}
    usual |= {"weight_bytes": 100, "operations": None, "precision": "bf16"}
    records = {
        name.replace("_", "-"): {"failure": each}
        if isinstance(each, str)
        else usual | (each if isinstance(each, dict) else {"ms": each})
        for name, each in times.items()
    }
    return {"title": title, "note": "", "records": records}


@pytest.mark.parametrize(
    ("second", "wanted"),
    [
        ([1, -4, np.inf], 0),
        ([2, -4, np.inf], 0.25),
        ([np.nan, -4, np.inf], math.inf),
        ([1, -4, 0], math.inf),
        ([[1, -4, np.inf]], math.inf),
    ],
)
def test_the_error_is_the_worst_outputs(second, wanted):
    first, expected = np.zeros(2, bool), np.float32([1, -4, np.inf])
    assert error([first, np.float32(second)], [first, expected]) == wanted
    assert error([first], [first, expected]) == math.inf


@pytest.mark.parametrize(("dimension", "overridden"), [("batch", 3), (None, None)])
@pytest.mark.gate
def test_onnxruntime_is_told_the_shapes(tmp_path, dimension, overridden):
    entered = peers(save_tiny(tmp_path / "m.onnx", shape=(dimension, 64)), {"x": (3, 64)}, tmp_path)
    forms = {name: each for name, each in entered.items() if each.engine == "onnxruntime"}
    standings = take_turns(forms, {"x": random(3, 64)}, 1, rounds=0, seconds=0)
    assert {name: each.facts["shapes"]["x"][0] for name, each in standings.items()} == {
        "onnxruntime": overridden,
        "onnxruntime-fixed": 3,
        "onnxruntime-open": dimension,
    }
    assert entered["openvino"].settings == {"shapes": {"x": (3, 64)}, "precision": "f32"}
    assert entered["openvino-installed"].settings == {"shapes": {"x": (3, 64)}}


@pytest.mark.gate
def test_a_race_reports_a_failing_peer_and_a_wrong_second_output(entry, tmp_path, monkeypatch):
    field = {
        "onnxruntime": Contestant("onnxruntime", save_tiny(tmp_path / "other.onnx", "Abs")),
        "openvino": Contestant("onnxruntime", tmp_path / "absent.onnx"),
    }
    monkeypatch.setattr(race, "peers", lambda *_: field)
    monkeypatch.setattr(race, "FAST", "-no-such-option")
    complaint = race.main(["tiny", "--rounds", "2", "--output", str(tmp_path)])

    assert complaint.startswith("Tiny: Tensorkiln, fast failed:") and "no-such-option" in complaint
    text = (tmp_path / "results.md").read_text()
    assert "Tiny: ONNX Runtime gave a wrong answer" in text
    assert "Tiny: OpenVINO held to float32 failed: NoSuchFile" in text
    assert "(over ONNX Runtime alone)" in text and "Tiny is a toy." in text
    (result,) = json.loads((tmp_path / "results.json").read_text())
    own = result["records"]["tensorkiln"]
    assert own["error"] < 1e-5 and len(own["turns"]) == 2 and own["weight_bytes"] >= 4 * 64 * 64


def test_a_process_that_dies_is_a_failure(entry, tmp_path):
    (tmp_path / "tensorkiln.py").write_text("import os; os._exit(3)")
    dying = {"It": Contestant("tensorkiln", entry.path(), source=tmp_path)}
    with pytest.raises(SystemExit, match="It failed: exited with status 3"):
        take_turns(dying, entry.feeds(), 1, rounds=1)


def test_the_mean_counts_only_right_answers_against_a_whole_field(tmp_path):
    results = [
        made_up("A", tensorkiln=1, onnxruntime=5, onnxruntime_fixed=2, openvino=3),
        made_up("B", tensorkiln=1, onnxruntime=9, openvino="Unsupported"),
        made_up("C", tensorkiln={"ms": 1, "error": 0.5}, onnxruntime=9, openvino=9),
        made_up("D", tensorkiln="Refused", onnxruntime="Crashed", openvino=9),
    ]
    text = report(results, "llvm")
    assert "faster peer: 2.00. It counts 1 of 4 models" in text
    assert "A: ONNX Runtime was fastest with a file with fixed shapes" in text
    assert "| B | 1.00 | 9.00 | failed | 9.00 (over ONNX Runtime alone) |" in text
    assert "| C | 1.00 (wrong) | 9.00 | 9.00 | - |" in text
    assert [line[0] for line in faults(results, ours_only=True)] == ["C", "D"]
    write_chart(results, tmp_path / "chart.svg")
    assert "OpenVINO held to float32 failed" in (tmp_path / "chart.svg").read_text()


def test_the_fast_build_is_compared_with_float32_and_with_openvino_as_installed():
    fast = {"ms": 1, "error": 1e-4, "weight_bytes": 50, "cold_s": 5}
    installed = {"ms": 3, "error": 1e-3, "tolerance": None}
    results = [
        made_up("A", tensorkiln=2, fast=fast, openvino_installed=installed),
        made_up("B", tensorkiln=8, fast=fast, openvino_installed="Unsupported"),
        made_up("Quantised", tensorkiln=1, openvino_installed=installed),
    ]
    text = report(results, "llvm")
    assert "| Geometric mean, 2 of 2 models | 4.00 | 50% | 1.25 |" in text
    assert "| Geometric mean, 1 of 2 models | 3.00 | 0.1 |" in text
    assert "3.00 / 1.0e-03 in bf16 |" in text


def test_a_float16_twin_has_narrow_weights_and_the_same_interface(entry, tmp_path):
    models.write_float16(entry.path(), twin := tmp_path / "twin.onnx")
    onnx.checker.check_model(twin)
    assert [x.data_type for x in onnx.load(twin).graph.initializer] == [onnx.TensorProto.FLOAT16]
    outputs, expected = (reference(path, entry.feeds()) for path in (twin, entry.path()))
    assert outputs[0].dtype == np.float32 and 0 < error(outputs, expected) < NARROW_TOLERANCE


@pytest.mark.gate
def test_a_float16_twin_is_judged_by_its_own_file(entry, tmp_path):
    entry.is_quantised, entry.float16_twin = True, lambda: save_tiny(tmp_path / "twin.onnx", "Abs")
    result = race.race(entry, "llvm", 1, tmp_path, with_peers=False)
    assert list(result["records"]) == ["tensorkiln", "float16"]
    twin = result["records"]["float16"]
    assert twin["engine_error"] < 1e-5 and min(twin["error"], twin["file_error"]) > 1
    assert not list(faults([result]))
    assert "under ONNX Runtime too" in report([result], "llvm")


def test_an_unknown_revision_is_a_usage_error(capsys):
    with pytest.raises(SystemExit, match="2"):
        revisions.main(["no-such-revision"])
    assert "neither a checkout" in capsys.readouterr().err


@pytest.mark.full
def test_a_checkout_races_itself(entry, capsys):
    assert revisions.main([str(revisions.ROOT), "tiny", "--compiles", "1", "--rounds", "1"]) == 0
    assert "Geometric mean, 1 of 1 models" in capsys.readouterr().out

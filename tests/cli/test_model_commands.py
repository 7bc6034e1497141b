"""The commands on ONNX models, through the whole compiler."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tensorkiln.cli.commands import running
from tests.cli.models import INPUT, OUTPUT, WEIGHT, dense_model, embedding_model
from tests.support.models import make_model, node, random
from tests.support.tools import CORTEX_A72, needs_emulator

SHAPES = ("--input-shapes", f"{INPUT}:[3,4]")


@pytest.fixture(autouse=True)
def models(tmp_path):
    onnx.save(dense_model(), tmp_path / "dense.onnx")
    onnx.save(embedding_model(), tmp_path / "embedding.onnx")


def test_a_compiled_package_gives_the_right_answer(cli):
    outcome = cli("compile", "dense.onnx", *SHAPES, "--threads", 1, "--dump-code", "ll")
    assert outcome.stdout.startswith("Wrote dense.tkm for llvm -num-cores=1"), outcome.stderr
    assert "define" in Path("dense.tkm.ll").read_text()

    x = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)
    np.savez("x.npz", **{INPUT: x})
    assert cli("run", "dense.tkm", "-i", "x.npz", "-o", "y.npz", "--json").report()["threads"] == 1
    with np.load("y.npz") as outputs:
        np.testing.assert_allclose(outputs[OUTPUT], np.maximum(x @ WEIGHT, 0), atol=1e-5)


def test_open_sizes_come_from_the_inputs(cli):
    np.savez("x.npz", **{INPUT: np.ones((5, 4), np.float32)})
    report = cli("run", "dense.onnx", "--inputs", "x.npz", "--check", "--json").report()
    assert report["outputs"][0]["shape"] == [5, 8]
    assert report["check"] == {"reference": "ONNX Runtime", "tolerance": 1e-4, "passed": True}


def test_a_mismatch_exits_with_1_unless_it_is_tolerated(cli, monkeypatch):
    reference_outputs = running.reference_outputs

    def one_percent_off(model, feeds):
        name, outputs = reference_outputs(model, feeds)
        return name, [output * 1.01 for output in outputs]

    monkeypatch.setattr(running, "reference_outputs", one_percent_off)
    outcome = cli("run", "dense.onnx", *SHAPES, "--check")
    assert outcome.status == 1 and "MISMATCH" in outcome.stdout
    assert cli("run", "dense.onnx", *SHAPES, "--check", "--tolerance", 0.02).status == 0


def test_seeded_token_ids_lie_in_the_vocabulary(cli):
    assert cli("run", "embedding.onnx", "--check", "-o", "y.npz").status == 0
    with np.load("y.npz") as outputs:
        assert len(np.unique(outputs["rows"], axis=0)) > 1


def test_a_token_id_outside_the_vocabulary_is_bad_input(cli):
    np.savez("x.npz", ids=np.full(20, 77))
    assert "77" in cli("run", "embedding.onnx", "-i", "x.npz", "-o", "y.npz").refusal()
    assert not Path("y.npz").exists()


def test_bench(cli):
    assert cli("bench", "dense.onnx", *SHAPES, "--repeat", 3, "--json").report()["runs"] == 3


def test_inspect_shows_what_was_fused_and_the_code(cli):
    forms = ["graph", "loops", "ll", "asm"]
    report = cli(
        "inspect", "dense.onnx", *SHAPES, "--dump-code", ",".join(forms), "--json"
    ).report()
    assert report["outputs"] == [{"name": OUTPUT, "dtype": "float32", "shape": [3, 8]}]
    assert [call["nodes"] for call in report["calls"]] == [
        ["MatMul '/dense/MatMul'", "Relu '/dense/Relu'"]
    ]
    assert [form for form, code in report["code"].items() if code] == forms


def test_a_cross_compiled_package_records_its_machine(cli):
    target = "llvm -mcpu=cortex-a72 -mtriple=aarch64-linux-gnu"
    report = cli("compile", "dense.onnx", *SHAPES, "--target", target, "--json").report()
    package = cli("inspect", report["package"], "--json").report()
    assert (package["target"], package["architecture"]) == (target, "aarch64")


@needs_emulator
def test_a_model_for_arm_runs_under_qemu_and_is_never_benchmarked(cli):
    ran = cli("run", "dense.onnx", *SHAPES, "--target", CORTEX_A72, "--check")
    assert ran.status == 0, ran.stderr
    assert "The outputs match" in ran.stdout
    assert "under qemu, so this time means nothing" in ran.stdout
    cli("compile", "dense.onnx", *SHAPES, "--target", CORTEX_A72)
    assert cli("run", "dense.tkm", "--json").report()["emulated"]
    for command in ("bench", "profile"):
        assert "nothing of its speed" in cli(command, "dense.tkm").refusal()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "absent.onnx"),
        (["empty.onnx"], "empty"),
        (["dense.onnx", "--input-shapes", "x:[3,4]"], INPUT),
        (["dense.onnx", "--input-shapes", f"{INPUT}:[3,5]"], INPUT),
        (["dense.onnx", "--target", "llvm -num-cores=2", "--threads", 3], "disagrees"),
    ],
)
def test_a_refused_compile_writes_nothing(cli, arguments, message):
    Path("empty.onnx").touch()
    assert message in cli("compile", *arguments, "-o", "out.tkm").refusal()
    assert not Path("out.tkm").exists()


def test_profile_gives_each_kernel_its_work_and_writes_a_trace(cli):
    arguments = "profile", "dense.onnx", *SHAPES, "--repeat", "2"
    (call,) = cli(*arguments, "--trace", "trace.json", "--json").report()["calls"]
    assert (call["launches"], call["nodes"]) == (
        1,
        ["MatMul '/dense/MatMul'", "Relu '/dense/Relu'"],
    )
    operations, traffic = 3 * 8 * (2 * 4 + 1), 4 * (3 * 4 + 4 * 8 + 3 * 8)
    assert call["gflops"] / call["gbps"] == pytest.approx(operations / traffic)
    (event,) = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert (event["ph"], event["name"], event["dur"]) == ("X", "matmul max", call["ms"] * 1e3)


def test_profile_adds_up_the_kernels_of_each_algorithm_and_window(cli):
    nodes = [
        node("Conv", "x wide", "a", strides=[2, 2]),
        node("Conv", "a each", "b", group=4, strides=[1, 2]),
        node("Conv", "b each", "y", group=4, strides=[1, 2]),
    ]
    weights = {"wide": random(4, 2, 2, 1), "each": random(4, 1, 1, 2)}
    onnx.save(make_model(nodes, {"x": random(1, 2, 4, 16)}, "y", weights), "convs.onnx")
    report = cli("profile", "convs.onnx", "--repeat", "2", "--json").report()
    kinds = {(x["algorithm"], *x["windows"]): x for x in report["kinds"]}
    launches = {kind: x["launches"] for kind, x in kinds.items()}
    assert launches == {("direct", "2x1/2"): 1, ("stencil", "1x2/1x2 depthwise"): 2}
    assert sum(x["ms"] for x in kinds.values()) == pytest.approx(report["total_ms"])

"""The commands on a package, which needs no compiler."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tensorkiln
from tensorkiln.cli.commands import building
from tensorkiln.runtime.package_file import write_package
from tests.runtime.handwritten import MANIFEST, feeds, handwritten_package

SHAPES = ("--input-shapes", "a:[5]")


@pytest.fixture(autouse=True)
def files(tmp_path):
    write_package(handwritten_package(), tmp_path / "model.tkm")
    write_package(handwritten_package(architecture="vax"), tmp_path / "foreign.tkm")
    (tmp_path / "cut.tkm").write_bytes((tmp_path / "model.tkm").read_bytes()[:-1])
    np.savez(tmp_path / "x.npz", **feeds())
    np.savez(tmp_path / "outside.npz", **feeds(index=7))


def test_run_reads_and_writes_npz_files(cli):
    outcome = cli("run", "model.tkm", "--inputs", "x.npz", "--outputs", "y.npz")
    assert outcome.status == 0
    assert outcome.stdout.splitlines()[1].split() == ["sum", "float32", "[3]"]
    assert "Latency" in outcome.stdout
    with np.load("y.npz") as outputs:
        assert (outputs["sum"].tolist(), outputs["picked"]) == ([0, 3, 6], 30)


def test_run_makes_its_own_inputs(cli):
    report = cli("run", "model.tkm", *SHAPES, "--threads", 3, "--json").report()
    assert report["outputs"][0] == {"name": "sum", "dtype": "float32", "shape": [5]}
    assert report["threads"] == 3


def test_bench_counts_its_runs(cli):
    report = cli("bench", "model.tkm", *SHAPES, "--repeat", 7, "--json").report()
    assert report["runs"] == 7
    assert list(report["latency_ms"]) == ["median", "min", "mean", "p90", "max"]
    assert (
        "1 run on 1 thread"
        in cli("bench", "model.tkm", *SHAPES, "--repeat=1", "--threads=1").stdout
    )


def test_inspect_reads_a_package_for_any_machine(cli):
    report = cli("inspect", "foreign.tkm", "--json").report()
    assert report["architecture"] == "vax"
    assert report["inputs"][0] == {"name": "a", "dtype": "float32", "shape": ["n"]}
    assert report["calls"][0]["nodes"] == ["/layer/Add"]
    assert report["memory"]["weight_bytes"] == 16


def test_names_stay_text(cli):
    name = "[bold]:smile:\x1b[2J[/x]名"
    inputs = (replace(MANIFEST.inputs[0], name=name), *MANIFEST.inputs[1:])
    write_package(handwritten_package(inputs=inputs), Path("odd.tkm"))
    printed = [cli("inspect", "odd.tkm").stdout, cli("run", "odd.tkm").refusal()]
    printed.append(cli("run", "odd.tkm", name).refusal())
    for text in printed:
        assert r"[bold]:smile:\x1b[2J[/x]名" in text and "\x1b" not in text
    assert cli("inspect", "odd.tkm", "--json").report()["inputs"][0]["name"] == name


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run absent.tkm", "No such file"),
        ("run cut.tkm", "damaged"),
        ("run foreign.tkm", "built for vax"),
        ("run model.tkm", "is open"),
        ("run model.tkm -i absent.npz", "No such file"),
        ("run model.tkm -i outside.npz -o y.npz", "Index 7 is outside"),
        ("run model.tkm -i x.npz --input-shapes a:[4]", "[3] in --inputs"),
        ("run model.tkm -i x.npz -o absent/y.npz", "no folder absent"),
        ("run model.tkm -i x.npz -o x.npz", "this command reads it"),
        ("run model.tkm --check", "--check needs the ONNX model"),
        ("run model.tkm --tolerance 1", "without --check"),
        ("run model.onnx --check --tolerance nan", "finite number"),
        ("run model.tkm --threads 0", "--threads"),
        ("bench model.tkm --target llvm", "--target needs the ONNX model"),
        ("inspect model.tkm --dump-code ll", "--dump-code needs the ONNX model"),
        ("inspect model.tkm --input-shapes a:[1]", "--input-shapes needs the ONNX model"),
        ("inspect model.onnx --dump-code relay", "not 'relay'"),
        ("compile model.tkm", "takes an ONNX model"),
        ("compile model.onnx --target metal", "not offered"),
        ("compile model.onnx -o .", "is a folder"),
        ("compile hf://model.onnx", "hf://OWNER/REPO/FILE"),
        ("polish model.onnx", "No such command"),
    ],
)
def test_bad_input_is_refused_and_writes_nothing(cli, tmp_path, command, message):
    before = set(tmp_path.iterdir())
    assert message in cli(*command.split()).refusal()
    assert set(tmp_path.iterdir()) == before


def test_a_fault_of_our_own_is_not_taken_for_a_mismatch(cli, monkeypatch):
    monkeypatch.delenv("TENSORKILN_TRACEBACK")
    monkeypatch.setattr(building, "read_package", lambda path: 1 / 0)
    outcome = cli("inspect", "model.tkm")
    assert outcome.status == 3
    assert "ZeroDivisionError" in outcome.stderr and "Traceback" not in outcome.stderr


def test_version(cli):
    assert cli("--version").stdout == f"tensorkiln {tensorkiln.__version__}\n"


def test_progress_goes_to_a_terminal_and_a_closed_pipe_is_no_error(tmp_path):
    screen, terminal = os.openpty()
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "tensorkiln", "bench", "model.tkm", *SHAPES, "--repeat=2"]
    environment = {**os.environ, "TERM": "xterm"}
    status = subprocess.call(command, cwd=tmp_path, env=environment, stdout=writer, stderr=terminal)
    os.close(writer)
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as file:
        assert b"Timing" in file.read(65536)
    assert status == 0

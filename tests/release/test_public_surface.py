"""A program written against the first release: every name and flag in its reference still works.

It imports nothing internal, so it runs against that release too. Add to it, and change nothing.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tests.release.record import BUILDS, feeds_of
from tests.support.tools import needs_c_compiler, needs_nvrtc, needs_opencl

FIRST = Path(__file__).with_name("first")
IMAGE, TEXT = FIRST / "image.onnx", FIRST / "text.onnx"
TUNED_FOR = BUILDS["tuned"][1]
PLACING = {
    "float_layers": ["stem", "Gemm"],
    "graph_pack": ("Conv:0", "GlobalAveragePool"),
    "device_annot": True,
    "annot_start_name": "middle",
    "annot_end_name": "pointwise",
}


def near(results, expected, tolerance=1e-5):
    (result,), (wanted,) = results, expected
    return np.abs(result - wanted).max() <= tolerance * np.abs(wanted).max()


@pytest.fixture(scope="module")
def image():
    feeds = feeds_of(FIRST, "tuned")
    return feeds, tk.load(FIRST / "tuned.tkm").run(feeds)


def test_compiling_from_each_kind_of_source(image):
    for source in (str(IMAGE), IMAGE, IMAGE.read_bytes(), onnx.load(IMAGE)):
        assert near(tk.compile(model=source).run(inputs=image[0]), image[1])
    assert near(tk.compile(IMAGE, TUNED_FOR, None, FIRST / "tuned").run(image[0]), image[1])


def test_a_model_and_its_package(tmp_path):
    feeds = feeds_of(FIRST, "open")
    model = tk.compile(TEXT, target={"kind": "llvm"}, input_shapes={"ids": (2, 37)}, database=None)
    model.save(path=tmp_path / "model.tkm")
    loaded = tk.load(path=str(tmp_path / "model.tkm"), threads=1)
    assert isinstance(model, tk.Model) and isinstance(loaded, tk.Model)
    assert [(x.name, x.dtype, x.shape, x.kind) for x in (*loaded.inputs, *loaded.outputs)] == [
        ("ids", "int64", (2, 37), "tensor"),
        ("mask", "float32", (2, 37), "tensor"),
        ("y", "float32", (2, 37, 40), "tensor"),
    ]
    assert near(loaded.run(feeds), tk.load(FIRST / "open.tkm").run(feeds))
    with pytest.raises(tk.TensorkilnError):
        loaded.run({})


def test_quantising_and_placing(image):
    model = tk.compile(IMAGE, "vta", calibration=[image[0]], **PLACING)
    assert near(model.run(image[0]), image[1], tolerance=5e-2)


TARGETS = [
    "llvm",
    "llvm -mcpu=native",
    "llvm -mcpu=skylake-avx512 -mtriple=x86_64-linux-gnu -num-cores=4",
    "llvm -mattr=+avx2,-avx512f -winograd=0 -libs=dnnl -device=pi",
    "llvm -mtriple=aarch64-linux-gnu -mcpu=neoverse-n1 -libs=acl",
    "opencl -max-threads-per-block=128 -max-shared-memory-per-block=16384 -device=phone",
    "cuda -arch=sm_90 -mtriple=aarch64-linux-gnu",
    "vta -log-batch=1 -log-block=5 -virtual-threads=1 -log-acc-buff-size=18",
]


@pytest.mark.parametrize("text", TARGETS)
def test_a_target_keeps_its_forms(text):
    target = tk.Target(description=text)
    assert sorted(str(target).split()) == sorted(text.split())
    assert len({target, *map(tk.Target, (str(target), target.to_json(), target))}) == 1


def test_the_onnx_back_end(image):
    model, x = onnx.load(IMAGE), image[0]["x"]
    prepared = tk.backend.prepare(model, device="CPU", target="llvm", input_shapes={"x": x.shape})
    assert isinstance(prepared.model, tk.Model)
    assert issubclass(tk.backend.Backend, onnx.backend.base.Backend)
    assert near([prepared.run([x])["y"]], image[1])
    assert near(tk.backend.run_model(model, {"x": x}, "CPU"), image[1])
    negate = onnx.helper.make_node("Neg", ["a"], ["b"])
    assert near(tk.backend.run_node(negate, x, opset_version=13), [-x])
    assert tk.backend.supports_device("CPU") and not tk.backend.supports_device("TPU")


def test_the_version_and_the_module_as_a_command():
    command = [sys.executable, "-m", "tensorkiln", "inspect", FIRST / "open.tkm", "--json"]
    assert json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["kernels"]
    assert tk.__version__[0].isdigit()


@pytest.mark.full
def test_tuning_and_validating(image, tmp_path):
    database = shutil.copytree(FIRST / "open", tmp_path / "database")
    options = {"time_budget": 120, "trials": 2, "graph_only": False, "search": "random", "seed": 1}
    sizes = {"sample_shapes": {"ids": (2, 37)}, "inputs": None, "cluster": None}
    report = tk.tune(TEXT, database, BUILDS["open"][1], None, **sizes, **options)
    assert report["before_ms"] > 0 and report["after_ms"] > 0
    compared = []
    report = tk.validate(
        database,
        BUILDS["open"][1],
        baseline_target="llvm",
        top_k=1,
        rtol=1e-3,
        atol=1e-3,
        input_generator=lambda workload, operands: operands,
        metric=lambda ours, baseline: not compared.append(ours),
        number=1,
        repeat=1,
        min_repeat_ms=0,
        cpu_flush=False,
        timeout=60,
        failures=tmp_path / "failures",
        prune=tmp_path / "pruned",
        cluster=None,
    )
    assert report["passed"] and compared and (tmp_path / "pruned").is_dir()


CLUSTER = {"address": "tls://127.0.0.1:1", "device_key": "board", "insecure": False}
TLS_FILES = {"tls_ca_file": "no.pem", "tls_cert": "cert.pem", "tls_key": "key.pem"}


def test_a_cluster_is_described_as_it_was():
    with pytest.raises(tk.TensorkilnError, match=r"no\.pem"):
        tk.validate(FIRST / "open", cluster=tk.Cluster(**CLUSTER, **TLS_FILES))


@pytest.mark.parametrize(
    "command", ["run open.tkm", "bench open.tkm", "tune text.onnx --database d", "validate"]
)
def test_the_flags_of_a_cluster(command, cli):
    flags = "--cluster tls://127.0.0.1:1 --device-key board --insecure --tls-ca-file no.pem"
    flags += " --tls-cert cert.pem --tls-key key.pem" + " --database @open" * (
        command == "validate"
    )
    arguments = arguments_of(f"{command.replace(' ', ' @', 1)} {flags}")
    assert "no.pem" in cli(*arguments).refusal()


SHAPES = "--input-shapes ids:[2,37]"
TUNING = "--target TUNED_FOR --database @tuned"
QUANTISING = (
    "--target vta --calibration @image.npz --float-layers stem --float-layers Gemm --device-annot "
    "--graph-pack Conv:0 GlobalAveragePool --annot-start-name middle --annot-end-name pointwise"
)
COMMANDS = {
    "compile": f"compile @text.onnx {SHAPES} -o a.tkm --threads 1 --dump-code graph,loops,ll,asm",
    "compile tuned": f"compile @image.onnx {TUNING} --output a.tkm",
    "compile quantised": f"compile @image.onnx {QUANTISING}",
    "run": "run @text.onnx -i @text.npz -o y.npz --check --tolerance 1e-4 --threads 1",
    "run a package": f"run @open.tkm --inputs @text.npz --outputs y.npz {SHAPES}",
    "run tuned": f"run @image.onnx {TUNING}",
    "run quantised": f"run @image.onnx {QUANTISING}",
    "bench": f"bench @open.tkm {SHAPES} --warmup 1 --repeat 2 --threads 1 -i @text.npz",
    "bench tuned": f"bench @image.onnx {TUNING} --repeat 1",
    "profile": f"profile @image.onnx {TUNING} --repeat 1 --trace t.json --threads 2 -i @image.npz",
    "profile cycles": "profile @vta.tkm --repeat 1",
    "inspect": f"inspect @text.onnx {SHAPES} --dump-code loops",
    "inspect tuned": f"inspect @image.onnx {TUNING}",
    "inspect a package": "inspect @vta.tkm",
    "inspect offloads": f"inspect @image.onnx {QUANTISING} --offloads",
    "inspect opencl": "inspect @image.onnx --target opencl --dump-code source",
    "compile cuda": "compile @text.onnx --target CUDA",
    "export": f"export @image.onnx {TUNING} -o deploy --name pinned --threads 2",
    "tune": f"tune @text.onnx --database d {SHAPES} --trials 2 --search random --threads 2",
    "tune a graph": "tune @image.onnx --database d -i @image.npz --graph-only --time-budget 30 "
    "--target llvm",
    "tune open": "tune @text.onnx --database d --sample-shapes ids:[1,4] --trials 1 --seed 1",
    "validate": "validate --database @tuned --target TUNED_FOR --baseline-target llvm --top-k 1 "
    "--rtol 1e-3 --atol 1e-3 --number 1 --repeat 1 --min-repeat-ms 0 --cpu-flush --timeout 60 "
    "--failures failed --prune pruned",
}
"""`@` stands for the folder of the first release."""
MARKS = {"export": needs_c_compiler, "inspect opencl": needs_opencl, "compile cuda": needs_nvrtc}
MARKS |= dict.fromkeys(("tune", "tune a graph", "tune open"), pytest.mark.full)
KEYS = FIRST / "report_keys.json"
"""The keys that each command reported in that release."""


def arguments_of(command):
    words = {"TUNED_FOR": TUNED_FOR, "CUDA": "cuda -arch=sm_80"}
    return [FIRST / x[1:] if x.startswith("@") else words.get(x, x) for x in command.split()]


def key_paths(item):
    if isinstance(item, dict):
        return {f"/{key}{rest}" for key, x in item.items() for rest in key_paths(x) | {""}}
    return set().union(*map(key_paths, item)) if isinstance(item, list) else set()


@pytest.mark.parametrize("name", [pytest.param(x, marks=MARKS.get(x, ())) for x in COMMANDS])
def test_a_command_takes_its_flags_and_reports_its_keys(name, cli):
    report = cli(*arguments_of(COMMANDS[name]), "--json").report()
    assert set(json.loads(KEYS.read_text())[name]) <= key_paths(report)


def test_the_exit_statuses(cli):
    assert cli("run", FIRST / "absent.onnx").status == 2
    assert cli(*arguments_of(f"run @image.onnx {QUANTISING} --check")).status == 1

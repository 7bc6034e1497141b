"""`tensorkiln export`, and the example program that it writes."""

import importlib.util
import subprocess
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import tensorkiln as tk
from tensorkiln.export.names import name_from
from tensorkiln.export.qemu import qemu_command
from tensorkiln.runtime.model import package_of
from tensorkiln.runtime.package_file import write_package
from tests.export.c_api import run_example
from tests.export.models import LOOKUP, lookup_feeds
from tests.support.models import assert_matches, make_model, node, random, reference
from tests.support.tools import CORTEX_A72, NEOVERSE_N1, needs_arm, needs_c_compiler, needs_extra

needs_zig = needs_extra("export", "ziglang")


@pytest.fixture(autouse=True)
def model_file(cli):
    onnx.save(LOOKUP, "look-up.onnx")


def check_example(command, folder):
    feeds = lookup_feeds(700)
    expected = reference(LOOKUP, feeds)
    assert_matches(run_example(command, 700, feeds, expected, folder), expected)


def rewritten(path, **changes):
    package = package_of(tk.compile(LOOKUP))
    objects = changes.pop("objects", package.objects)
    manifest = replace(package.manifest, **changes)
    write_package(replace(package, manifest=manifest, objects=objects), Path(path))
    return path


@pytest.mark.parametrize(
    "linker",
    [pytest.param("system", marks=needs_c_compiler), pytest.param("zig", marks=needs_zig)],
)
@pytest.mark.parametrize("machine", ["llvm", pytest.param(CORTEX_A72, marks=needs_arm)])
def test_the_example_computes_the_model(cli, tmp_path, monkeypatch, linker, machine):
    emulator = [] if machine == "llvm" else qemu_command(["neon"])
    if linker == "zig":
        monkeypatch.setenv("PATH", str(tmp_path))
    report = cli("export", "look-up.onnx", "-o", "out", "--target", machine, "--json").report()
    assert (report["linker"] == "zig") == (linker == "zig")

    moved = Path("out").rename(tmp_path / "a $folder, moved")
    files = ["liblook_up.so", "look_up.h", "look_up_example", "look_up_example.c"]
    assert sorted(path.name for path in moved.iterdir()) == files
    check_example([*emulator, moved / "look_up_example"], tmp_path)


@needs_zig
def test_new_weights_replace_the_old_under_the_same_code(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    retrained = onnx.load("look-up.onnx")
    retrained.graph.initializer[0].raw_data = random(5, 3, seed=2).tobytes()
    onnx.save(retrained, "retrained.onnx")
    for model in ("retrained.onnx", "look-up.onnx"):
        assert cli("export", model, "-o", "out", "--name", "net").status == 0
    check_example([tmp_path / "out/net_example"], tmp_path)


@needs_c_compiler
def test_a_package_exports_beside_other_files(cli, tmp_path):
    cli("compile", "look-up.onnx")
    done = cli("export", "look-up.tkm", "-o", ".", "--name", "library", "--threads", 3)
    assert "Header: library.h" in done.stdout, done.stderr
    assert Path("look-up.onnx").exists()
    check_example([tmp_path / "library_example"], tmp_path)


@needs_arm
def test_a_cpu_that_lacks_a_feature_gets_an_error(cli):
    cli("export", "look-up.onnx", "-o", "out", "--target", NEOVERSE_N1)
    capable, lacking = (
        subprocess.run([*qemu_command([x]), "out/look_up_example"], capture_output=True, text=True)
        for x in ("dotprod", "neon")
    )
    assert (capable.returncode, lacking.returncode) == (0, 1)
    assert "missing: dotprod, fullfp16, lse" in lacking.stderr


@needs_c_compiler
def test_a_failed_link_leaves_everything_as_it_was(cli):
    broken = rewritten("broken.tkm", objects=())
    assert "tk_run" in cli("export", broken, "-o", "new").refusal()
    assert not Path("new").exists()
    Path("old").mkdir()
    Path("old/broken.h").write_text("earlier")
    cli("export", broken, "-o", "old").refusal()
    assert [path.read_text() for path in Path("old").iterdir()] == ["earlier"]


def test_with_no_linker_it_says_what_to_install(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: None if name == "ziglang" else find_spec(name)
    )
    message = cli("export", "look-up.onnx", "-o", "out").refusal()
    assert "apt-get install gcc" in message
    assert "tensorkiln[export]" in message
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-o", "look-up.onnx"], "not a folder"),
        (["-o", "absent/out"], "no folder absent"),
        (["-o", "out", "--name", "../x"], "is not a letter"),
        (["-o", "out", "--name", "tk"], "generated code"),
        (["-o", "out", "--name", "pthread"], "pthread_create"),
    ],
)
def test_bad_destinations_and_names(cli, arguments, message):
    assert message in cli("export", "look-up.onnx", *arguments).refusal()
    assert not Path("out").exists()


@needs_c_compiler
def test_what_c_cannot_run_is_refused(cli):
    for_gpu = rewritten("gpu.tkm", target={"kind": "cuda"})
    assert "'cuda' cannot be exported" in cli("export", for_gpu, "-o", "out").refusal()
    assert "--target needs" in cli("export", for_gpu, "-o", "out", "--target", "llvm").refusal()
    onnx.save(make_model([node("SequenceConstruct", "x x", "y")], {"x": random(2)}), "list.onnx")
    assert "sequence or optional 'y'" in cli("export", "list.onnx", "-o", "out").refusal()
    assert not Path("out").exists()


def test_any_file_gives_a_name():
    stems = ["resnet-50.v2", "3d", "名", "pthread"]
    assert [*map(name_from, stems)] == ["resnet_50_v2", "model_3d", "model", "model_pthread"]

import subprocess
import sys

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tensorkiln.runtime.package_file import write_package
from tests.cli.models import INPUT, WEIGHT, dense_model
from tests.runtime.handwritten import handwritten_package
from tests.support.models import Fed, random, single_node


def test_every_public_name_exists_and_no_other():
    assert all(getattr(tk, name) for name in dir(tk))
    assert not hasattr(tk, "read_package")


@pytest.mark.parametrize("form", ["text", "path", "bytes", "proto"])
def test_a_model_compiles_from_any_form_and_loads_again(tmp_path, form):
    proto, path = dense_model(), tmp_path / "model.onnx"
    onnx.save(proto, path)
    source = {"text": str(path), "path": path, "bytes": path.read_bytes(), "proto": proto}[form]
    tk.compile(source, input_shapes={INPUT: (4, 4)}).save(tmp_path / "model.tkm")
    (output,) = tk.load(tmp_path / "model.tkm").run({INPUT: np.eye(4, dtype=np.float32)})
    np.testing.assert_array_equal(output, np.maximum(WEIGHT, 0))


def test_the_wrong_kind_of_argument_is_explained(tmp_path):
    write_package(handwritten_package(cpu_features=("avx1024",)), tmp_path / "model.tkm")
    onnx.save(dense_model(), tmp_path / "model.onnx")
    for function, argument, message in [
        (tk.compile, 7, "not int"),
        (tk.compile, tmp_path / "model.tkm", r"tensorkiln\.load"),
        (tk.load, b"bytes", "from a path"),
        (tk.load, tmp_path / "model.onnx", "Compile an ONNX model"),
        (tk.load, tmp_path / "model.tkm", "lacks: avx1024"),
    ]:
        with pytest.raises(tk.TensorkilnError, match=message):
            function(argument)


def test_loading_imports_neither_onnx_nor_the_compiler(tmp_path):
    write_package(handwritten_package(), tmp_path / "model.tkm")
    script = "import sys, tensorkiln; tensorkiln.load('model.tkm'); print(*sys.modules)"
    modules = subprocess.check_output(
        [sys.executable, "-c", script], cwd=tmp_path, text=True
    ).split()
    assert not {"onnx", "llvmlite", "huggingface_hub", "rich"}.intersection(modules)
    layers = {name.split(".")[1] for name in modules if name.startswith("tensorkiln.")}
    assert layers == {"api", "hub", "runtime", "base"}


def test_a_package_names_the_cpu_features_that_its_code_needs():
    target = "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell"
    manifest = package_of(tk.compile(single_node("Neg", Fed(random(4)))[0], target)).manifest
    assert {"avx2", "fma"} <= set(manifest.cpu_features)
    assert "avx512f" not in manifest.cpu_features

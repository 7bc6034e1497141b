"""What is missing is named, with the way out."""

import os
import subprocess
import sys

import onnx
import pytest

import tensorkiln as tk
from tests.support.tools import needs_extra, needs_nvrtc
from tests.tuning.models import dense

NO_PLATFORM = {"OCL_ICD_VENDORS": os.devnull}
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
needs_pyopencl = needs_extra("opencl", "pyopencl")


@pytest.mark.parametrize(
    ("text", "blocked", "environment", "words"),
    [
        ("opencl", "pyopencl", {}, "tensorkiln[opencl]"),
        ("cuda -arch=sm_90", "cuda", {}, "tensorkiln[cuda]"),
        ("cuda", "", NO_GPU, "name it: 'cuda -arch=sm_90'"),
        pytest.param("opencl", "", NO_PLATFORM, "no OpenCL platform", marks=needs_pyopencl),
        pytest.param("cuda -arch=sm_90", "", NO_GPU, "NVIDIA driver", marks=needs_nvrtc),
    ],
)
@pytest.mark.gate
def test_a_missing_part_is_an_error(tmp_path, text, blocked, environment, words):
    onnx.save(dense()[0], tmp_path / "model.onnx")
    code = f"import sys, tensorkiln.cli as c; sys.modules[{blocked!r}] = None; c.main(sys.argv[1:])"
    command = [sys.executable, "-c", code, "run", tmp_path / "model.onnx", "--target", text]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 2 and words in " ".join(done.stderr.split())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("opencl -libs=clblast", "no library is offered for opencl yet"),
        ("opencl -libs=cudnn", "no library is offered for opencl yet"),
        ("llvm -libs=cudnn", "-libs=cudnn: that library is for the target cuda, not llvm"),
        pytest.param("cuda -arch=sm_90 -libs=dnnl", "target llvm, not cuda", marks=needs_nvrtc),
        pytest.param("cuda -arch=sm_35", "has no sm_35. It has sm_", marks=needs_nvrtc),
    ],
)
def test_what_is_not_offered_is_refused(text, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        tk.compile(dense()[0], text)


@pytest.mark.gate
def test_pytest_refuses_a_named_target_and_skips_a_default_one(pytestconfig):
    def run(*flags):
        command = [sys.executable, "-m", "pytest", "-n0", "-rs", "-k", "bad_data", *flags]
        return subprocess.run(
            [*command, "tests/gpu/test_running.py"],
            env=os.environ | NO_PLATFORM | NO_GPU,
            cwd=pytestconfig.rootpath,
            capture_output=True,
            text=True,
        )

    named, default = run("--target", "opencl"), run()
    assert named.returncode == pytest.ExitCode.USAGE_ERROR and "--target opencl: " in named.stderr
    assert "opencl is unavailable: " in default.stdout
    assert "cuda: 0 passed (0 with a kernel on the host), 1 skipped" in default.stdout

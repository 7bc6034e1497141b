"""All that can be shown of CUDA without a GPU."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import tensorkiln as tk
from benchmarks.mobilenet import mobilenet_v2
from benchmarks.resnet import resnet
from tensorkiln.from_onnx import compile_model
from tensorkiln.hub import local_path
from tensorkiln.runtime.devices.cuda_code import CudaCode
from tensorkiln.strategy.select import select
from tensorkiln.tuning.layout_options import choices_for, find_images
from tensorkiln.tuning.space import Space
from tensorkiln.tuning.tasks import extract_tasks
from tests.models.test_minilm import MINILM, tokens
from tests.support.models import Fed, random, single_node
from tests.support.tools import needs_exporter, needs_nvrtc
from tests.tuning.models import branching, choices_of

HOPPER = tk.Target("cuda -arch=sm_90")
MODELS = {
    "matmul": lambda: (single_node("MatMul", Fed(random(2048, 512)), random(512, 2048))[0], None),
    "branching": lambda: (branching()[0], None),
    "resnet18": lambda: (resnet("timm/resnet18.a1_in1k", 1), None),
    "mobilenet": lambda: (mobilenet_v2(), None),
    "minilm": lambda: (local_path(MINILM), {k: x.shape for k, x in tokens(1, 128).items()}),
    "open minilm": lambda: (local_path(MINILM), None),
}


@needs_nvrtc
@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.full)])
@pytest.mark.parametrize(
    "name", [*list(MODELS)[:2], *(pytest.param(x, marks=pytest.mark.full) for x in [*MODELS][2:])]
)
def test_every_kernel_is_a_cubin_that_keeps_its_tile_in_registers(name, arch):
    spill_free_cubins(*MODELS[name](), arch)


def spill_free_cubins(model, shapes, arch, options=""):
    """Gives each call with its cubin."""
    compiled = compile_model(model, tk.Target(f"cuda -arch={arch} {options}"), shapes, dump=["asm"])
    manifest, objects = compiled.package.manifest, compiled.package.objects
    assert {call.device for call in manifest.calls} == {"cuda"}
    programs = list(map(CudaCode.from_bytes, objects[-len(manifest.programs) :]))
    for code in programs:
        assert code.cubin.startswith(b"\x7fELF") and f".target {arch}".encode() in code.ptx
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", compiled.dumps["asm"])
    assert len(reports) == sum(len(program.entries) for program in manifest.programs)
    assert set(reports) == {("0", "0")}
    calls = {call.kernel: call for call in manifest.calls}
    return [
        (call, next(x.cubin for x in programs if name.encode() in x.ptx))
        for name, call in calls.items()
    ]


def machine_code(cubin, folder):
    (tool,) = (x for x in importlib.metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    (path := folder / "kernel.cubin").write_bytes(cubin)
    return subprocess.run([tool.locate(), path], check=True, capture_output=True, text=True).stdout


@needs_nvrtc
@pytest.mark.gate
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    ("dtype", "product"), [("float16", "HMMA.16816.F32"), ("int8", "IMMA.16832")]
)
def test_a_product_is_assembled_to_tensor_core_instructions(dtype, product, arch, tmp_path):
    operands = Fed(random(2048, 512, dtype=dtype)), random(512, 2048, dtype=dtype)
    model, _ = single_node("MatMulInteger" if dtype == "int8" else "MatMul", *operands)
    ((_, cubin),) = spill_free_cubins(model, None, arch)
    code = machine_code(cubin, tmp_path)
    assert (
        all(each in code for each in (product, "LDSM", "LDGSTS"))
        and "PRMT" not in code.partition("LDSM")[2].rpartition(product)[0]
    )


@pytest.fixture(scope="module")
def raced_models(tmp_path_factory, pytestconfig):
    folder, python = tmp_path_factory.mktemp("raced"), os.environ.get("TENSORKILN_EXPORT_PYTHON")
    command = [python or sys.executable, Path(__file__).with_name("export_raced_models.py"), folder]
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath / "benchmarks")}
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return folder


@needs_nvrtc
@needs_exporter
@pytest.mark.full
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("batch", [1, 32])
@pytest.mark.parametrize("precision", ["float32", "fast", "float16"])
@pytest.mark.parametrize("name", ["resnet50", "bert", "vit"])
def test_a_raced_model_never_spills_and_multiplies_on_tensor_cores(
    name, precision, batch, arch, raced_models, tmp_path
):
    path = raced_models / f"{name}-{precision.replace('fast', 'float32')}.onnx"
    shapes = {"x": (batch, 128) if name == "bert" else (batch, 3, 224, 224)}
    kernels = spill_free_cubins(path, shapes, arch, "-precision=fast" * (precision == "fast"))
    products = [(call, cubin) for call, cubin in kernels if {"conv", "matmul"} & {*call.operators}]
    total = sum(call.operations for call, _ in products)
    for call, cubin in products:
        if call.operations > total / 1000:
            assert ("HMMA" in machine_code(cubin, tmp_path)) == (precision != "float32"), call


def test_tasks_and_candidates_are_listed_with_no_gpu():
    fused, choices = choices_of(branching()[0], HOPPER)
    tasks, images = extract_tasks(select(fused, HOPPER), {}), find_images(choices)
    assert {x.choice.algorithm for x in tasks} == {"gpu_conv", "gpu_stencil", "gpu_generic"}
    assert all(x.choice.algorithm in Space(x.choice.problem, x.sizes).starts for x in tasks)
    for kernel, (problem, algorithm) in choices.items():
        offered = choices_for(kernel, problem, algorithm, images)
        assert len(offered) >= 3 and {x.problem.target for x in offered} == {HOPPER}

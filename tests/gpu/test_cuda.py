"""All that can be shown of CUDA without a GPU."""

import re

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
from tests.support.tools import needs_nvrtc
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
    model, shapes = MODELS[name]()
    compiled = compile_model(model, tk.Target(f"cuda -arch={arch}"), shapes, dump=["asm"])
    manifest, objects = compiled.package.manifest, compiled.package.objects
    assert {call.device for call in manifest.calls} == {"cuda"}
    for code in map(CudaCode.from_bytes, objects[-len(manifest.programs) :]):
        assert code.cubin.startswith(b"\x7fELF") and f".target {arch}".encode() in code.ptx
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill", compiled.dumps["asm"])
    assert len(reports) == sum(len(program.entries) for program in manifest.programs)
    assert set(reports) == {("0", "0")}


def test_tasks_and_candidates_are_listed_with_no_gpu():
    fused, choices = choices_of(branching()[0], HOPPER)
    tasks, images = extract_tasks(select(fused, HOPPER), {}), find_images(choices)
    assert {x.choice.algorithm for x in tasks} == {"gpu_conv", "gpu_stencil", "gpu_generic"}
    assert all(x.choice.algorithm in Space(x.choice.problem, x.sizes).starts for x in tasks)
    for kernel, (problem, algorithm) in choices.items():
        offered = choices_for(kernel, problem, algorithm, images)
        assert len(offered) >= 3 and {x.problem.target for x in offered} == {HOPPER}

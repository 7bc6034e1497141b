"""Whole models with oneDNN: regions, threads, saving, exporting and control flow."""

import multiprocessing
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.export.c_library import export_package
from tensorkiln.from_onnx import compile_model
from tensorkiln.hub import local_path
from tensorkiln.runtime.model import Model, package_of
from tests.export.c_api import run_example
from tests.models.light_graphs import light_graph
from tests.models.test_minilm import MINILM, tokens
from tests.offload.libraries import DNNL, algorithms, checked, needs_dnnl, sampled
from tests.offload.networks import random_network
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random
from tests.support.subgraphs import loop
from tests.support.tools import needs_c_compiler

pytestmark = needs_dnnl

MODEL_TOLERANCE = 1e-4


def image(seed=0):
    return {"x": random(1, 16, 64, 64, seed=seed)}


MIXED = make_model(
    [
        *(node("Conv", "x w", "a", pads=[1] * 4), node("Relu", "a", "b")),
        *(node("Conv", "b v", "c", pads=[1] * 4), node("Add", "c b", "d")),
        *(node("Conv", "d w", "e", pads=[1] * 4), node("Tanh", "e", "y")),
    ],
    image(),
    constants={"w": random(16, 16, 3, 3) / 12, "v": random(16, 16, 3, 3, seed=1) / 12},
)
"""A region, and then a kernel of ours that is large enough for several threads."""


@pytest.fixture(scope="module")
def mixed():
    compiled = compile_model(MIXED, tk.Target(f"{DNNL} -num-cores=2"))
    assert algorithms(compiled)[:2] == ["dnnl", "generic"]
    return Model(compiled.package)


def in_new_process(script, model, feeds, folder, **environment):
    """The lines that `script` prints, with the saved model and the feeds loaded for it."""
    model.save(folder / "model.tkm")
    np.savez(folder / "feeds.npz", **feeds)
    start = "import os, numpy as np, tensorkiln as tk; feeds = dict(np.load('feeds.npz'))"
    command = [sys.executable, "-c", f"{start}; model = tk.load('model.tkm'); {script}"]
    environment = os.environ | environment
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def outputs_of_new_process(model, feeds, folder, **environment):
    in_new_process("np.savez('y', *model.run(feeds))", model, feeds, folder, **environment)
    return list(np.load(folder / "y.npz").values())


def test_a_saved_model_runs_in_a_new_process(mixed, tmp_path):
    assert_matches(outputs_of_new_process(mixed, image(), tmp_path), onnx_runtime(MIXED, image()))


def test_weights_are_reordered_once_and_images_only_at_the_boundary(mixed, tmp_path):
    script = "model.run(feeds); print('again', flush=True); model.run(feeds)"
    lines = in_new_process(script, mixed, image(), tmp_path, ONEDNN_VERBOSE="1")
    first, second = (
        [line.split(",cpu,")[1].split(",")[0] for line in part if ",exec,cpu," in line]
        for part in (lines[: lines.index("again")], lines[lines.index("again") :])
    )
    assert first == ["reorder"] * 3 + second
    assert re.fullmatch("(reorder)?(convolution){3}(reorder)?", "".join(second))


def test_onednn_and_our_kernels_share_one_set_of_threads(mixed, tmp_path):
    count = "print(len(os.listdir('/proc/self/task')))"
    script = f"{count}; model.run(feeds); {count}"
    before, after = in_new_process(script, mixed, image(), tmp_path, OMP_NUM_THREADS="5")
    assert int(after) - int(before) == 1


def test_two_threads_call_one_model(mixed):
    fresh, expected = Model(package_of(mixed)), [onnx_runtime(MIXED, image(n)) for n in range(2)]

    def call(number):
        for _ in range(10):
            assert_matches(fresh.run(image(number)), expected[number])

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(call, range(2)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_it_runs_after_fork(mixed):
    expected = mixed.run(image())
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: assert_matches(mixed.run(image()), expected))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0


@needs_c_compiler
def test_an_export_runs_from_c(mixed, tmp_path):
    exported = export_package(package_of(mixed), tmp_path / "out", "net")
    assert "libdnnl.so.3" in [path.name for path in exported.dependencies]
    expected = onnx_runtime(MIXED, image())
    assert_matches(run_example([exported.example], 1, image(), expected, tmp_path), expected)


def test_a_region_in_a_loop_sees_each_iteration_s_operands():
    body = [node("MatMul", "h w", "p"), node("MatMul", "p h", "q"), node("Mul", "q c", "next")]
    feeds = {"x": random(4, 4), "count": np.array(3)}
    nodes = [loop(["count", "", "x"], "y", body, "h", "next", c=np.float32(0.25))]
    model = make_model(nodes, feeds, constants={"w": random(4, 4, seed=1)})
    assert "dnnl" in algorithms(checked(model, feeds))


def test_an_image_is_flattened_inside_a_region():
    nodes = [node("Conv", "x w", "a"), node("Flatten", "a", "b"), node("MatMul", "b v", "y")]
    feeds, constants = {"x": random(2, 3, 5, 6)}, {"w": random(9, 3, 3, 3), "v": random(108, 7)}
    assert algorithms(checked(make_model(nodes, feeds, constants=constants), feeds)) == ["dnnl"]


@pytest.mark.parametrize("seed", sampled(range(60), [1]))
@pytest.mark.gate
def test_a_random_network(seed):
    model, feeds = random_network(seed)
    assert "dnnl" in algorithms(checked(model, [feeds, {"x": -feeds["x"]}]))


@pytest.mark.full
@pytest.mark.parametrize("instructions", ["SSE41", "AVX"])
@pytest.mark.parametrize("seed", range(10))
def test_where_onednn_prefers_padded_blocks(seed, instructions, tmp_path):
    model, feeds = random_network(seed)
    compiled = tk.compile(model, DNNL)
    results = outputs_of_new_process(compiled, feeds, tmp_path, ONEDNN_MAX_CPU_ISA=instructions)
    assert_matches(results, onnx_runtime(model, feeds))


@pytest.mark.full
def test_resnet50_is_one_region():
    from benchmarks.resnet import resnet

    model = resnet("timm/resnet50.a1_in1k")
    feeds = {model.graph.input[0].name: random(1, 3, 224, 224)}
    assert algorithms(checked(model, feeds, tolerance=MODEL_TOLERANCE)) == ["dnnl"]


@pytest.mark.full
@pytest.mark.parametrize("name", ["squeezenet", "shufflenet", "inception_v2", "densenet121"])
def test_a_light_graph(name):
    model = light_graph(name)
    feeds = {model.graph.input[0].name: random(1, 3, 224, 224)}
    assert "dnnl" in algorithms(checked(model, feeds, tolerance=MODEL_TOLERANCE))


@pytest.mark.full
def test_minilm():
    feeds, path = tokens(2, 37), local_path(MINILM)
    compiled = compile_model(path, tk.Target(DNNL), {name: x.shape for name, x in feeds.items()})
    assert {x.library for x in compiled.placements if x.operator == "matmul"} == {"dnnl"}
    assert_matches(Model(compiled.package).run(feeds), onnx_runtime(path, feeds), MODEL_TOLERANCE)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_library_writes_into_a_concatenation_only_where_its_part_is_dense(axis):
    nodes = [
        node("MatMul", "x v", "a"),
        node("MatMul", "x w", "b"),
        node("Concat", "a b", "y", axis=axis),
    ]
    feeds = {"x": random(6, 32)}
    model = make_model(nodes, feeds, "y", {"v": random(32, 32), "w": random(32, 32, seed=1)})
    compiled = tk.compile(model, DNNL)
    assert_matches(compiled.run(feeds), onnx_runtime(model, feeds))
    reasons = [copy.reason for copy in package_of(compiled).manifest.copies]
    assert reasons == ["MatMul for 'a' needs a dense tensor"] * axis

"""`inspect --offloads`."""

import re

import onnx
import pytest

import tensorkiln as tk
from tensorkiln.assemble.kernels import KernelRequest
from tensorkiln.database.history import ChosenKernel, TuningHistory
from tensorkiln.pipeline import build_package, form_kernels, optimise
from tensorkiln.strategy.placement_report import placements_in
from tests.offload.libraries import DNNL, needs_dnnl
from tests.support.models import import_model, make_model, node, random

MODEL = make_model(
    [
        node("Conv", "x w", "a", name="stem"),
        node("Relu", "a", "b", name="rectify"),
        node("MaxPool", "b", "c", name="shrink", kernel_shape=[2, 2], dilations=[2, 2]),
        node("Tanh", "c", "d", name="squash"),
        node("Conv", "d w", "y", name="head"),
    ],
    {"x": random(1, 4, 10, 10)},
    constants={"w": random(4, 4, 3, 3)},
)


@pytest.fixture
def inspect(cli):
    onnx.save(MODEL, "model.onnx")
    return lambda *flags: cli("inspect", "model.onnx", "--offloads", *flags)


@needs_dnnl
def test_every_node_is_listed_with_its_place_and_reasons(inspect):
    report = inspect("--target", DNNL, "--json").report()
    assert report["regions"] == {"dnnl": 2}
    assert [tuple(each.values()) for each in report["nodes"]] == [
        ("conv", ["Conv 'stem'"], "dnnl", 1, {}),
        ("max", ["Relu 'rectify'"], "dnnl", 1, {}),
        ("pool", ["MaxPool 'shrink'"], None, None, {"dnnl": "pooling: its window is dilated"}),
        ("tanh", ["Tanh 'squash'"], None, None, {"dnnl": "no pattern matches"}),
        ("conv", ["Conv 'head'"], "dnnl", 2, {}),
    ]

    text = inspect("--target", DNNL).stdout
    assert re.search(
        r"pool +tensorkiln +MaxPool 'shrink' +dnnl \(pooling: .*\s+.*dilated\)\n", text
    )
    assert re.search(r"conv +dnnl +2 +Conv 'head'\n", text)
    assert text.endswith("dnnl runs 3 of 5 nodes, in 2 region(s).\n")


def test_with_no_library_every_node_is_ours(inspect):
    nodes = inspect("--json").report()["nodes"]
    assert [each["operator"] for each in nodes] == ["conv", "max", "pool", "tanh", "conv"]
    assert {each["library"] for each in nodes} == {None}
    assert "names no library" in inspect().stdout


@needs_dnnl
def test_under_a_plan_it_shows_what_the_plan_chose():
    target = tk.Target(DNNL)
    fused = form_kernels(optimise(import_model(MODEL)), target)
    default = build_package(fused, target, TuningHistory()).selection
    (last,) = (x for x, origin in default.origins.items() if origin is fused.nodes[-1])
    kernel = ChosenKernel(KernelRequest(default.choices[last].problem, "dnnl"))
    planned = build_package(
        fused, target, TuningHistory(planned={fused.nodes[-1]: kernel})
    ).selection
    stem, _, pool, _, head = placements_in(planned, target)
    assert (head.nodes, head.library, head.declines) == (("Conv 'head'",), "dnnl", {})
    assert (stem.library, stem.declines) == (None, {"dnnl": "the graph plan chose another kernel"})
    assert "dilated" in pool.declines["dnnl"]


def test_what_it_cannot_report_is_refused(inspect, cli):
    assert "unknown" in inspect("--target", "llvm -libs=nonesuch").refusal()
    assert "Ask for one" in inspect("--dump-code", "ll").refusal()
    tk.compile(MODEL).save("model.tkm")
    assert "--offloads needs the ONNX model" in cli("inspect", "model.tkm", "--offloads").refusal()

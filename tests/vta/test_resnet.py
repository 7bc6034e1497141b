"""Trained ResNet-18, on photographs that it was not calibrated on."""

from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from benchmarks.photographs import HELD_OUT, calibration_images, centred_cosine, photograph
from benchmarks.resnet import resnet
from tensorkiln.cli.cycles import profile_cycles
from tensorkiln.cli.sources import Session
from tests.support.models import onnx_runtime
from tests.vta.models import TARGETS, on_device

pytestmark = pytest.mark.full


@cache
def model():
    return resnet("timm/resnet18.a1_in1k")


@cache
def compiled(target):
    return tk.compile(model(), target, calibration={"image": calibration_images()})


@pytest.mark.parametrize("hardware", ["default", "block 32", "batch 2"])
def test_every_later_convolution_is_on_the_accelerator_and_gives_the_cpus_bits(hardware):
    convolutions = [x.name for x in model().graph.node if x.op_type == "Conv"]
    assert sorted(on_device(compiled(TARGETS[hardware]))) == sorted(convolutions[1:])
    for name in HELD_OUT[:2]:
        feeds = {"image": photograph(name)}
        np.testing.assert_array_equal(
            *(compiled(x).run(feeds) for x in (TARGETS[hardware], "llvm"))
        )


def test_its_logits_follow_the_float_models_and_not_another_photographs():
    feeds = [{"image": photograph(name)} for name in HELD_OUT]
    found = [compiled("vta").run(each)[0] for each in feeds]
    expected = [onnx_runtime(model(), each)[0] for each in feeds]
    cosines = np.array([[centred_cosine(a, b) for b in expected] for a in found])
    assert cosines.diagonal().mean() >= 0.97 and cosines.diagonal().min() >= 0.9
    assert cosines[~np.eye(len(feeds), dtype=bool)].max() < 0.9


def test_each_3x3_layer_is_near_its_bound():
    sizes = {x.name: x.attribute[1].ints[0] for x in model().graph.node if x.op_type == "Conv"}
    layers = profile_cycles(Session(compiled("vta"), {"image": photograph(HELD_OUT[0])}))["layers"]
    ratios = [x["cycles"] / x["bound"] for x in layers if sizes[x["nodes"][0].split("'")[1]] == 3]
    assert len(ratios) == 16 and min(ratios) >= 1 and max(ratios) <= 1.2

import numpy as np
import pytest

from tests.models.light_graphs import light_graph
from tests.support.models import assert_matches, compile_for, onnx_runtime, random

TOLERANCE = 1e-4
LARGER = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet vgg19 zfnet512"


def check_classifier(model, target, batch=1):
    name, run = model.graph.input[0].name, compile_for(model, target)
    images = [random(batch, 3, 224, 224) * scale for scale in (1, -2)]
    expected = [onnx_runtime(model, {name: image}) for image in images]
    for image, scores in zip(images, expected, strict=True):
        assert_matches(run({name: image}), scores, TOLERANCE)
    # The comparison means something only if the image still shows in the scores.
    (first,), (second,) = expected
    assert np.abs(first - second).max() > 100 * TOLERANCE * np.abs(first).max()


@pytest.mark.parametrize(
    "name", ["squeezenet", *(pytest.param(n, marks=pytest.mark.full) for n in LARGER.split())]
)
def test_light_graph(name, target):
    check_classifier(light_graph(name), target)


@pytest.mark.full
@pytest.mark.parametrize(("declared", "batch"), [(1, 1), ("batch", 3)])
def test_trained_resnet18(declared, batch, target):
    from benchmarks.resnet import resnet

    check_classifier(resnet("timm/resnet18.a1_in1k", declared), target, batch)

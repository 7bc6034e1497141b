"""A kernel with an open dimension has versions, and the host program picks one for each run."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

from tensorkiln import Target
from tensorkiln.assemble.kernels import build_kernels
from tensorkiln.assemble.versions import can_stand_in, offered_versions, version_at
from tensorkiln.from_onnx import compile_model
from tests.support.models import check, make_model, node, random

CPU = Target("llvm -num-cores=2")


def product(weights, rows=("batch", "length")):
    nodes = [node("Cast", "stored", "w", to=TensorProto.FLOAT), node("MatMul", "x w", "y")]
    x = random(*[1] * len(rows), len(weights))
    return make_model(
        nodes, {"x": x}, constants={"stored": weights}, shapes={"x": (*rows, len(weights))}
    )


def attention(keys):
    nodes = [node("MatMul", "q k", "s"), node("Softmax", "s", "p"), node("MatMul", "p v", "y")]
    shapes = {"q": (3, "queries", 24), "k": (3, 24, keys), "v": (3, keys, 24)}
    return make_model(nodes, dict.fromkeys(shapes, random(1, 1, 1)), shapes=shapes)


def only_request(compiled):
    ((_, request),) = compiled.launches
    return request


@pytest.mark.cpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_every_version_of_a_product_is_right(dtype, target):
    feeds = [{"x": random(*rows, 96)} for rows in [(1, 1), (0, 4), (1, 2), (2, 3), (1, 7), (3, 9)]]
    check(product(random(96, 200).astype(dtype)), feeds, target)


@pytest.mark.cpu
@pytest.mark.gate
def test_one_query_attends_to_many_keys(target):
    keys = {"k": random(3, 24, 37), "v": random(3, 37, 24)}
    check(attention("keys"), [{"q": random(3, n, 24), **keys} for n in (1, 2, 20)], target)


def test_the_host_program_calls_the_version_for_one_row_only_then():
    compiled = compile_model(product(random(96, 200), ["rows"]), CPU, dump=["loops"])
    general = only_request(compiled)
    ((_, one),) = offered_versions(general)
    choice = rf"if \(1 - rows >= 0\):\s+{one.symbol}\(.*\s+else:\s+{general.symbol}\("
    assert re.search(choice, compiled.dumps["loops"])
    assert dict(one.decisions)["tile_rows"] == 1


@pytest.mark.parametrize("cpu", ["haswell", "icelake-server"])
def test_versions_share_one_copy_of_the_weights(cpu):
    weights = random(128, 384).astype(np.float16)
    target = Target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    compiled = compile_model(product(weights), target)
    general = only_request(compiled)
    versions = list(offered_versions(general))
    assert len(versions) == 2
    assert compiled.versions[general] == versions
    assert compiled.package.weights.nbytes == weights.nbytes


def test_a_version_that_packs_its_weights_in_another_way_cannot_stand_in():
    target = Target("llvm -mtriple=x86_64-linux-gnu -mcpu=icelake-server")
    general = only_request(compile_model(product(random(96, 200)), target))
    tuned = replace(general, decisions=(("tile_vectors", 1),))
    (one,) = offered_versions(tuned)
    kernels = build_kernels([general, tuned, one.request])
    assert can_stand_in(kernels[one.request], kernels[general])
    assert not can_stand_in(kernels[one.request], kernels[tuned])


def test_a_size_gets_the_first_version_that_fits():
    general = only_request(compile_model(product(random(128, 384).astype("f2"), ["rows"]), CPU))
    one, few = offered_versions(general)
    assert [version_at(general, [rows]) for rows in (1, 2, 100)] == [one, few, None]


@pytest.mark.parametrize("model", [product(random(96, 200), [5]), attention("queries")])
@pytest.mark.gate
def test_a_kernel_that_no_small_size_would_slow_has_no_versions(model):
    assert offered_versions(only_request(compile_model(model, CPU))) == ()

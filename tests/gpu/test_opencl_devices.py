"""OpenCL devices that limit the size of a buffer, or that have a twin."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest

import tensorkiln as tk
from tensorkiln.runtime.devices.driver import driver_for
from tensorkiln.runtime.model import Model, package_of
from tensorkiln.targets.gpu import limits
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random
from tests.support.tools import needs_opencl

pytestmark = needs_opencl
OPENCL = tk.Target("opencl")
TENSOR_BYTES = 64 * 64 * 4


def wide_network():
    """Four weights and four products that are live together, each of `TENSOR_BYTES`."""
    weights = {f"w{n}": random(64, 64, seed=n) for n in range(4)}
    nodes = [node("MatMul", f"x w{n}", f"p{n}") for n in range(4)]
    nodes += [
        node("MatMul", "p0 p1", "a"),
        node("MatMul", "p2 p3", "b"),
        node("MatMul", "a b", "y"),
    ]
    feeds = {"x": random(64, 64, seed=9)}
    return make_model(nodes, feeds, constants=weights), feeds


@pytest.fixture
def limit(monkeypatch):
    """Sets the largest buffer, and returns the size of each that is then made."""
    driver, sizes = driver_for(OPENCL.to_json()), []
    buffer = driver.cl.Buffer

    def set_to(most):
        monkeypatch.setattr(limits, "_OPENCL_BUFFER_BYTES", most)
        monkeypatch.setattr(driver, "most_buffer_bytes", most)
        monkeypatch.setattr(driver.cl, "Buffer", lambda *x: sizes.append(x[-1]) or buffer(*x))
        return sizes

    return set_to


def test_the_weights_and_the_arena_are_divided_among_buffers(limit, tmp_path):
    (model, feeds), most = wide_network(), 5 * TENSOR_BYTES // 2
    sizes = limit(most)
    tk.compile(model, OPENCL).save(tmp_path / "model.tkm")
    loaded = tk.load(tmp_path / "model.tkm")
    assert_matches(loaded.run(feeds), onnx_runtime(model, feeds))
    package = package_of(loaded)
    assert max(sizes) <= most < min(package.weights.nbytes, package.manifest.arena_bytes)


def test_a_package_that_does_not_list_its_tensors_has_one_buffer_for_them(limit):
    model, feeds = wide_network()
    package, sizes = package_of(tk.compile(model, OPENCL)), limit(1 << 20)
    older = Model(replace(package, manifest=replace(package.manifest, weight_starts=())))
    assert_matches(older.run(feeds), onnx_runtime(model, feeds))
    assert sizes[0] >= package.weights.nbytes


def test_a_tensor_that_no_buffer_can_hold_is_an_error(limit):
    model, feeds = wide_network()
    limit(TENSOR_BYTES - 1)
    with pytest.raises(tk.TensorkilnError, match=r"16,384 bytes, and .* allows 16,383 in one"):
        tk.compile(model, OPENCL).run(feeds)


def test_each_of_two_identical_devices_can_be_chosen():
    code = """if True:
        import os, pyopencl
        from tensorkiln.runtime.devices.opencl import CHOICE, open_driver

        (pocl,) = (x for x in pyopencl.get_platforms() if x.name.startswith("Portable"))
        for os.environ[CHOICE] in ("Portable", "Language) #1", "Language) #2"):
            print(pocl.get_devices().index(open_driver()._device), end="")
    """
    environment = os.environ | {"POCL_DEVICES": "pthread pthread"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True)
    assert done.stdout == b"001", done.stderr

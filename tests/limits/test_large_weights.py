"""Weights of a gigabyte or more, in external data. Pages of the mapped file count as memory too."""

import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from tests.support.models import assert_matches, make_model, node, random

pytestmark = pytest.mark.full

MOST_MEMORY = 1.3
"""As a multiple of the weights' size."""


def write_model(folder, nodes, x, shapes, planted):
    """The weights are a sparse file of zeros, but for the first rows of each, and the last."""
    model, offset = make_model(nodes, {"x": x}), 0
    row = onnx.numpy_helper.from_array(planted)
    with (folder / "weights").open("wb") as file:
        for name, shape in shapes.items():
            tensor = model.graph.initializer.add(name=name, dims=shape, data_type=row.data_type)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(offset))
            end = offset + len(row.raw_data) * int(np.prod(shape)) // planted.size
            for start in (offset, end - len(row.raw_data)):
                file.seek(start)
                file.write(row.raw_data)
            offset = end
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "x.npy", x)
    return offset


def assert_peak_and_result(folder, size, y):
    script = Path(__file__).with_name("compile_and_weigh.py")
    peak = int(subprocess.check_output([sys.executable, script, folder]))
    print(f"{size / 2**30:.2f} GiB of weights, and a peak of {peak / size:.2f} times that")
    assert_matches([np.load(folder / "y.npy")], [y], 1e-4)
    assert peak <= MOST_MEMORY * size


@pytest.mark.parametrize(
    ("layers", "side", "kind"),
    [(9, 8192, "MatMul"), (1, 24_000, "MatMul"), (1, 24_000, "transposed and scaled")],
)
def test_they_compile_in_little_more_memory_than_they_take(layers, side, kind, tmp_path):
    x, row = random(1, side), random(side, seed=1) / np.float32(side**0.5)
    names, nodes, y = ["x", *(f"v{j}" for j in range(layers - 1)), "y"], [], x
    for j in range(layers):
        if kind == "MatMul":
            nodes.append(node("MatMul", [names[j], f"w{j}"], [names[j + 1]]))
            y = (y[:, :1] + y[:, -1:]) * row
        else:
            nodes.append(node("Gemm", [names[j], f"w{j}"], [names[j + 1]], transB=1, alpha=3.0))
            y = np.where(np.isin(np.arange(side), (0, side - 1)), 3 * y @ row, 0)[None]
    shapes = {f"w{j}": (side, side) for j in range(layers)}
    size = write_model(tmp_path, nodes, x, shapes, row)
    assert size > 2**31
    assert_peak_and_result(tmp_path, size, y)


def test_scales_are_folded_in_without_holding_the_weights_twice(tmp_path):
    layers, side = 15, 4096
    x, row = random(1, side), random(side, seed=1) / np.float32(side**0.5)
    names, nodes, y = ["x", *(f"v{j}" for j in range(layers - 1)), "y"], [], x
    for j in range(layers):
        nodes.append(node("Gemm", [names[j], f"w{j}"], [names[j + 1]], alpha=30.0))
        y = 30 * (y[:, :1] + y[:, -1:]) * row
    size = write_model(tmp_path, nodes, x, {f"w{j}": (side, side) for j in range(layers)}, row)
    assert_peak_and_result(tmp_path, size, y)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.int4])
def test_narrow_weights_are_never_widened_whole(dtype, tmp_path):
    layers, side = 4, 12_288 if dtype is np.float16 else 24_576
    x, row = random(1, side), (random(side, dtype=np.int8) // 32).astype(dtype)
    names, nodes, y = ["x", *(f"v{j}" for j in range(layers - 1)), "y"], [], x
    for j in range(layers):
        nodes.append(node("Cast", f"w{j}", f"wide{j}", to=onnx.TensorProto.FLOAT))
        nodes.append(node("MatMul", [names[j], f"wide{j}"], [names[j + 1]]))
        y = (y[:, :1] + y[:, -1:]) * row.astype(np.float32)
    size = write_model(tmp_path, nodes, x, {f"w{j}": (side, side) for j in range(layers)}, row)
    assert y.any()
    assert_peak_and_result(tmp_path, size, y)

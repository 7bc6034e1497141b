"""Weights past protobuf's 2 GB, in external data. Pages of the mapped file count as memory too."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.support.models import assert_matches, make_model, node, random

pytestmark = pytest.mark.full

MOST_MEMORY = 2.5
"""As a multiple of the weights' size."""


def write_model(folder, nodes, x, shapes, planted):
    """The weights are a sparse file of zeros, but for the first rows of each, and the last."""
    model, offset = make_model(nodes, {"x": x}), 0
    with (folder / "weights").open("wb") as file:
        for name, shape in shapes.items():
            tensor = model.graph.initializer.add(name=name, dims=shape, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value="weights")
            tensor.external_data.add(key="offset", value=str(offset))
            end = offset + 4 * int(np.prod(shape))
            for start in (offset, end - planted.nbytes):
                file.seek(start)
                file.write(planted.tobytes())
            offset = end
    onnx.save(model, folder / "model.onnx")
    np.save(folder / "x.npy", x)
    return offset


@pytest.mark.parametrize(
    ("layers", "side", "kind"),
    [(9, 8192, "MatMul"), (1, 24_000, "MatMul"), (1, 24_000, "transposed and scaled")],
)
def test_they_compile_within_two_and_a_half_times_their_size(layers, side, kind, tmp_path):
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

    script = Path(__file__).with_name("compile_and_weigh.py")
    peak = int(subprocess.check_output([sys.executable, script, tmp_path]))
    print(f"{size / 2**30:.2f} GiB of weights, and a peak of {peak / size:.2f} times that")
    assert_matches([np.load(tmp_path / "y.npy")], [y], 1e-4)
    assert size > 2**31
    assert peak <= MOST_MEMORY * size

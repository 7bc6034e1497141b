"""Writes the packages and databases that pin a release: `python tests/release/record.py FOLDER`.

Run it with that release installed. It uses nothing but the public API, and `TARGETS` do not depend
on the machine, so what it writes serves on any other.
"""

import itertools
import json
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import tensorkiln as tk

CPU = "-mtriple=x86_64-linux-gnu -mcpu=x86-64-v2 -num-cores=2"
BUILDS = {
    "tuned": ("image", f"llvm {CPU}"),
    "open": ("text", f"llvm {CPU}"),
    "arm": ("image", "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a72 -num-cores=2"),
    "opencl": ("image", "opencl -mtriple=x86_64-linux-gnu"),
    "vta": ("image", f"vta {CPU}"),
    "fast": ("text", f"llvm {CPU} -precision=fast"),
    "cuda": ("text", "cuda -arch=sm_80 -mtriple=x86_64-linux-gnu"),
}
"""The model and the target of each package. The first release has neither of the last two."""
TUNED = ("tuned", "open", "opencl", "vta", "fast")
"""These have a database of the same name, with which they were compiled."""


def _model(nodes, inputs, weights):
    rng = np.random.default_rng(0)
    stored = [
        numpy_helper.from_array(
            x if isinstance(x, np.ndarray) else np.float32(rng.normal(0, 0.15, x)), name
        )
        for name, x in weights.items()
    ]
    protos = [
        helper.make_node(op, operands.split(), [result], result, **dict(*attributes))
        for op, operands, result, *attributes in nodes
    ]
    declared = [helper.make_tensor_value_info(name, *type) for name, type in inputs.items()]
    graph = helper.make_graph(protos, "pinned", declared, [onnx.ValueInfoProto(name="y")], stored)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def image_model():
    same = {"pads": [1] * 4}
    nodes = [
        ("Conv", "x w0 b0", "stem", same),
        ("Relu", "stem", "a"),
        ("Conv", "a w1", "middle", same),
        ("Add", "middle a", "residual"),
        ("Relu", "residual", "b"),
        ("MaxPool", "b", "pooled", {"kernel_shape": [2, 2], "strides": [2, 2]}),
        ("Conv", "pooled w2", "depthwise", {"group": 16, **same}),
        ("Conv", "pooled w3", "pointwise"),
        ("Concat", "depthwise pointwise", "joined", {"axis": 1}),
        ("GlobalAveragePool", "joined", "means"),
        ("Flatten", "means", "features"),
        ("Gemm", "features w4 b4", "y"),
    ]
    weights = {"w0": (16, 3, 3, 3), "b0": (16,), "w1": (16, 16, 3, 3), "w2": (16, 1, 3, 3)}
    weights |= {"w3": (16, 16, 1, 1), "w4": (32, 10), "b4": (10,)}
    return _model(nodes, {"x": (TensorProto.FLOAT, (1, 3, 24, 24))}, weights)


def text_model():
    nodes = [
        ("Gather", "table ids", "embedded"),
        ("MatMul", "embedded wq", "queries"),
        ("Transpose", "embedded", "keys", {"perm": [0, 2, 1]}),
        ("MatMul", "queries keys", "scores"),
        ("Unsqueeze", "mask one", "row"),
        ("Add", "scores row", "masked"),
        ("Softmax", "masked", "weights"),
        ("MatMul", "weights embedded", "mixed"),
        ("LayerNormalization", "mixed gain", "normal"),
        ("MatMul", "normal wo", "dense"),
        ("Gelu", "dense", "y"),
    ]
    weights = {"table": (50, 32), "wq": (32, 32), "gain": (32,), "wo": (32, 40)}
    shape = ("batch", "length")
    inputs = {"ids": (TensorProto.INT64, shape), "mask": (TensorProto.FLOAT, shape)}
    return _model(nodes, inputs, weights | {"one": np.array([1])})


def options_of(folder, name):
    """The arguments that `tk.tune` and `tk.compile` both take."""
    model, target = BUILDS[name]
    calibration = {"calibration": feeds_of(folder, name)} if name == "vta" else {}
    return {"model": folder / f"{model}.onnx", "target": target, **calibration}


def feeds_of(folder, name):
    return dict(np.load(folder / f"{BUILDS[name][0]}.npz"))


def _lines(path):
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def _tune(folder, name):
    """Tunes afresh until a record wins and, where one is wanted, a plan does."""
    for seed in itertools.count():
        with tempfile.TemporaryDirectory() as scratch:
            database, feeds = Path(scratch), feeds_of(folder, name)
            tk.tune(
                database=database, inputs=feeds, trials=40, seed=seed, **options_of(folder, name)
            )
            records = _lines(database / "database_tuning_record.json")
            has_plan = any(plan["steps"] for plan in _lines(database / "database_graph_plan.json"))
            if any(x["status"] == "won" for x in records) and (has_plan or name != "tuned"):
                shutil.copytree(database, folder / name, ignore=shutil.ignore_patterns("*.svg"))
                return


def record(folder):
    folder.mkdir()
    rng = np.random.default_rng(1)
    onnx.save(image_model(), folder / "image.onnx")
    onnx.save(text_model(), folder / "text.onnx")
    np.savez(folder / "image.npz", x=rng.random((1, 3, 24, 24), np.float32))
    mask = -rng.random((2, 37), np.float32)
    np.savez(folder / "text.npz", ids=rng.integers(50, size=mask.shape), mask=mask)
    for name in BUILDS:
        if name in TUNED:
            _tune(folder, name)
        database = folder / name if name in TUNED else None
        model = tk.compile(database=database, **options_of(folder, name))
        model.save(folder / f"{name}.tkm")
        if name == "vta":  # No other engine quantises as we do.
            np.savez(folder / "vta.npz", y=model.run(feeds_of(folder, name))[0])


if __name__ == "__main__":
    warnings.simplefilter("error", UserWarning)
    record(Path(sys.argv[1]))

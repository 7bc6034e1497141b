"""Enters ONNX Runtime and OpenVINO in a race, with the shapes that Tensorkiln is told."""

import onnx

from benchmarks.turns import Contestant

ONNXRUNTIME_FORMS = {
    "onnxruntime": "free dimension overrides",
    "onnxruntime-fixed": "a file with fixed shapes",
    "onnxruntime-open": "the shapes left open",
}
"""Any of them may be the fastest: known shapes fold nodes that some of its fusions look for."""


def peers(model, shapes, folder):
    """Gives the contestants by name. ONNX Runtime has several if the model has open dimensions."""
    return _onnxruntime_forms(model, shapes, folder) | {
        "openvino": Contestant("openvino", model, {"shapes": shapes, "precision": "f32"}),
        "openvino-installed": Contestant("openvino", model, {"shapes": shapes}),
    }


def _onnxruntime_forms(path, shapes, folder):
    model = onnx.load(path)
    open_dimensions = [
        (dimension, size)
        for info in model.graph.input
        for dimension, size in zip(_dimensions(info), shapes.get(info.name, ()), strict=False)
        if dimension.dim_value != size
    ]
    if not open_dimensions:
        return {"onnxruntime": Contestant("onnxruntime", path)}
    sizes = {each.dim_param: size for each, size in open_dimensions if each.dim_param}
    for dimension, size in open_dimensions:
        dimension.dim_value = size
    for info in (*model.graph.value_info, *model.graph.output):
        for dimension in _dimensions(info):
            if dimension.dim_param in sizes:
                dimension.dim_value = sizes[dimension.dim_param]
    onnx.save(model, fixed := folder / "fixed.onnx")
    return {
        "onnxruntime": Contestant("onnxruntime", path, {"sizes": sizes}),
        "onnxruntime-fixed": Contestant("onnxruntime", fixed),
        "onnxruntime-open": Contestant("onnxruntime", path),
    }


def _dimensions(info):
    return info.type.tensor_type.shape.dim

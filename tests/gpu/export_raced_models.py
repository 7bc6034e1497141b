"""Writes the models of the race on a GPU, with two of each repeated layer: `python THIS FOLDER`.

More layers would only repeat the same kernels. It needs the dependency group `export-models`.
"""

import sys

from export_transformers import FirstOutput, hub, torch

IMAGE, TEXT = torch.zeros(2, 3, 224, 224), torch.ones(2, 128, dtype=torch.int64)
MODELS = {
    "resnet50": (hub.ResNetForImageClassification(hub.ResNetConfig(depths=[2] * 4)), IMAGE),
    "bert": (hub.BertModel(hub.BertConfig(num_hidden_layers=2, use_cache=False), False), TEXT),
    "vit": (hub.ViTForImageClassification(hub.ViTConfig(num_hidden_layers=2)), IMAGE),
}

torch.set_grad_enabled(False)
for name, (model, x) in MODELS.items():
    for weight in model.parameters():  # The exporter would drop a bias of zeros.
        weight.normal_(0, 0.1)
    names = ["pixel_values" if x is IMAGE else "input_ids"]
    for dtype in ("float32", "float16"):
        module = FirstOutput(model, names).eval().to(getattr(torch, dtype))
        torch.onnx.export(
            module,
            (x.to(getattr(torch, dtype)) if x is IMAGE else x,),
            f"{sys.argv[1]}/{name}-{dtype}.onnx",
            input_names=["x"],
            dynamic_shapes=(({0: "batch"},),),
            opset_version=18,
            external_data=False,
        )

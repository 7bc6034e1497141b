"""Exports a model and times it in eager mode: `python torch_eager.py NAME DEVICE FOLDER`.

It needs the dependency group `export-models`, and not Tensorkiln. The weights are seeded, so that
nothing is downloaded.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from export_transformers import FirstOutput, hub, torch

IMAGE = {"pixel_values": (1, 3, 224, 224)}
RESNET = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
MODELS = {
    "ResNet-18": lambda: hub.ResNetForImageClassification(
        hub.ResNetConfig(**RESNET, num_labels=1000)
    ),
    "MobileNetV2": lambda: hub.MobileNetV2ForImageClassification(
        hub.MobileNetV2Config(tf_padding=False, num_labels=1000)
    ),
    "MiniLM": lambda: hub.BertModel(hub.BertConfig(**MINILM), add_pooling_layer=False),
}
WARM_UP_RUNS, SECONDS = 10, 2


def settled(model, inputs):
    """Gives batch normalisation this input's statistics, or the signal would die away."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
    model.train()(*inputs)
    return model.eval()


if __name__ == "__main__":
    name, device, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    if name == "MiniLM":
        feeds = {"input_ids": torch.randint(30522, (1, 128))}
    else:
        feeds = {key: torch.randn(shape) for key, shape in IMAGE.items()}
    inputs = tuple(feeds.values())
    model = settled(FirstOutput(MODELS[name](), list(feeds)), inputs)
    options = {"input_names": list(feeds), "opset_version": 18, "external_data": False}
    torch.onnx.export(model, inputs, folder / "model.onnx", dynamo=True, **options)
    np.savez(folder / "feeds.npz", **{key: x.numpy() for key, x in feeds.items()})
    np.save(folder / "expected.npy", model(*inputs).numpy())

    model.to(device)
    times = []
    while len(times) <= WARM_UP_RUNS or sum(times[WARM_UP_RUNS:]) < SECONDS:
        start = time.perf_counter()
        model(*(x.to(device) for x in inputs)).cpu()
        times.append(time.perf_counter() - start)
    (folder / "milliseconds").write_text(str(1e3 * statistics.median(times[WARM_UP_RUNS:])))

"""PyTorch's side of the race on a GPU: `python gpu_torch.py export|eager|compile CASE...`.

It needs the dependency group `export-models`, and not Tensorkiln. The weights are seeded, so that
nothing is downloaded. A rehearsal has small models, on the CPU.
"""

import copy
import os
import sys
from functools import cache

import numpy as np
from export_transformers import FirstOutput, hub, torch
from gpu_cases import Case, error_of, median_milliseconds, record, wait_for_turn
from torch.nn.utils.fusion import fuse_conv_bn_eval

IS_REHEARSAL = "GPU_RACE_REHEARSAL" in os.environ
DEVICE = "cpu" if IS_REHEARSAL else "cuda"
SIDE, TOKENS = (32, 16) if IS_REHEARSAL else (224, 128)
SMALL_RESNET = {"embedding_size": 16, "hidden_sizes": [64, 128], "depths": [1, 1]}
SMALL_TRANSFORMER = {
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 128,
}


def resnet():
    config = hub.ResNetConfig(num_labels=1000, **SMALL_RESNET if IS_REHEARSAL else {})
    model = hub.ResNetForImageClassification(config)
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1
            # Branches as strong as their shortcuts, which no trained network has, would magnify
            # each rounding error many times.
            module.weight.fill_(0.2 if name.endswith("layer.2.normalization") else 1)
    # Without the statistics of some images, the signal would die away.
    model.train()(torch.randn(4, 3, SIDE, SIDE))
    return model


@cache
def seeded(name):
    torch.manual_seed(0)
    sizes = SMALL_TRANSFORMER if IS_REHEARSAL else {}
    if name == "BERT-base":
        model = hub.BertModel(hub.BertConfig(**sizes, use_cache=False), add_pooling_layer=False)
        return FirstOutput(model, ["input_ids"]).eval()
    if name == "ResNet-50":
        return FirstOutput(resnet(), ["pixel_values"]).eval()
    config = hub.ViTConfig(image_size=SIDE, num_labels=1000, **sizes)
    return FirstOutput(hub.ViTForImageClassification(config), ["pixel_values"]).eval()


def folded(model):
    """The exporter would fold batch normalisation after rounding, and so change float16 weights."""
    model = copy.deepcopy(model)
    for layer in list(model.modules()):
        if isinstance(getattr(layer, "normalization", None), torch.nn.BatchNorm2d):
            layer.convolution = fuse_conv_bn_eval(layer.convolution, layer.normalization)
            layer.normalization = torch.nn.Identity()
    return model


def model_and_input(model, case, device):
    model, generator = copy.deepcopy(model), torch.Generator().manual_seed(1)
    dtype = torch.float16 if case.precision == "float16" else torch.float32
    if model.names == ["input_ids"]:
        x = torch.randint(30522, (case.batch, TOKENS), generator=generator)
    else:
        x = torch.randn(case.batch, 3, SIDE, SIDE, generator=generator).to(dtype)
    return model.to(device, dtype), x.to(device)


def exact_output(model, case):
    """From the case's own weights and input, in float64, so that torch's errors show too."""
    model, x = model_and_input(model, case, DEVICE)
    return model.double()(x.double() if x.is_floating_point() else x).cpu().numpy()


def export(case):
    model, x = model_and_input(folded(seeded(case.model)), case, "cpu")
    options = {"input_names": model.names, "opset_version": 18, "external_data": False}
    torch.onnx.export(model, (x,), case.path(".onnx"), dynamo=True, **options)
    np.savez(case.path(".feeds.npz"), **{model.names[0]: x.numpy()})
    np.save(case.path(".expected.npy"), exact_output(model, case))


class Contestant:
    def __init__(self, name, case):
        model, self.x = model_and_input(seeded(case.model), case, DEVICE)
        self.name, self.case, self.expected = name, case, exact_output(model, case)
        self.model = torch.compile(model, dynamic=False) if name == "compile" else model
        self.use_precision()
        self.check(name, self.run())

    def use_precision(self):
        allows = self.case.precision == "fast"
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allows

    def run(self):
        return self.model(self.x)

    def check(self, name, result):
        record(self.case, name, error=error_of(result.cpu().numpy(), self.expected))

    def time(self):
        self.use_precision()
        synchronise = getattr(torch, DEVICE).synchronize
        record(self.case, self.name, milliseconds=median_milliseconds(self.run, synchronise))
        if self.name == "compile" and DEVICE == "cuda":
            # It is what the mode "reduce-overhead" does, without compiling a second time.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                result = self.run()
            record(self.case, "graph", milliseconds=median_milliseconds(graph.replay, synchronise))
            self.check("graph", result)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    action, *cases = sys.argv[1], *map(Case.parse, sys.argv[2:])
    if action == "export":
        export(*cases)
    else:
        contestants = [Contestant(action, case) for case in cases]
        torch.cuda.empty_cache()  # Many of these wait at once.
        wait_for_turn()
        for contestant in contestants:
            contestant.time()

"""A PyTorch module as an engine for `benchmarks.engine`: eager, or through `torch.compile`."""

import os

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import torch
import transformers as hub

MODULES = {
    "resnet50": (hub.ResNetForImageClassification, "microsoft/resnet-50"),
    "minilm": (hub.BertModel, "sentence-transformers/all-MiniLM-L6-v2"),
    "vit": (hub.ViTForImageClassification, "google/vit-base-patch16-224"),
}


class FeedsToFirstOutput(torch.nn.Module):
    """Takes what the model's ONNX file takes, and computes no more than it gives."""

    def __init__(self, name):
        super().__init__()
        kind, repository = MODULES[name]
        self.model = kind.from_pretrained(repository)

    def forward(self, feeds):
        return (self.model(*feeds.values()) if len(feeds) == 1 else self.model(**feeds))[0]


def runner(name, threads, backend, options):
    hub.utils.logging.disable_progress_bar()
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    module = FeedsToFirstOutput(name).eval()
    if backend == "inductor":
        from torch._inductor import config

        config.freezing = True  # TorchDynamo reads it too, so it cannot be one of the options.
    if backend:
        module = torch.compile(module, backend=backend, options=options, fullgraph=True)
    return lambda feeds: [module({key: torch.from_numpy(x) for key, x in feeds.items()}).numpy()]

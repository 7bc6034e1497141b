"""Exports a transformer as torch writes it: `python export_transformers.py NAME FILE`.

It needs the dependency group `export-models`, and not Tensorkiln.
"""

import os
import sys

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
import transformers as hub


def pretrained(kind, repository):
    return kind.from_pretrained(repository, attn_implementation="eager")


IMAGE = {"pixel_values": torch.zeros(1, 3, 224, 224)}
TEXT = {name: torch.ones(1, 128, dtype=torch.int64) for name in ("input_ids", "attention_mask")}
MODELS = {
    "distilgpt2": lambda: (pretrained(hub.AutoModel, "distilbert/distilgpt2"), TEXT),
    "vit": lambda: (
        pretrained(hub.ViTForImageClassification, "google/vit-base-patch16-224"),
        IMAGE,
    ),
    "whisper-encoder": lambda: (
        pretrained(hub.WhisperModel, "openai/whisper-tiny").encoder,
        {"input_features": torch.zeros(1, 80, 3000)},
    ),
    "wav2vec2": lambda: (
        pretrained(hub.Wav2Vec2ForCTC, "facebook/wav2vec2-base-960h"),
        {"input_values": torch.zeros(1, 32000)},
    ),
    "t5-encoder": lambda: (pretrained(hub.T5EncoderModel, "google-t5/t5-small"), TEXT),
    # These have seeded weights.
    "convnext": lambda: (hub.ConvNextModel(hub.ConvNextConfig(layer_scale_init_value=0.5)), IMAGE),
    "swin": lambda: (hub.SwinModel(hub.SwinConfig(attn_implementation="eager")), IMAGE),
    "segformer": lambda: (hub.SegformerForSemanticSegmentation(hub.SegformerConfig()), IMAGE),
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)))[0]


if __name__ == "__main__":
    torch.manual_seed(0)
    model, inputs = MODELS[sys.argv[1]]()
    model.config.use_cache = False
    torch.onnx.export(
        FirstOutput(model, list(inputs)).eval(),
        tuple(inputs.values()),
        sys.argv[2],
        input_names=list(inputs),
        dynamo=True,
        opset_version=18,
        external_data=False,
    )

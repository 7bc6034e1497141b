"""Exports DistilGPT2 with its key-value cache: `python gpt2_export.py FOLDER`.

It needs the dependency group `export-models`, and not Tensorkiln. `tk.Generator` runs the folder.
"""

import os
import sys
from pathlib import Path

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

MODEL = "distilbert/distilgpt2"


class Step(torch.nn.Module):
    """From new tokens and the cache so far, to the next token's logits and the longer cache."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, past):
        cache = DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        seen, new = past[0].shape[2], tokens.shape[1]
        positions = torch.arange(new) + seen
        is_later = torch.arange(seen + new) > positions[:, None]
        mask = torch.where(is_later, torch.finfo(torch.float32).min, 0.0)
        hidden = self.model.transformer(
            tokens,
            past_key_values=cache,
            position_ids=positions[None],
            attention_mask=mask[None, None],
            use_cache=True,
        ).last_hidden_state
        present = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return self.model.lm_head(hidden[:, -1]), *present


def export(folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="eager").eval()
    config = model.config
    names = [f"{layer}.{part}" for layer in range(config.n_layer) for part in ("key", "value")]
    past = [torch.zeros(1, config.n_head, 5, config.n_embd // config.n_head) for _ in names]
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        Step(model).eval(),
        (torch.ones(1, 3, dtype=torch.int64), past),
        folder / "model.onnx",
        dynamo=True,
        opset_version=18,
        input_names=["tokens", *(f"past.{name}" for name in names)],
        output_names=["logits", *(f"present.{name}" for name in names)],
        dynamic_shapes=({1: "new"}, [{2: "seen"} for _ in names]),
    )
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)
    # Written last, so that it marks a finished export.
    config.save_pretrained(folder)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
